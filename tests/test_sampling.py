"""The class sampler, with and without its extension, and the heads that sample."""

import itertools
import shutil
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from scipy.stats import chisquare
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import nn, sampling
from support.backends import KERNEL_DEVICE


@pytest.fixture(params=["extension", "pytorch"])
def draw(request):
    def call(labels, classes, wanted, step=0, first=0, ignore_index=-100):
        labels, state = (torch.as_tensor(t, dtype=torch.int64, device=KERNEL_DEVICE) for t in (labels, [7, step]))
        return sampling.sample_classes(labels, state, ignore_index, first, classes, wanted).cpu()

    with patch.object(sampling, "_native", sampling._native if request.param == "extension" else None):
        yield call


def test_the_extension_was_built():
    assert hasattr(sampling._native, "sample_on_cuda") == bool(shutil.which("nvcc"))
    assert sampling.status().startswith("loaded")


@pytest.mark.parametrize("usable", [False, True])
def test_the_status_names_cuda_only_where_it_runs(usable):
    built = SimpleNamespace(sample_on_cuda=None, cuda_is_usable=lambda: usable)
    with patch.multiple(sampling, _native=built, _native_cuda=sampling._native_cuda.__wrapped__):
        assert ("CUDA" in sampling.status()) == usable


@pytest.mark.parametrize(
    ("classes", "wanted", "batch"), [(1, 1, 3), (10, 10, 0), (50, 4, 30), (1025, 1000, 64), (600_000, 6000, 512)]
)
def test_the_sample_is_ascending_and_holds_the_batch(draw, classes, wanted, batch):
    labels = torch.randint(classes, (batch,))
    ids = draw(labels, classes, wanted)
    count = max(wanted, len(labels.unique()))
    assert len(ids) == min(max(wanted, batch), classes)
    assert (ids[count:] == -1).all()
    assert torch.equal(ids[:count], ids[:count].clamp(0, classes - 1).unique())
    assert torch.isin(labels, ids).all()
    assert torch.equal(ids, draw(labels.flip(0), classes, wanted))


def test_only_this_ranks_live_labels_count(draw):
    labels = [99, 100, 105, 109, 110, -100, -1, 2**62, -(2**63)]
    assert draw(labels, 10, 1, first=100, ignore_index=105).tolist() == [0, 9] + [-1] * 7


def test_every_subset_is_as_likely(draw):
    counts = Counter(tuple(draw([2, 5], 9, 5, step).tolist()) for step in range(3500))
    assert len(counts) == len(list(itertools.combinations(range(7), 3)))
    assert chisquare(list(counts.values())).pvalue > 1e-3


def test_large_draws_are_uniform_and_independent(draw):
    chosen = torch.zeros(200, 20_000)
    for step, row in enumerate(chosen):
        row[draw([], 20_000, 2000, step // 2, first=step % 2 * 20_000)] = 1
    assert abs(chosen.sum(0).var() / (200 * 0.1 * 0.9) - 1) < 0.05
    for other in (chosen.roll(1, 0), chosen.roll(2, 0), chosen.roll(1, 1), chosen.roll(157, 1)):
        assert (chosen * other).sum() == pytest.approx(200 * 200, rel=0.02)


def batch(size=6, device="cpu"):
    return torch.randn(size, 8, device=device, requires_grad=True), torch.randint(40, (size,), device=device)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("size", [6, 30])
@pytest.mark.parametrize(
    ("module", "options"),
    [(nn.ArcFace, {"sub_centers": 2, "label_smoothing": 0.1}), (nn.Softmax, {"bias": True}), (nn.LSoftmax, {})],
)
def test_a_step_uses_its_sample(backend, module, options, size, sparse):
    head = module(40, 8, sample_rate=0.25, sparse_grad=sparse, **options).to(backend.device)
    whole = module(40, 8, **options).to(backend.device)
    whole.load_state_dict(head.state_dict())
    x, labels = batch(size, backend.device)
    ids = head.sampled_classes(labels)
    wanted = whole(x, labels, classes=ids)
    with torch.enable_grad() if sparse and size > 10 else backend.audited():  # dropping the padding waits
        found = head(x, labels)
        gradients = torch.autograd.grad(found, [x, *head.parameters()])
    exact = torch.autograd.grad(wanted, [x, *whole.parameters()])
    torch.testing.assert_close((found, *(g.to_dense() for g in gradients)), (wanted, *exact))
    assert gradients[1].is_sparse == sparse
    assert not sparse or torch.equal(gradients[1]._indices()[0], ids[ids >= 0])
    torch.testing.assert_close(head.eval()(x, labels), whole(x, labels))


@pytest.mark.parametrize("wrap", ["plain", "compiled", "checkpointed"])
def test_the_draw_follows_the_seed_and_resumes(wrap):
    torch.compiler.reset()
    x, labels = batch()

    def seeded(seed):
        torch.manual_seed(seed)
        return nn.CosFace(40, 8, scale=4.0, sample_rate=0.3)

    def step(call):
        loss = call(x, labels)
        return loss, *torch.autograd.grad(loss, x)

    head, twin, resumed = seeded(1), seeded(1), seeded(2)
    assert not torch.equal(head.sampled_classes(labels), resumed.sampled_classes(labels))
    call = {
        "plain": head,
        "compiled": torch.compile(head, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda *inputs: checkpoint(head, *inputs, use_reentrant=False),
    }[wrap]
    steps = [step(call) for _ in range(3)]
    torch.testing.assert_close(steps, [step(twin) for _ in range(3)])
    assert steps[0][0] != steps[1][0]
    with pytest.raises(ValueError, match="labels"):
        head(x, labels + 40)
    resumed.load_state_dict(head.state_dict())
    assert resumed(x, labels) == twin(x, labels)


def test_sampling_can_start_later():
    head, (x, labels) = nn.ArcFace(40, 8), batch()
    sampled = nn.ArcFace(40, 8, sample_rate=0.5)
    sampled.load_state_dict(head.state_dict())
    for rate in (0, 1.5):
        with pytest.raises(ValueError, match="sample_rate"):
            head.sample_rate = rate
    head.sample_rate = 0.2
    ids = head.sampled_classes(labels)
    assert len(ids) == 8
    assert head(x, labels) == fastloss.arcface(x, head.weight, labels, classes=ids)
