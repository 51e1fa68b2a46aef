"""What `gpu_check.py` runs. Each case returns a summary, or raises. With `toy` all are tiny and on CPU tensors."""

import copy
import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fastloss
from benchmarks import contenders, gpu_features, gpu_optimizers, gpu_timings, search, steps, witness
from benchmarks.cells import IN_BATCH_ON_GPU, PAIRS, SUITES, Cell
from fastloss import sampling
from fastloss.kernels.gemm.loop import RUN
from support import reference
from support.calls import Call, every_call
from support.compare import Comparison, differentiate, place, relative_error, under

Case = Callable[[], dict]


def _values(call: Call, device: torch.device) -> dict:
    """Against the float64 reference, with no wait for the device and the same bits twice."""
    with call.prepared(device) as (_, dense, arguments), torch.no_grad():
        wide = place(arguments, "cpu", torch.float64)
        value = dense(**place(wide, "cpu"))
    # With the value's signs. Otherwise a scale's gradient is a sum that nearly cancels, and shows only rounding.
    upstream = (torch.rand(value.shape) + 0.5).copysign(value.float())

    def results(may_wait: bool) -> dict[str, Tensor]:
        with call.prepared(device) as (fused, _, arguments):
            inputs, given = place(arguments, device), upstream.to(device)
            autocast = torch.autocast(device.type, call.dtype, enabled=call.dtype != torch.float32)
            on_wait = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
            on_wait("default" if may_wait else "error")
            found = differentiate(under(autocast, fused), inputs, given)
            on_wait("default")
        return {key: result.to_dense() for key, result in found.items()}

    first = results(may_wait=True)
    torch.testing.assert_close(results(may_wait=call.waits), first, rtol=0, atol=0)
    comparison = Comparison(first, dense, wide, upstream, differentiate(dense, wide, upstream), call.dtype)
    comparison.check(call.limit)
    return {"summary": f"error {max(comparison.errors().values()):.1e}"}


def _unit_rows(device: torch.device) -> dict:
    """Norms on either side of 1 have different exponents, so all lanes of a row must find the same one."""
    x = reference.unit(torch.randn(500, 25, device=device))
    error = relative_error(fastloss.similarity(x), reference.similarity(x.double()))
    assert error < 1e-5, error
    return {"summary": f"error {error:.1e}"}


def _offsets(classes: int, batch: int, features: int, device: torch.device) -> dict:
    """The last rows of W, and of B x C, lie past 2^31 elements. The PyTorch back end is the witness."""
    x = torch.randn(batch, features, device=device, requires_grad=True)
    W = torch.randn(classes, features, device=device, requires_grad=True)
    labels = classes - 1 - torch.arange(batch, device=device)
    arguments = {"x": x, "W": W, "labels": labels, "scale": 8.0}

    def sampled() -> list[Tensor]:
        found = differentiate(fastloss.arcface, arguments)
        return [found["value"], found["x"], found["W"][-2 * batch : -batch].clone(), found["W"][-batch:].clone()]

    fastloss.set_workspace_limit(2**35)
    fused = sampled()
    fastloss.set_workspace_limit(None)
    with fastloss.use_backend("torch"):
        return {"summary": f"error {witness.check(fused, sampled(), dtype='fp32'):.1e}"}


def _large_pairs(cell: Cell, device: torch.device) -> dict:
    """With many tiles and splits."""
    call = contenders.calls(cell, device)["function"]
    error = witness.check_cell(cell, contenders.step(cell, call)(), witness.exact_results(cell, call))
    return {"summary": f"error {error:.1e}"}


def _sparse_step(device: torch.device) -> dict:
    """The sampler and SparseSGD, against a dense step on the same classes."""
    head = fastloss.nn.ArcFace(5000, 512, sample_rate=0.1, sparse_grad=True, device=device)
    x, labels = torch.randn(64, 512, device=device), torch.randint(5000, (64,), device=device)
    ids, dense = head.sampled_classes(labels), head.weight.detach().clone().requires_grad_()
    assert len(ids.unique()) == 500
    assert torch.isin(labels, ids).all()
    if "CUDA" in sampling.status():  # or the two devices would draw in different ways
        assert torch.equal(ids.cpu(), copy.deepcopy(head).cpu().sampled_classes(labels.cpu()))
    head(x, labels).backward()
    fastloss.arcface(x, dense, labels, classes=ids).backward()
    fastloss.optim.SparseSGD(head.parameters(), lr=0.01, momentum=0.9).step()
    torch.testing.assert_close(head.weight, dense - 0.01 * dense.grad)
    return {"summary": "agrees"}


