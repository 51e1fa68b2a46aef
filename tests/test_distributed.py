"""Sharded heads, pair losses across ranks and checkpoints, against one process on the whole batch."""

import copy
import math
import re
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastloss
from fastloss import nn
from fastloss.distributed import exchange
from fastloss.optim import SparseSGD
from support.backends import running_on

CLASSES = 23
each_backend = pytest.mark.parametrize("backend_name", ["torch", "triton"])


def own_rows(sizes):
    start = sum(sizes[: dist.get_rank()])
    return slice(start, start + sizes[dist.get_rank()])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()


def wrapped(backbone, wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(copy.deepcopy(backbone))
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(copy.deepcopy(backbone), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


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
        assert (whole(mine.grad) - (full.grad[block] if mine.dim() else full.grad)).norm() <= 1e-5 * full.grad.norm()


@each_backend
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("sizes", [(4, 4), (5, 0, 2)])
def test_head_equals_one_process(pools, backend_name, name, sizes):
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
    DistributedDataParallel(model)
    assert torch.equal(head.weight, before)


def another_ranks_shard_is_refused():
    head, states = nn.ArcFace(24, 8, process_group=dist.group.WORLD), [None] * 3
    dist.all_gather_object(states, copy.deepcopy(head.state_dict()))
    for wrong, target in ((states[dist.get_rank() - 1], head), (states[0], nn.ArcFace(8, 8))):
        with pytest.raises(ValueError, match="this head holds classes"):
            target.load_state_dict(wrong)
    with pytest.raises(RuntimeError, match="size mismatch"):
        head.load_state_dict(nn.ArcFace(24, 8).state_dict())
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


def sizes_travel_beside_a_gpu_group():
    group = dist.new_group([0, 1, 2])
    with patch.object(dist, "get_backend_config", lambda _: "cuda:nccl"):
        assert exchange.on_host(group) is not group
        assert nn.ArcFace(CLASSES, 8, sample_rate=0.5, process_group=group)(torch.randn(2, 8), [0, 1]).isfinite()


@pytest.mark.parametrize(
    "check",
    [
        ranks_start_apart,
        empty_batches,
        bad_input_on_one_rank_stops_all,
        all_ranks_skip_a_step_together,
        wrappers_refuse_a_sharded_head,
        another_ranks_shard_is_refused,
        sizes_travel_beside_a_gpu_group,
    ],
)
def test_on_three_ranks(pools, check):
    pools[3].run(check)


def train(folder, steps, kind="sgd", wrapper="ddp", sample_rate=1.0):
    """Resume from the folder, take some steps on a fixed global batch, and save."""
    group = dist.group.WORLD if dist.is_initialized() else None
    backbone = torch.nn.Linear(5, 8) if group is None else wrapped(torch.nn.Linear(5, 8), wrapper)
    head = nn.Softmax(CLASSES, 8, bias=True, sample_rate=sample_rate, sparse_grad=kind == "sgd", process_group=group)
    groups = [{"params": module.parameters()} for module in (backbone, head)]
    optimizer = SparseSGD(groups, 0.1, 0.9) if kind == "sgd" else torch.optim.AdamW(groups, 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    state = {"backbone": backbone, "head": head, "optimizer": optimizer, "scheduler": scheduler}
    first = fastloss.distributed.load(folder, **state)["step"] if folder.exists() else 0
    rows = slice(None) if group is None else slice(group.rank(), None, group.size())
    for step in range(first, first + steps):
        torch.manual_seed(step)
        optimizer.zero_grad()
        head(backbone(torch.randn(6, 5)[rows]), torch.randint(CLASSES, (6,))[rows]).backward()
        optimizer.step()
        scheduler.step()
    fastloss.distributed.save(folder, **state, step=first + steps)


@pytest.mark.parametrize(("kind", "wrapper"), [("sgd", "ddp"), ("adam", "fsdp")])
def test_resume_on_other_numbers_of_ranks(pools, tmp_path, kind, wrapper):
    for folder, steps in ((tmp_path / "moved", 0), (tmp_path / "stayed", 0), (tmp_path / "stayed", 6)):
        torch.manual_seed(0)
        train(folder, steps, kind)
    pools[3].run(train, tmp_path / "moved", 2, kind, wrapper)
    pools[2].run(train, tmp_path / "moved", 2, kind, wrapper)
    train(tmp_path / "moved", 2, kind)
    for name in ("head.weight", "head.bias", "backbone.weight"):
        torch.testing.assert_close(
            *(fastloss.distributed.export_weight(tmp_path / run, name) for run in ("moved", "stayed"))
        )


def test_sampling_resumes_exactly(pools, tmp_path):
    for run, steps in (("broken", 2), ("broken", 2), ("whole", 4)):
        pools[2].run(train, tmp_path / run, steps, "sgd", "ddp", 0.4)
    assert torch.equal(*(fastloss.distributed.export_weight(tmp_path / run) for run in ("broken", "whole")))


def bank_resumes(folder):
    banks = [nn.MemoryBank(nn.Circle(), 8) for _ in range(3)]
    for bank, rank in zip(banks, (0, dist.get_rank()), strict=False):
        bank(torch.full((2 + rank, 3), 1.0 + rank), [rank] * (2 + rank))
    fastloss.distributed.save(folder, bank=banks[1])
    fastloss.distributed.load(folder, bank=banks[2])
    torch.testing.assert_close(banks[2].state_dict(), banks[0].state_dict())


def test_a_new_bank_resumes_with_one_ranks_whole_queue(pools, tmp_path):
    pools[2].run(bank_resumes, tmp_path)


def test_nothing_saved_is_dropped_silently(tmp_path):
    fastloss.distributed.save(tmp_path, head=nn.Softmax(CLASSES, 8, bias=True, sample_rate=0.5))
    fastloss.distributed.load(tmp_path, head=nn.Softmax(CLASSES, 8, bias=True))
    with pytest.raises(ValueError, match=r"no place for the checkpoint's 'head\.bias'"):
        fastloss.distributed.load(tmp_path, head=nn.Softmax(CLASSES, 8))


def test_another_optimizer_is_refused_and_changes_nothing(tmp_path):
    head, other = nn.ArcFace(CLASSES, 8), nn.ArcFace(CLASSES, 8)
    fastloss.distributed.save(tmp_path, head=head, optimizer=torch.optim.SGD(head.parameters(), 0.1), scaler=None)
    before, extra = other.weight.clone(), torch.zeros(1, requires_grad=True)
    wrong = {"Adam needs": torch.optim.Adam([other.weight]), "groups of": torch.optim.SGD([other.weight, extra], 0.1)}
    for message, optimizer in wrong.items():
        with pytest.raises(ValueError, match=message):
            fastloss.distributed.load(tmp_path, head=other, optimizer=optimizer)
        assert torch.equal(other.weight, before)
    assert fastloss.distributed.load(tmp_path, head=other, scaler=None) == {"scaler": None}


def test_an_interrupted_save_leaves_the_last_checkpoint(tmp_path):
    head = nn.ArcFace(CLASSES, 8)
    (tmp_path / "notes").mkdir()
    fastloss.distributed.save(tmp_path, head=head, step=1)
    saved = head.weight.detach().clone()
    head.weight.data.fill_(math.nan)
    with patch("torch.distributed.checkpoint.FileSystemWriter.finish", side_effect=KeyboardInterrupt):
        with pytest.raises(BaseException, match="KeyboardInterrupt"):
            fastloss.distributed.save(tmp_path, head=head, step=2)
    assert fastloss.distributed.load(tmp_path, head=head) == {"step": 1}
    assert torch.equal(head.weight, saved)
    fastloss.distributed.save(tmp_path, head=head, step=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fastloss-00000002", "notes"]


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    fastloss.distributed.save(tmp_path, backbone=torch.nn.Linear(2, 2), head=nn.ArcFace(CLASSES, 8))
    backbone = torch.nn.Linear(2, 2)
    before = copy.deepcopy(backbone.state_dict())
    for items, message in (({"head": nn.ArcFace(9, 8)}, "[23, 8]"), ({"other": nn.ArcFace(9, 8)}, "no 'other.weight'")):
        with pytest.raises(ValueError, match=re.escape(message)):
            fastloss.distributed.load(tmp_path, backbone=backbone, **items)
    torch.testing.assert_close(backbone.state_dict(), before)
    with pytest.raises(FileNotFoundError):
        fastloss.distributed.load(tmp_path / "elsewhere", backbone=backbone)
