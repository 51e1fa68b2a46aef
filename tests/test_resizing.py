"""`add_classes` and `keep_classes`, against training that had those classes all along."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist

from fastloss import nn
from fastloss.distributed import full_state_dict, load, save, shard_classes
from fastloss.optim import SparseAdamW, SparseSGD
from support.wrappers import own_rows, world_mesh, wrapped

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=0.1, amsgrad=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5),
    "rprop": torch.optim.Rprop,
}
KEPT = [9, 2, 5, 0, 7, 1]


def step(head, optimizer, labels, **options):
    optimizer.zero_grad()
    loss = head(torch.arange(8.0 * len(labels)).view(-1, 8).square().sin(), labels, **options)
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("build", [partial(nn.ArcFace, sub_centers=2), partial(nn.Softmax, bias=True)])
def test_as_if_the_classes_had_only_been_out_of_use(backend, build, kind):
    whole, head = build(10, 8).to(backend.device), build(7, 8).to(backend.device)
    if getattr(whole, "bias", None) is not None:
        whole.bias.data[7:] = 0
    head.load_state_dict({name: value[:7] for name, value in whole.state_dict().items()})
    optimizer, whole_optimizer = (OPTIMIZERS[kind](module.parameters()) for module in (head, whole))
    with torch.device(backend.device):
        graph = step(head, optimizer, [0, 2, 6])
        step(whole, whole_optimizer, [0, 2, 6], classes=range(7))
        assert head.add_classes(whole.weight[7:], optimizer) == range(7, 10)
        torch.testing.assert_close(step(head, optimizer, [9, 1, 8]), step(whole, whole_optimizer, [9, 1, 8]))
        head.keep_classes(KEPT, optimizer)
        step(head, optimizer, [0, 1, 2])
        step(whole, whole_optimizer, KEPT[:3], classes=KEPT)
    assert graph.grad_fn is not None  # it was alive throughout
    torch.testing.assert_close(head.state_dict(), {name: value[KEPT] for name, value in whole.state_dict().items()})


@pytest.mark.parametrize("build", [nn.ArcFace, nn.LSoftmax, nn.Center, nn.ProxyAnchor])
def test_counted_classes_start_as_usual_and_train(build):
    head = build(5, 8)
    optimizer, old = torch.optim.Adafactor(head.parameters()), head.weight.detach().clone()
    head.add_classes(500)
    assert torch.equal(head.weight[:5], old)
    assert head.weight[5:].std().item() == pytest.approx(build(500, 8).weight.std().item(), rel=0.1)
    for label in (504, 505):
        before = head.weight[label].clone()
        step(head, optimizer, [0, label])
        assert not torch.equal(head.weight[label], before)
        head.add_classes(1, optimizer)


def test_a_sampled_head_draws_its_new_classes():
    head = nn.CosFace(10, 8, sample_rate=0.5, sparse_grad=True)
    optimizer = SparseSGD(head.parameters(), 0.1, 0.9)
    step(head, optimizer, [0, 1])
    head.add_classes(90, optimizer)
    drawn = head.sampled_classes([0, 99])
    step(head, optimizer, [0, 99])
    assert len(drawn) == 50
    assert torch.equal(
        optimizer.state[head.weight]["momentum_buffer"][10:].any(1).nonzero()[:, 0] + 10, drawn[drawn >= 10]
    )


FUSING = {"sgd": partial(SparseSGD, lr=0.1, momentum=0.9), "adamw": partial(SparseAdamW, lr=0.1, eps=0.1)}


def resizing_when_fused(kind, build, place=lambda head: None):
    """Beside the same optimizer unfused. A gradient that waits for its step is dropped by both."""
    found = []
    for fused in (True, False):
        torch.manual_seed(0)
        head = build(10, 8)
        place(head)
        optimizer = FUSING[kind](head.parameters(), fuse=[head.weight] if fused else [])
        for method, argument in (("add_classes", 5), ("keep_classes", [14, *KEPT]), ("add_classes", 2)):
            step(head, optimizer, [0, 3, head.num_classes - 1])
            head(torch.ones(2, 8), [0, 1]).backward()
            getattr(head, method)(argument, optimizer)
        step(head, optimizer, [8, 0, 1])
        assert (head.weight.grad is None) == fused
        found.append((head.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", FUSING)
@pytest.mark.parametrize(
    "build",
    [
        partial(nn.ArcFace, sub_centers=2),
        partial(nn.CosFace, sample_rate=0.6, sparse_grad=True),
        partial(nn.Softmax, bias=True),
        nn.SphereFace2,
        nn.CurricularFace,
    ],
)
def test_with_a_fused_optimizer(kind, build):
    resizing_when_fused(kind, build)


def shards_resize_when_fused():
    resizing_when_fused("adamw", partial(nn.ArcFace, process_group=dist.group.WORLD))
    resizing_when_fused("sgd", nn.ArcFace, partial(shard_classes, mesh=world_mesh()))


def test_sharded_with_a_fused_optimizer(pools):
    pools[3].run(shards_resize_when_fused)


def lbfgs(head):
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=1, lr=0)
    optimizer.step(lambda: head(torch.ones(1, 8), [0]).backward() or 0.0)
    return optimizer


BAD = {
    "ids must be distinct, got 1": lambda head, optimizer: head.keep_classes([0, 1, 1], optimizer),
    r"ids must be in \[0, 5\), got 5": lambda head, optimizer: head.keep_classes([0, 5], optimizer),
    "got -1": lambda head, optimizer: head.keep_classes([-1], optimizer),
    "N >= 1": lambda head, optimizer: head.keep_classes([], optimizer),
    "integer dtype": lambda head, optimizer: head.keep_classes(torch.ones(5, dtype=torch.bool), optimizer),
    "rows must be at least 0": lambda head, optimizer: head.add_classes(-1, optimizer),
    r"shape \[N, 8\]": lambda head, optimizer: head.add_classes(torch.ones(8), optimizer),
    "rows must be finite": lambda head, optimizer: head.add_classes(torch.ones(1, 8) / 0, optimizer),
    "the one that trains": lambda head, _: head.add_classes(1, torch.optim.SGD(nn.Center(1, 1).parameters())),
    "must be a torch.optim.Optimizer": lambda head, _: head.add_classes(1, "adam"),
    "cannot follow them": lambda head, _: head.add_classes(1, lbfgs(head)),
    "capture again": lambda head, optimizer: setattr(head, "captured", True) or head.add_classes(1, optimizer),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_changes_nothing(message):
    head = nn.ArcFace(5, 8)
    step(head, optimizer := torch.optim.Adam(head.parameters()), [0, 1])
    before = copy.deepcopy((head.weight, optimizer.state[head.weight]))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        BAD[message](head, optimizer)
    torch.testing.assert_close((head.weight, optimizer.state[head.weight]), before, rtol=0, atol=0)


def a_sharded_head_follows_one_process(folder, plain):
    def built(classes):
        head = nn.Softmax(classes, 8, bias=True, process_group=dist.group.WORLD if plain else None)
        if not plain:
            shard_classes(head, world_mesh())
        return head, torch.optim.Adam(head.parameters(), 0.1)

    alone, (head, optimizer) = nn.Softmax(7, 8, bias=True), built(7)
    head.load_state_dict(alone.state_dict())
    pairs, rows = [(alone, torch.optim.Adam(alone.parameters(), 0.1)), (head, optimizer)], torch.randn(13, 8)
    for method, argument in (("add_classes", rows), ("keep_classes", [19, 3, 4, 12, 0, 8, 17]), ("add_classes", 0)):
        x, labels = torch.randn(6, 8), torch.randint(alone.num_classes, (6,))
        for (module, stepper), own in zip(pairs, (slice(None), own_rows((3, 1, 2))), strict=True):
            stepper.zero_grad()
            (loss := module(x[own], labels[own])).backward()
            stepper.step()
            getattr(module, method)(argument, stepper)
        torch.testing.assert_close(full_state_dict(head), alone.state_dict())
    assert loss.grad_fn is not None

    for ids in ([0, 1, 2 + dist.get_rank()], [0, 1, 7 if dist.get_rank() else 2], [0, 1]):
        with pytest.raises(ValueError, match=r"the same arguments|ids must be in|bad input|ranks"):
            head.keep_classes(ids, optimizer)
    head.add_classes(20, optimizer)
    save(folder, head=head, optimizer=optimizer)
    other, other_optimizer = built(27)
    load(folder, head=other, optimizer=other_optimizer)
    torch.testing.assert_close(full_state_dict(other), full_state_dict(head))
    assert len(full_state_dict(head)["weight"].unique(dim=0)) == 27


def fsdp_refuses():
    for module in (nn.ArcFace(9, 8), nn.ProxyNCA(9, 8)):
        with pytest.raises(RuntimeError, match="before fully_shard"):
            wrapped(module, "fsdp").add_classes(3)


@pytest.mark.parametrize("plain", [True, False])
def test_sharded(pools, tmp_path, plain):
    pools[3].run(a_sharded_head_follows_one_process, tmp_path, plain)


def test_weights_that_fsdp_manages_cannot_change(pools):
    pools[3].run(fsdp_refuses)
