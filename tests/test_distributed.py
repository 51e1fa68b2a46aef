"""Sharded heads and pair losses across ranks, against one process on the whole batch."""

import copy
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fastloss import nn
from fastloss.distributed import exchange
from fastloss.optim import SparseSGD
from support.backends import running_on
from support.wrappers import own_rows, whole, wrapped

CLASSES = 23
each_backend = pytest.mark.parametrize("backend_name", ["torch", "triton"])


def shard_like(head, module, **options):
    sharded = module(CLASSES, 8, process_group=dist.group.WORLD, **options)
    block = slice(sharded.shard.first, sharded.shard.first + sharded.shard.size)
    for name, parameter in sharded.class_parameters().items():
        parameter.data.copy_(getattr(head, name)[block])
    return sharded, block


HEADS = {
    "arcface": (nn.ArcFace, {"return_stats": True, "label_smoothing": 0.1}, {}),
    "softmax": (nn.Softmax, {"bias": True, "reduction": "sum", "return_stats": True}, {}),
    "sampled": (nn.CosFace, {"sub_centers": 2, "label_smoothing": 0.1, "return_stats": True}, {"sample_rate": 0.4}),
    "sparse": (nn.LSoftmax, {}, {"sample_rate": 0.3, "sparse_grad": True}),
    "learned": (nn.MarginSoftmax, {"reduction": "none", "scale": torch.nn.Parameter(torch.tensor(9.0))}, {}),
    "hard": (nn.ArcFace, {"hard_k": 9, "hard_margin": 0.1, "sub_centers": 2}, {"sample_rate": 0.6}),
    "curricular": (nn.CurricularFace, {"label_smoothing": 0.1, "class_weight": torch.arange(CLASSES) / 9}, {}),
    "circle": (nn.CircleSoftmax, {"gamma": torch.nn.Parameter(torch.tensor(20.0))}, {"sample_rate": 0.5}),
    "binary": (nn.SphereFace2, {"return_stats": True}, {}),
}


