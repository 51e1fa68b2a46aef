"""Modules inside DDP and FSDP2, and heads whose weight is a DTensor, against one process on the whole batch."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastloss
from fastloss import nn
from fastloss.distributed import clip_grad_norm_, full_state_dict, shard_classes
from fastloss.dropin import pml
from support.backends import running_on
from support.wrappers import own_rows, whole, world_mesh, wrapped

SMALL, LARGE = ((4, 1, 2), 8, 22), ((100, 100, 100), 64, 5000)  # each rank's rows, D, C
EVEN = ((3, 3, 3), 8, 22)
each_size = pytest.mark.parametrize(
    ("backend_name", "sizes"), [("torch", SMALL), ("torch", LARGE), ("triton", SMALL)], ids=["small", "large", "triton"]
)


class Model(torch.nn.Module):
    def __init__(self, head, features=8):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(5, features), head

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)


def batches(sizes, classes, steps=3):
    """Each step's whole batch, and this rank's part."""
    for _ in range(steps):
        everyone = torch.randn(sum(sizes), 5), torch.randint(classes, (sum(sizes),))
        yield everyone, [part[own_rows(sizes)] for part in everyone]


def assert_near(found, wanted):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (found[name].double() - value.double()).norm() <= 2e-5 * value.double().norm(), name


def allocated_shapes():
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Shapes(TorchDispatchMode):
        seen = set()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.seen |= {t.shape for t in tree_leaves(result) if type(t) is torch.Tensor}
            return result

    return Shapes()


def functions_take_a_dtensor(backend_name, sizes):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    (rows, features, classes), mesh = sizes, world_mesh()
    x, labels = torch.randn(sum(rows), features, requires_grad=True), torch.randint(classes, (sum(rows),))
    W, bias = torch.randn(classes, features, requires_grad=True), torch.randn(classes, requires_grad=True)
    names = ("softmax", "lsoftmax", "sphereface", "cosface", "arcface", "margin_softmax")
    for function in (getattr(fastloss, name) for name in names[:: 4 if backend_name == "triton" else 1]):
        plain = {"W": W} | ({"bias": bias} if function is fastloss.softmax else {})
        split = {name: distribute_tensor(t.detach(), mesh, [Shard(0)]).requires_grad_() for name, t in plain.items()}
        wanted = function(x, labels=labels, **plain)
        with running_on(backend_name):
            loss = function(x[own_rows(rows)], labels=labels[own_rows(rows)], **split)
        dx, *found = torch.autograd.grad(loss, [x, *split.values()])
        dist.all_reduce(dx)
        exact = (wanted, *torch.autograd.grad(wanted, [x, *plain.values()]))
        assert_near(dict(enumerate((loss, dx / len(rows), *map(whole, found)))), dict(enumerate(exact)))
    with allocated_shapes() as shapes:
        function(x[own_rows(rows)], split["W"], labels[own_rows(rows)]).backward()
    assert split["W"].to_local().shape in shapes.seen
    assert W.shape not in shapes.seen
    with pytest.raises(ValueError, match=r"must have Shard\(0\)"):
        fastloss.arcface(x, distribute_tensor(W.detach(), mesh, [Replicate()]), labels)
    with pytest.raises(TypeError, match="must be a plain tensor"):
        fastloss.proxy_anchor(x, split["W"], labels)


def fsdp_trains_a_sharded_head(backend_name, sizes):
    """With a learned scale, which FSDP2 takes only in the shape [1], and PyTorch's own clipping."""
    from torch.distributed.fsdp import fully_shard

    (rows, features, classes), mesh = sizes, world_mesh()
    alone = Model(nn.ArcFace(classes, features, scale=torch.nn.Parameter(torch.tensor([9.0]))), features)
    model = copy.deepcopy(alone)
    fully_shard(model, mesh=mesh, ignored_params=shard_classes(model.head, mesh))
    optimizers = [torch.optim.SGD(network.parameters(), 0.1, 0.9) for network in (alone, model)]
    for inputs in batches(rows, classes, steps=2):
        for network, optimizer, given in zip((alone, model), optimizers, inputs, strict=True):
            optimizer.zero_grad()
            with running_on("torch" if network is alone else backend_name):
                network(*given).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
    assert_near(full_state_dict(model), alone.state_dict())
    assert model.head.logits(torch.randn(2, features)).shape == (2, model.head.shard.size)


