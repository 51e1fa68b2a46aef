"""Updates from sparse gradients."""

import copy

import pytest
import torch

from fastloss import nn
from fastloss.optim import SparseSGD


def batch(device="cpu"):
    return torch.randn(4, 8, device=device), torch.randint(20, (4,), device=device)


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.9, "weight_decay": 0.01}, {"momentum": 0.5, "nesterov": True, "lr": torch.tensor(0.05)}],
)
@pytest.mark.parametrize(
    ("module", "form"), [(nn.Softmax, {"bias": True}), (nn.CosFace, {"sub_centers": 2, "scale": 2.0})]
)
def test_matches_sgd_when_every_row_is_sampled(backend, module, form, options):
    """With a dense backbone in the same optimizer, a scheduler, accumulation and GradScaler."""
    dense = torch.nn.ModuleList([torch.nn.Linear(8, 8), module(20, 8, **form)]).to(backend.device)
    torch.nn.init.normal_(dense[1].weight)
    sparse, batches = copy.deepcopy(dense), [batch(backend.device) for _ in range(4)]
    sparse[1].sparse_grad = True
    for model, kind in ((dense, torch.optim.SGD), (sparse, SparseSGD)):
        optimizer = kind(model.parameters(), **{"lr": 0.1} | copy.deepcopy(options))
        scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.amp.GradScaler(backend.device)
        for number, (x, labels) in enumerate(batches):
            scaler.scale(model[1](model[0](x), labels)).backward()
            if number % 2:
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_only_the_gradients_rows_move(backend, dtype):
    weight = backend.tensor(torch.ones(3, 9).T, dtype)
    optimizer = SparseSGD([weight], lr=0.5, momentum=0.5, weight_decay=1.0)
    for rows in ([7, 2, 7], [2], []):
        rows = backend.tensor([rows], torch.int64)
        weight.grad = torch.sparse_coo_tensor(
            rows, weight.new_ones(rows.shape[1], 3), weight.shape, check_invariants=True
        )
        stale = weight.square().sum()
        optimizer.step()
    assert weight[:, 0].tolist() == [1, 1, -1, 1, 1, 1, 1, -0.5, 1]
    weight.grad = weight.detach().to_sparse(1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("optimizer", [SparseSGD, torch.optim.SparseAdam])
@pytest.mark.parametrize("name", ["sampled", "center"])
def test_unused_classes_stay(backend, name, optimizer):
    head = (
        nn.Center(20, 8, sparse_grad=True)
        if name == "center"
        else nn.CosFace(20, 8, scale=2.0, sample_rate=0.4, sparse_grad=True)
    )
    head, (x, labels) = head.to(backend.device), batch(backend.device)
    used, before = labels.unique() if name == "center" else head.sampled_classes(labels), head.weight.detach().clone()
    head(x, labels).backward()
    optimizer(head.parameters(), lr=0.1).step()
    assert torch.equal((head.weight != before).any(1).nonzero()[:, 0], used)


def test_autograd_does_not_copy_a_sparse_gradient():
    head, made = nn.ArcFace(20, 8, sample_rate=0.5, sparse_grad=True), []
    head.weight.register_hook(lambda gradient: made.append(gradient._values().data_ptr()))
    head(*batch()).backward()
    assert made == [head.weight.grad._values().data_ptr()]


def test_grad_scaler_skips_a_sparse_overflow():
    head = nn.ArcFace(20, 8, sample_rate=0.5, sparse_grad=True)
    optimizer, before = SparseSGD(head.parameters(), 0.1, 0.9), head.weight.detach().clone()
    scaler = torch.amp.GradScaler("cpu", init_scale=float("inf"))
    scaler.scale(head(*batch())).backward()
    scaler.step(optimizer)
    assert torch.equal(head.weight, before)


@pytest.mark.parametrize("options", [{"lr": -1.0}, {"momentum": float("nan")}, {"nesterov": True}])
def test_bad_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SparseSGD([torch.zeros(1)], **options)