def _checks(toy: bool, device: torch.device) -> dict[str, Case]:
    values = {f"values {call}": partial(_values, call, device) for call in every_call()}
    large_pairs = (Cell(loss, 64 if toy else 12_001, 128, group=0) for loss in ("circle", "contrastive"))
    return {
        **{f"graph {name}": partial(gpu_features.captured_graph, name, device) for name in gpu_features.MODULES},
        **{f"torch.compile {name}": partial(gpu_features.compiled, name, device) for name in ("arcface", "circle")},
        "GradScaler": partial(gpu_features.grad_scaler, device),
        **{
            f"fuse {check.__name__}, {kind}": partial(check, kind, device)
            for check in (gpu_optimizers.graph, gpu_optimizers.grad_scaler, gpu_optimizers.compiled)
            for kind in gpu_optimizers.OPTIONS
        },
        "TF32": partial(gpu_features.tf32, device),
        **{
            f"bad label {loss}": partial(gpu_features.bad_label, loss, device)
            for loss in ("arcface", "center", "proxy_anchor")
        },
        "one rank": partial(gpu_features.one_rank, device),
        "unit rows": partial(_unit_rows, device),
        "sparse step": partial(_sparse_step, device),
        **{f"large {cell.loss}": partial(_large_pairs, cell, device) for cell in large_pairs},
        **values,
    }


def _head_cells() -> list[Cell]:
    shapes = [(512, 1_000_000), (4096, 51_000), (512, 360_232), (128, 1_000_000), (128, 360_232)]
    cells = [
        Cell("arcface", batch, 512, classes, dtype=dtype, without=("pml",))
        for (batch, classes), dtype in itertools.product(shapes, ("bf16", "fp32"))
    ]
    return [*cells, cells[0]._replace(dtype="fp16")]


def _pair_cells() -> list[Cell]:
    """pytorch-metric-learning lists triplets in more elements than CUDA's `nonzero` takes."""
    cells = [
        Cell(loss, batch, features, without=("pml",) * (batch > 1024 and "triplet" in loss))
        for (batch, features), loss in itertools.product(((1024, 512), (4096, 128), (128, 512)), PAIRS)
    ]
    return [*cells, Cell("triplet semihard", 4096, 128, group=410, without=("pml",))]


# Cells whose time depends on each of the table's tiles.
TUNED = [
    ("large", Cell("arcface", 512, 512, 1_000_000, dtype="bf16")),
    ("wide", Cell("arcface", 512, 512, 1_000_000, dtype="bf16")),
    ("large", Cell("arcface", 4096, 512, 51_000, dtype="bf16")),
    ("wide", Cell("arcface", 4096, 512, 51_000, dtype="bf16")),
    ("small", Cell("arcface", 512, 512, 360_232)),
    ("small", Cell("circle", 16_384, 512, dtype="bf16")),
    ("roomy", Cell("arcface", 512, 512, 1_000_000, dtype="bf16")),
    ("shallow", Cell("arcface", 4096, 512, 51_000)),
    ("sub_centers", Cell("arcface", 512, 512, 360_232, dtype="bf16", sub_centers=3)),
    ("narrow", Cell("arcface", 512, 512, 85_742, sub_centers=3)),
]


def cases(toy: bool) -> dict[str, Case]:
    """By name, the most important first."""
    device, rounds = torch.device("cpu" if toy else "cuda"), 1 if toy else 3

    def sized(case: Cell | steps.Training) -> Cell | steps.Training:
        return case._replace(batch=24, classes=case.classes and 300) if toy else case

    def timings(cells: list[Cell]) -> dict[str, Case]:
        cells = [sized(cell)._replace(group=min(cell.group, 12)) if toy else cell for cell in cells]
        timed = {f"time {c.loss}, {c.shape}": partial(gpu_timings.timed, c, device, rounds) for c in cells}
        return timed | {f"compile {c.loss}, {c.shape}": partial(gpu_timings.precompile, c, device) for c in cells}

    found = {f"check {name}": case for name, case in _checks(toy, device).items()}
    found["offsets past 2^31"] = partial(_offsets, *((300, 24) if toy else (4_200_000, 512)), 512, device)
    heads = _head_cells()
    found |= timings(heads[:2])
    for training in map(sized, steps.ON_GPU):
        found[f"time step, {training.shape}"] = partial(gpu_timings.timed_step, training, device, rounds)
        found[f"compile step, {training.shape}"] = partial(gpu_timings.precompile_step, training, device)
    found |= timings(IN_BATCH_ON_GPU + SUITES["reshaping"])
    for case in search.ON_GPU:
        small = case._replace(rows=150, queries=case.queries and 24) if toy else case
        found[f"time {small.function}, {small.shape}"] = partial(search.measured, small, device, rounds)
    found |= timings(heads[2:] + _pair_cells())
    for role, cell in TUNED:
        alone = sized(cell)._replace(without=("pml",))
        if toy and role == "shallow":
            alone = alone._replace(batch=RUN.value + 8)
        found[f"tune {role}, {alone.loss}, {alone.shape}"] = partial(
            gpu_timings.tune, role, alone, device, 2 if toy else None
        )
    return found