def plain_shards_clip_by_one_norm(backend_name, sizes):
    rows, features, classes = sizes
    for wrapper, sparse in (("ddp", True), ("fsdp", False)):
        torch.manual_seed(0)
        alone = Model(nn.CosFace(classes, features, scale=8.0), features)
        head = nn.CosFace(classes, features, scale=8.0, sparse_grad=sparse, process_group=dist.group.WORLD)
        head.load_state_dict(alone.head.state_dict())
        model = Model(head)
        model.backbone = wrapped(alone.backbone, wrapper)
        everyone, own = next(batches(rows, classes))
        alone(*everyone).backward()
        with running_on(backend_name):
            model(*own).backward()
        with pytest.raises(RuntimeError, match=r"use fastloss\.distributed\.clip_grad_norm_"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        norms = (
            clip_grad_norm_(model.parameters(), 0.01),
            torch.nn.utils.clip_grad_norm_(alone.double().parameters(), 0.01),
        )
        assert_near(*({"norm": norm} for norm in norms))
        for network in (model, alone):
            torch.optim.SGD(network.parameters(), 10.0, foreach=False).step()
        assert_near(full_state_dict(model), alone.state_dict())


def centers_move_as_in_one_process(backend_name, sizes):
    rows, features, classes = sizes
    for wrapper in ("ddp", "fsdp"):
        alone = Model(nn.Center(classes, features, alpha=0.5), features)
        model = wrapped(alone, wrapper)
        alone.head.process_group = dist.new_subgroups(1)[0]
        for everyone, own in batches(rows, classes):
            alone(*everyone)
            with running_on(backend_name):
                model(*own).backward()
        assert_near(full_state_dict(model), alone.state_dict())


def native_bank(size, features, **options):
    return nn.MemoryBank(nn.Contrastive(), size, **options)


def drop_in_bank(size, features, **options):
    return pml.losses.CrossBatchMemory(pml.losses.ContrastiveLoss(), features, size, **options)


def banks_keep_their_queues(backend_name, sizes):
    """Each rank its own, or with a process group, all one."""
    rows, features, _ = sizes
    for bank in (native_bank, drop_in_bank):
        for group in (None, dist.group.WORLD):
            alone = Model(bank(2 * sum(rows), features), features)
            model = Model(bank(2 * sum(rows), features, process_group=group), features)
            model.backbone.load_state_dict(alone.backbone.state_dict())
            model = DistributedDataParallel(model)
            for everyone, own in batches(rows, 3):
                wanted = alone(*(own if group is None else everyone))
                with running_on(backend_name):
                    loss = model(*own)
                torch.testing.assert_close(loss, wanted)
                torch.autograd.backward([loss, wanted])
            assert_near(model.module.state_dict(), alone.state_dict())
            if group is not None:
                assert_near(*({"grad": network.backbone.weight.grad} for network in (model.module, alone)))


def ddp_takes_sparse_gradients(backend_name, sizes):
    rows, features, classes = EVEN if sizes == SMALL else sizes
    for module in (partial(nn.Softmax, bias=True), nn.Center):
        alone = Model(module(classes, features, sparse_grad=True), features)
        model = wrapped(alone, "ddp")
        for everyone, own in batches(rows, classes, steps=2):
            alone(*everyone).backward()
            with running_on(backend_name):
                model(*own).backward()
        assert model.module.head.weight.grad.is_sparse
        assert_near(*({name: whole(p.grad) for name, p in m.named_parameters()} for m in (model.module, alone)))


@each_size
@pytest.mark.parametrize(
    "check",
    [
        functions_take_a_dtensor,
        fsdp_trains_a_sharded_head,
        plain_shards_clip_by_one_norm,
        centers_move_as_in_one_process,
        banks_keep_their_queues,
        ddp_takes_sparse_gradients,
    ],
)
def test_equals_one_process(pools, check, backend_name, sizes):
    pools[3].run(check, backend_name, sizes)


def a_head_that_fsdp_gathers():
    """It is an ordinary layer within the model's call, and has only some of its classes outside it."""
    alone = Model(nn.ArcFace(22, 8, scale=torch.nn.Parameter(torch.tensor([9.0]))))
    model, (everyone, own) = wrapped(alone, "fsdp"), next(batches(EVEN[0], 22))
    torch.autograd.backward([model(*own), alone(*everyone)])
    assert_near(*({name: whole(p.grad) for name, p in m.named_parameters()} for m in (model, alone)))
    with pytest.raises(RuntimeError, match="inside the model's forward"):
        model.head.logits(torch.randn(2, 8))


def a_dtensor_head_starts_on_meta():
    with torch.device("meta"):
        head = nn.ArcFace(22, 8, sample_rate=0.5)
    shard_classes(head, world_mesh())
    head.to_empty(device="cpu").reset_parameters()
    states = [None] * 3
    dist.all_gather_object(states, head.sampler_state.tolist())
    assert states[0] == states[2]
    assert len(whole(head.weight).unique(dim=0)) == 22
    assert whole(head.weight).std().item() == pytest.approx(0.01, rel=0.2)
    assert head(torch.randn(2, 8), [0, 21]).isfinite()


def what_a_dtensor_head_cannot_do():
    mesh = world_mesh()
    for head, message in ((nn.ArcFace(22, 8, sparse_grad=True), "no sparse gradients"), (nn.ArcFace(4, 8), "none")):
        with pytest.raises(ValueError, match=message):
            shard_classes(head, mesh)
        assert type(head.weight) is torch.nn.Parameter
    shard_classes(head := nn.ArcFace(22, 8), mesh)
    with pytest.raises(RuntimeError, match="cannot wrap a sharded head"):
        DistributedDataParallel(Model(head))


def a_dtensor_head_skips_a_step_on_all_ranks():
    head = nn.CosFace(22, 8, scale=4.0)
    head.weight.data[21] *= 1e-8  # only this row's gradient overflows
    shard_classes(head, world_mesh())
    optimizer, before = torch.optim.SGD(head.parameters(), 0.1), whole(head.weight)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**110)
    scaler.scale(head(torch.randn(2, 8), [0, 21])).backward()
    scaler.step(optimizer)
    assert torch.equal(whole(head.weight), before)


@pytest.mark.parametrize(
    "check",
    [
        a_head_that_fsdp_gathers,
        a_dtensor_head_starts_on_meta,
        what_a_dtensor_head_cannot_do,
        a_dtensor_head_skips_a_step_on_all_ranks,
    ],
)
def test_on_three_ranks(pools, check):
    pools[3].run(check)