def head_equals_one_process(backend_name, name, sizes, wrapper):
    module, options, sampling = HEADS[name]
    backbone, head = torch.nn.Linear(5, 8), module(CLASSES, 8, **copy.deepcopy(options))
    sharded, block = shard_like(head, module, **copy.deepcopy(options), **sampling)
    model, rows = wrapped(backbone, wrapper), own_rows(sizes)
    inputs, labels = torch.randn(sum(sizes), 5), torch.randint(15, (sum(sizes),))  # the last of three ranks has none
    labels[1::5] = -100
    ids, used = sharded.sampled_classes(labels), [None] * len(sizes)
    dist.all_gather_object(used, ids[ids >= 0] + block.start)

    def step(network, loss, span, share, **extra):
        x = network(inputs[span])
        result = loss(x, labels[span], **extra | ({"m2": 0.2 * x.norm(dim=1)} if name == "learned" else {}))
        value, stats = result if isinstance(result, tuple) else (result, ())
        (value @ inputs[span, 0] * share if value.dim() else value).backward()
        return value, tuple(stats)

    wanted, wanted_stats = step(backbone, head, slice(None), 1 / len(sizes), classes=torch.cat(used))
    with running_on(backend_name):
        found, stats = step(model, sharded, rows, 1.0)
    close = {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(found, wanted[rows] if found.dim() else wanted, **close)
    torch.testing.assert_close(stats, tuple(field[rows] for field in wanted_stats), **close)
    torch.testing.assert_close(
        [whole(p.grad) for p in model.parameters()], [p.grad for p in backbone.parameters()], **close
    )
    for mine, full in zip(sharded.parameters(), head.parameters(), strict=True):
        own = full.grad[block] if full.numel() > 1 else full.grad
        assert (whole(mine.grad) - own).norm() <= 1e-5 * full.grad.norm()
    if name == "curricular":
        torch.testing.assert_close(sharded.t, head.t)


@each_backend
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("sizes", [(4, 4), (5, 0, 2)])
def test_head_equals_one_process(pools, backend_name, name, sizes):
    if backend_name == "triton" and name in ("circle", "binary"):
        pytest.skip("it adds nothing in the interpreter")
    pools[len(sizes)].run(head_equals_one_process, backend_name, name, sizes, "ddp")


def test_head_beside_fsdp(pools):
    pools[2].run(head_equals_one_process, "torch", "arcface", (3, 4), "fsdp")


PAIRS = {
    "contrastive": (nn.Contrastive, {}),
    "npair": (nn.NPair, {"reduction": "sum"}),
    "multi-similarity": (nn.MultiSimilarity, {"reduction": "none"}),
    "circle-refs": (nn.Circle, {}),
    "triplet": (nn.Triplet, {"mining": "all", "reduction": "mean_active", "return_stats": True}),
    "batch-hard": (nn.Triplet, {"mining": "batch_hard"}),
}


def pairs_equal_one_process(backend_name, name, sizes):
    module, options = PAIRS[name]
    backbone, inputs, labels = torch.nn.Linear(5, 8), torch.randn(sum(sizes), 5), torch.arange(sum(sizes)) % 3
    model, rows = wrapped(backbone, "ddp"), own_rows(sizes)

    def step(network, loss, span, share):
        x, view = network(torch.stack([inputs[span], inputs[span].flip(1)]))
        refs = {"refs": view, "ref_labels": labels[span], "self_index": range(len(x))} if "refs" in name else {}
        result = loss(x, labels[span], **refs)
        value, stats = result if isinstance(result, tuple) else (result, ())
        (value @ inputs[span, 0] * share if value.dim() else value).backward()
        return value, tuple(stats)

    wanted, wanted_stats = step(backbone, module(**options), slice(None), 1 / len(sizes))
    with running_on(backend_name):
        found, stats = step(model, copy.deepcopy(module(process_group=dist.group.WORLD, **options)), rows, 1.0)
    torch.testing.assert_close((found, stats), (wanted[rows] if found.dim() else wanted, wanted_stats))
    for mine, full in zip(model.parameters(), backbone.parameters(), strict=True):
        assert (mine.grad - full.grad).norm() <= 1e-5 * backbone.weight.grad.norm()


@each_backend
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("sizes", [(4, 4), (5, 0, 2)])
def test_pairs_equal_one_process(pools, backend_name, name, sizes):
    pools[len(sizes)].run(pairs_equal_one_process, backend_name, name, sizes)


def ranks_start_apart():
    head = nn.ArcFace(300, 8, sample_rate=0.1, process_group=dist.group.WORLD)
    starts = [None] * 3
    dist.all_gather_object(starts, (head.weight[0].tolist(), head.sampled_classes([]).tolist()))
    assert all(len({tuple(start[field]) for start in starts}) == 3 for field in (0, 1))


def empty_batches():
    head, rank = nn.ArcFace(3, 8, process_group=dist.group.WORLD), dist.get_rank()
    for size in (0, int(rank == 1)):
        x = torch.randn(size, 8, requires_grad=bool(size))
        loss = head(x, [0] * size)
        loss.backward()
        assert head.weight.grad.isfinite().all()
    assert loss > 0
    assert x.grad is None or x.grad.norm() > 0


def bad_input_on_one_rank_stops_all():
    guilty, group = dist.get_rank() == 1, dist.group.WORLD
    head, x = nn.ArcFace(CLASSES, 8, sample_rate=0.5, process_group=group), torch.randn(2, 8)
    for loss, labels in ((head, [0, CLASSES]), (head, [0.5, 1.0]), (head, [0]), (nn.Circle(process_group=group), [0])):
        with pytest.raises((TypeError, ValueError), match=r"labels|rank 1"):
            loss(x, labels if guilty else [0, 1])
    with pytest.raises(ValueError, match="same widths and dtypes"):
        head(x.double() if guilty else x, [0, 1])
    with running_on("triton"), pytest.raises(RuntimeError, match="label is outside"):
        head(x, [0, -1] if guilty else [0, 1])
    assert head(x, [0, 1]).isfinite()


def all_ranks_skip_a_step_together():
    for sparse in (False, True):
        head = nn.CosFace(CLASSES, 8, scale=4.0, sparse_grad=sparse, process_group=dist.group.WORLD)
        head.weight.data[0] *= 1e-8 if dist.get_rank() == 1 else 1.0  # only this row's gradient overflows
        optimizer, before = SparseSGD(head.parameters(), 0.1), head.weight.detach().clone()
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**110)
        scaler.scale(head(torch.randn(2, 8), [0, 1])).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(head.weight, before)
        assert scaler.get_scale() == 2.0**109


