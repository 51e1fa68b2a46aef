"""InfoNCE, what SupCon adds to the pair losses' tests, and the memory bank's keys."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import nn
from support import pair_reference
from support.backends import backend_fixture, running_on
from support.compare import DTYPES, assert_matches, compared, differentiate, under
from support.memory import PeakMemory
from support.pair_variants import clustered, infonce_inputs
from support.small_batch import WEIGHTS, X

backend = backend_fixture("torch", "torch-gpu", "triton")


def learned(value):
    return torch.tensor(value, requires_grad=True)


def test_infonce_on_the_small_batch(backend):
    found = differentiate(fastloss.infonce, {"queries": backend.tensor(X[:3]), "keys": backend.tensor(WEIGHTS)})
    assert (found["value"].item(), found["queries"].norm().item()) == pytest.approx((5.970952, 2.959038), rel=5e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_infonce_as_clip_with_extra_keys(backend, dtype):
    arguments = infonce_inputs(features=136) | {"scale": learned(14.0), "symmetric": True, "reduction": "sum"}
    assert_matches(backend, "infonce", arguments, dtype, dense=pair_reference.infonce)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_infonce_is_cross_entropy(symmetric, reduction):
    def plain(queries, keys, scale, symmetric, reduction):
        logits = scale * F.normalize(queries) @ F.normalize(keys).T
        sides = [logits, logits[:, :19].T] if symmetric else [logits]
        return sum(F.cross_entropy(side, torch.arange(19), reduction=reduction) for side in sides) / len(sides)

    arguments = infonce_inputs() | {"scale": learned(5.0), "symmetric": symmetric, "reduction": reduction}
    with running_on("torch") as backend:
        assert_matches(backend, "infonce", arguments, dense=plain)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_infonce_late_in_training(backend, dtype):
    arguments = infonce_inputs(12, 12, features=128, spread=0.02)
    assert_matches(backend, "infonce", arguments, dtype, dense=pair_reference.infonce)


def tight_groups(size, spread):
    labels = torch.arange(24) // size
    return {"x": clustered(labels, torch.randn(12, 128), spread).requires_grad_(), "labels": labels}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_supcon_of_two_views_late_in_training(backend, dtype):
    assert_matches(backend, "supcon", tight_groups(2, 0.02), dtype, dense=pair_reference.supcon)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_supcon_of_collapsed_groups_errs_as_plain_pytorch_at_most(backend, dtype):
    """The gradient is then a difference of nearly equal cosines, so the products' rounding decides its error."""
    arguments = tight_groups(4, 0.1)
    found = compared(backend, "supcon", arguments, dtype, dense=pair_reference.supcon)
    autocast = torch.autocast("cpu", dtype, enabled=dtype != torch.float32)
    plain = found._replace(results=differentiate(under(autocast, pair_reference.supcon), arguments, found.upstream))
    assert found.errors()["x"] <= 2 * plain.errors()["x"]


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 3), (1, 1)])
def test_infonce_with_nothing_to_tell_apart(backend, queries, keys):
    arguments = {"queries": backend.tensor(torch.ones(queries, 4)), "keys": backend.tensor(torch.ones(keys, 4))}
    found = differentiate(fastloss.infonce, arguments | {"symmetric": True})
    assert len(found) == 3
    assert all((value == 0).all() for value in found.values())


def test_a_nan_in_an_extra_key_shows(backend):
    queries, keys = (tensor.detach().to(backend.device) for tensor in infonce_inputs(3, 5).values())
    keys[4, 0] = math.nan
    assert fastloss.infonce(queries, keys).isnan()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"keys": torch.ones(2, 12)}, ValueError, "keys must have a row for each of the 19 queries, got 2"),
        ({"keys": torch.ones(19, 2, 12)}, ValueError, "keys must have shape"),
        ({"keys": torch.arange(19)}, TypeError, "keys must be float32"),
        ({"queries": torch.ones(12)}, ValueError, "queries must have shape"),
        ({"scale": -1.0}, ValueError, "scale must be positive"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"symmetric": "yes"}, TypeError, "symmetric must be True or False"),
        ({"process_group": "world"}, TypeError, "process_group must be a group"),
    ],
)
def test_infonce_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        fastloss.infonce(**infonce_inputs() | changes)


@pytest.mark.parametrize("library", ["torch", "torch-gpu"])
@pytest.mark.parametrize("name", ["infonce", "supcon"])
def test_within_the_workspace(library, name):
    (x, keys), limit = infonce_inputs(1500, 1500).values(), 2**21
    fastloss.set_workspace_limit(limit)
    with running_on(library), PeakMemory() as memory:
        getattr(fastloss, name)(x, keys if name == "infonce" else torch.arange(1500) // 4).backward()
    assert memory.peak <= limit + 12 * x.nbytes


def test_the_infonce_module_learns_its_scale_and_compiles():
    torch.compiler.reset()
    module, counter = nn.InfoNCE(symmetric=True), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, fullgraph=True, backend=counter)
    for size in range(5, 10):
        module.scale, arguments = 2.0 * size, infonce_inputs(size, size + 2)
        wanted = differentiate(fastloss.infonce, arguments | {"scale": 2.0 * size, "symmetric": True})
        torch.testing.assert_close(differentiate(compiled, arguments), wanted)
    assert counter.frame_count <= 2
    module.scale = torch.nn.Parameter(torch.tensor(3.0))
    module(**arguments).backward()
    wanted = differentiate(pair_reference.infonce, arguments | {"scale": learned(3.0), "symmetric": True})
    torch.testing.assert_close([parameter.grad for parameter in module.parameters()], [wanted["scale"]])


