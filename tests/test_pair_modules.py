"""The pair and proxy modules, the memory bank, and losses on tuples that are already formed."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import nn, paired
from support import pair_reference
from support.compare import assert_matches

MODULES = {
    nn.Contrastive: fastloss.contrastive,
    nn.Triplet: fastloss.triplet,
    nn.NPair: fastloss.npair,
    nn.MultiSimilarity: fastloss.multi_similarity,
    nn.Circle: fastloss.circle,
    nn.SupCon: fastloss.supcon,
}


def batch(size=6, device="cpu"):
    return torch.randn(size, 4, device=device, requires_grad=True), torch.arange(size, device=device) % 3


@pytest.mark.parametrize("module", MODULES)
def test_module_is_its_function(module):
    x, labels = batch(12)
    assert module()(x, labels) == MODULES[module](x, labels)
    loss = module(reduction="sum")
    assert loss(x, labels, refs=x, ref_labels=labels) == MODULES[module](
        x, labels, reduction="sum", refs=x, ref_labels=labels
    )
    assert not loss.state_dict()


@pytest.mark.parametrize(
    ("module", "function"), [(nn.ProxyNCA, fastloss.proxy_nca), (nn.ProxyAnchor, fastloss.proxy_anchor)]
)
def test_proxy_module_is_its_function(backend, module, function):
    loss, (x, labels) = module(500, 4).to(backend.device), batch(device=backend.device)
    torch.testing.assert_close(loss(x, labels), function(x, loss.weight, labels))
    assert loss.weight.std().item() == pytest.approx(0.01, rel=0.1)
    assert loss.logits(x).shape == (6, 500)


def test_bad_option_changes_nothing():
    loss = nn.Triplet(margin=0.3)
    for name, value in (("margin", math.nan), ("mining", "semi-hard")):
        with pytest.raises(ValueError, match=name):
            setattr(loss, name, value)
    assert (loss.margin, loss.mining) == (0.3, "semihard")


@pytest.mark.parametrize("module", [nn.Triplet, nn.Circle])
def test_changing_margins_and_sizes_stop_compiling(module):
    torch.compiler.reset()
    loss, counter = module(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, fullgraph=True, backend=counter)
    for step in range(20):
        loss.margin, (x, labels) = 0.1 + step / 50, batch(6 + step)
        torch.testing.assert_close(compiled(x, labels), loss(x, labels))
    assert counter.frame_count <= 3


@pytest.mark.parametrize("wrap", ["plain", "compiled", "checkpointed"])
def test_bank_holds_the_last_rows(backend, wrap):
    torch.compiler.reset()
    bank, seen = nn.MemoryBank(nn.Contrastive(), 10), []
    call = {
        "plain": bank,
        "compiled": torch.compile(bank, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda *inputs: checkpoint(bank, *inputs, use_reentrant=False),
    }[wrap]
    for size in (4, 4, 5):
        x, labels = batch(size, backend.device)
        seen.append((x.detach(), labels))
        refs, ref_labels = (torch.cat(parts)[-10:] for parts in zip(*seen, strict=True))
        own = range(len(refs) - size, len(refs))
        losses = call(x, labels), fastloss.contrastive(x, labels, refs=refs, ref_labels=ref_labels, self_index=own)
        torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, x)) for loss in losses))


def test_bank_resumes_and_only_training_moves_it():
    bank, resumed = (nn.MemoryBank(nn.Circle(), 8) for _ in range(2))
    with torch.inference_mode():
        bank.eval()(*batch())
    first = bank.train()(*batch())
    resumed.load_state_dict(bank.state_dict())
    bank.eval()(*batch())
    for bad in (batch(9), (torch.randn(2, 5), [0, 1])):
        with pytest.raises(ValueError, match="bank"):
            bank.train()(*bad)
    x, labels = batch()
    assert bank(x, labels) == resumed(x, labels)
    first.backward()  # the queue has moved on since
    assert resumed(*batch(device="meta")).is_meta


def test_bank_drops_an_overflow():
    bank, (x, labels) = nn.MemoryBank(nn.NPair(), 20), batch()
    assert bank(x * math.inf, labels).isnan()
    torch.testing.assert_close(bank(x, labels), fastloss.npair(x, labels))


def rows(*names):
    return {name: torch.randn(7, 5, requires_grad=True) for name in names}


@pytest.mark.parametrize("normalize", [True, False])
def test_paired_contrastive(backend, normalize):
    def dense(a, b, same, normalize):
        d = ((pair_reference.unit(a) - pair_reference.unit(b)) if normalize else a - b).norm(dim=1)
        return torch.where(same, d**2, (1 - d).relu() ** 2).mean() / 2

    arguments = rows("a", "b") | {"same": torch.arange(7) % 2 == 0, "normalize": normalize}
    arguments["b"].data[:4] = arguments["a"].data[:4] + torch.tensor([0, 0, 0.1, 0.1])[:, None]
    assert_matches(backend, "", arguments, dense=dense, fused=paired.contrastive)


@pytest.mark.parametrize("distance", ["squared", "euclidean", "cosine"])
@pytest.mark.parametrize("soft", [False, True])
def test_paired_triplet(backend, distance, soft):
    def dense(anchor, positive, negative, **options):
        terms = [
            pair_reference.triplet(
                a[None],
                torch.tensor([0]),
                refs=torch.stack([p, n]),
                ref_labels=torch.tensor([0, 1]),
                mining="all",
                **options,
            )
            for a, p, n in zip(anchor, positive, negative, strict=True)
        ]
        return torch.stack(terms).mean()

    arguments = rows("anchor", "positive", "negative") | {"distance": distance, "soft": soft}
    arguments["positive"].data[0] = 0
    assert_matches(backend, "", arguments, dense=dense, fused=paired.triplet)


def test_paired_npair(backend):
    def dense(anchors, positives):
        return torch.nn.functional.cross_entropy(anchors @ positives.T, torch.arange(7))

    assert_matches(backend, "", rows("anchors", "positives"), dense=dense, fused=paired.npair)


def test_paired_edge_cases():
    empty, x = torch.zeros(0, 3, requires_grad=True), torch.randn(2, 3)
    assert (
        paired.contrastive(empty, empty, []) == paired.triplet(empty, empty, empty) == paired.npair(empty, empty) == 0
    )
    assert paired.contrastive(x, x * math.inf, [0, 0], normalize=False).isnan()
    assert paired.triplet(x, x, x * math.inf, normalize=False).isnan()
    compiled = torch.compile(paired.triplet, fullgraph=True, backend="aot_eager")
    assert compiled(x, x, x) == pytest.approx(0.2)
    with pytest.raises(ValueError, match="same must hold"):
        paired.contrastive(x, x, [1, -1])
    with pytest.raises(ValueError, match="negative must have"):
        paired.triplet(x, x, x[:1])