def wrappers_refuse_a_sharded_head():
    head = nn.ArcFace(24, 8, process_group=dist.group.WORLD)
    model, before = torch.nn.Sequential(torch.nn.Linear(5, 8), head), head.weight.detach().clone()
    for module in (head, model):
        with pytest.raises(RuntimeError, match="cannot wrap a sharded head"):
            DistributedDataParallel(module)
    with pytest.raises(RuntimeError, match="cannot wrap a sharded head"):
        wrapped(model, "fsdp")
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.weight"])
    with pytest.raises(RuntimeError, match="shard_classes"):
        DistributedDataParallel(model)
    assert torch.equal(head.weight, before)


def another_ranks_shard_is_refused():
    head, states = nn.ArcFace(24, 8, process_group=dist.group.WORLD), [None] * 3
    dist.all_gather_object(states, copy.deepcopy(head.state_dict()))
    for wrong, target in ((states[dist.get_rank() - 1], head), (states[0], nn.ArcFace(8, 8))):
        with pytest.raises(ValueError, match="this head holds classes"):
            target.load_state_dict(wrong)
    with pytest.raises(RuntimeError, match="size mismatch"):
        head.load_state_dict(nn.ArcFace(25, 8).state_dict())
    assert torch.equal(head.weight, states[dist.get_rank()]["weight"])
    head.load_state_dict(states[dist.get_rank()])


def a_shard_is_saved_whole_or_not_at_all(folder):
    import torch.distributed.checkpoint as dcp

    head, path = nn.ArcFace(24, 8, process_group=dist.group.WORLD), folder / f"{dist.get_rank()}.pt"
    with pytest.raises(dcp.CheckpointException, match=r"use fastloss\.distributed\.save"):
        dcp.save(head.state_dict(), checkpoint_id=folder / "direct")
    torch.save(head.state_dict(), path)
    head.load_state_dict(torch.load(path, weights_only=True))


def test_a_shard_is_saved_whole_or_not_at_all(pools, tmp_path):
    pools[2].run(a_shard_is_saved_whole_or_not_at_all, tmp_path)


def two_of_three_ranks_on_a_gpu_group():
    """Sizes travel over a gloo group beside it, which must not upset the user's own groups, earlier or later."""
    dist.new_group([1, 2])
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        with patch.object(dist, "get_backend_config", lambda _: "cuda:nccl"):
            head = nn.ArcFace(CLASSES, 8, sample_rate=0.5, process_group=group)
            assert head(torch.randn(2 + dist.get_rank(), 8), [0] * (2 + dist.get_rank())).isfinite()
        assert group in exchange._host_groups
    count = torch.ones(())
    dist.all_reduce(count, group=dist.new_group([0, 1, 2], timeout=timedelta(seconds=20)))
    assert count == 3


@pytest.mark.parametrize(
    "check",
    [
        ranks_start_apart,
        empty_batches,
        bad_input_on_one_rank_stops_all,
        all_ranks_skip_a_step_together,
        wrappers_refuse_a_sharded_head,
        another_ranks_shard_is_refused,
        two_of_three_ranks_on_a_gpu_group,
    ],
)
def test_on_three_ranks(pools, check):
    pools[3].run(check)