def ranks_equal_one_process(symmetric, reduction):
    """Rank 1 has only extra keys. As under DDP, gradients are those of the sum of the ranks' losses."""
    rank, (queries, keys) = dist.get_rank(), infonce_inputs(7, 12).values()
    own, extra = torch.arange(7).split([4, 0, 3])[rank], torch.arange(7, 12).split([3, 2, 0])[rank]
    own_keys, options = torch.cat([own, extra]), {"symmetric": symmetric, "reduction": reduction}
    whole = differentiate(pair_reference.infonce, {"queries": queries, "keys": keys, "scale": learned(5.0)} | options)
    part = {"queries": queries[own], "keys": keys[own_keys], "scale": learned(5.0), "process_group": dist.group.WORLD}
    found = differentiate(fastloss.infonce, part | options)
    dist.all_reduce(found["scale"])
    value, times = (whole["value"][own], 1) if reduction == "none" else (whole["value"], 3)
    wanted = {"queries": whole["queries"][own], "keys": whole["keys"][own_keys], "scale": whole["scale"]}
    torch.testing.assert_close(found, {"value": value} | {name: times * part for name, part in wanted.items()})
    with pytest.raises(ValueError, match=r"keys must have a row|rank 0 of the process group"):
        fastloss.infonce(**part | {"keys": part["keys"][: 3 if rank == 0 else None]})
    with pytest.raises(ValueError, match="same arguments"):
        fastloss.infonce(**part, symmetric=rank == 0)


@pytest.mark.parametrize(("symmetric", "reduction"), [(False, "mean"), (True, "mean"), (True, "none")])
def test_ranks_equal_one_process(pools, symmetric, reduction):
    pools[3].run(ranks_equal_one_process, symmetric, reduction)


def moco(group=None):
    """The bank is InfoNCE against the batch's keys and then the earlier ones."""
    bank, earlier = nn.MemoryBank(nn.NPair(scale=5.0, normalize=True), 10, process_group=group), torch.zeros(0, 12)
    own, times = (slice(None), 1) if group is None else (slice(2 * group.rank(), 2 * group.rank() + 2), 2)
    for _ in range(4):
        queries, keys = infonce_inputs(4, 4).values()
        loss = bank(queries[own], keys=keys[own])
        earlier = torch.cat([keys.detach(), earlier])
        queue = torch.cat([earlier[:8], earlier[8:12][2:]])  # of the oldest batch, the first rows have gone
        wanted = pair_reference.infonce(queries, queue, scale=5.0)
        found, of_keys = torch.autograd.grad(loss, [queries, keys], allow_unused=True)
        torch.testing.assert_close((loss, found[own]), (wanted, times * torch.autograd.grad(wanted, queries)[0][own]))
        assert of_keys is None


def moco_together():
    moco(dist.group.WORLD)


def test_a_bank_of_keys_is_moco(pools):
    moco()
    pools[2].run(moco_together)


@pytest.mark.parametrize("wrap", ["compiled", "checkpointed"])
def test_a_bank_of_keys_when_wrapped(wrap):
    torch.compiler.reset()
    plain, bank = (nn.MemoryBank(nn.NPair(), 6) for _ in range(2))
    call = {
        "compiled": torch.compile(bank, fullgraph=True, backend="aot_eager"),
        "checkpointed": partial(checkpoint, bank, use_reentrant=False),
    }[wrap]
    (first, keys), (second, later_keys) = (infonce_inputs(4, 4).values() for _ in range(2))
    losses = [module(first, keys=keys) + module(second, keys=later_keys) for module in (call, plain)]
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, [first, second])) for loss in losses))


def test_a_bank_of_labelled_keys():
    bank, seen, labels = nn.MemoryBank(nn.SupCon(), 12), [], torch.tensor([0, 1, -100, 0])
    for _ in range(3):
        queries, keys = infonce_inputs(4, 4).values()
        seen.append(keys.detach())
        wanted = pair_reference.supcon(queries, labels, refs=torch.cat(seen), ref_labels=labels.repeat(len(seen)))
        torch.testing.assert_close(bank(queries, labels, keys=keys), wanted)
    before = {name: value.clone() for name, value in bank.state_dict().items()}
    with pytest.raises(ValueError, match="keys must have the shape of x"):
        bank(queries, labels, keys=keys[:3])
    with pytest.raises(TypeError, match="needs labels, keys= or both"):
        bank(queries)
    torch.testing.assert_close(bank.state_dict(), before, rtol=0, atol=0)
