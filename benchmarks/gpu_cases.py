"""What `gpu_check.py` runs. Each case returns a summary, or raises. With `toy` all are tiny and on the CPU."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

import fastloss
from benchmarks import contenders, run, steps
from benchmarks.cells import PAIRS, Cell
from fastloss import measure
from support import pair_reference, pair_variants, reference, variants
from support.compare import DTYPES, LIMITS, differentiate, place, relative_error, under

Case = Callable[[], dict]


def _values(name: str, device: torch.device, dtypes: list[torch.dtype]) -> dict:
    """Against the float64 reference, with no wait for the device and the same bits twice."""
    head = name in variants.HEADS
    variant = (variants.HEADS if head else pair_variants.PAIRS)[name]
    worst = {}
    for dtype in dtypes:
        torch.manual_seed(0)
        features = 512 if dtype == torch.bfloat16 else None
        arguments = (variants.head_inputs if head else pair_variants.pair_inputs)(variant, dtype, features=features)
        exact = differentiate(
            getattr(reference if head else pair_reference, variant.loss), place(arguments, "cpu", torch.float64)
        )
        fused = under(torch.autocast(device.type, dtype, dtype != torch.float32), getattr(fastloss, variant.loss))
        inputs = place(arguments, device)
        first = differentiate(fused, inputs)
        strict = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
        strict("error")
        second = differentiate(fused, inputs)
        strict("default")
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        worst[str(dtype)] = max(relative_error(first[key], exact[key]) for key in exact)
        assert worst[str(dtype)] <= LIMITS[dtype], worst
    return {"summary": str(worst)}


def _unit_rows(device: torch.device) -> dict:
    """Norms on either side of 1 have different exponents, so all lanes of a row must find the same one."""
    x = reference.unit(torch.randn(500, 25, device=device))
    error = relative_error(fastloss.similarity(x), reference.similarity(x.double()))
    assert error < 1e-5, error
    return {"summary": f"error {error:.1e}"}


def _graph(build: Callable[[], torch.nn.Module], device: torch.device) -> dict:
    """A captured step follows new inputs, a new margin and the module's own state."""
    module = build().to(device)
    twin = copy.deepcopy(module)
    x, labels = torch.randn(64, 128, device=device, requires_grad=True), torch.arange(64, device=device) // 4
    found: list[Tensor] = []

    def step(loss: torch.nn.Module) -> list[Tensor]:
        value = loss(x, labels)
        return [value.detach(), *torch.autograd.grad(value, [x, *loss.parameters()])]

    def replay() -> None:
        found[:] = step(module)

    step(module), step(twin)
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replay()
        replay = graph.replay
    for margin in (0.1, 0.3):
        x.data.normal_()
        if "margin" in getattr(module, "live_options", ()):
            module.margin = twin.margin = margin
        replay()
        torch.testing.assert_close(found, step(twin))
    return {"summary": "replays agree"}


def _offsets(classes: int, batch: int, features: int, device: torch.device) -> dict:
    """The last rows of W, and of B x C, lie past 2^31 elements. The PyTorch back end is the witness."""
    x = torch.randn(batch, features, device=device, requires_grad=True)
    W = torch.randn(classes, features, device=device, requires_grad=True)
    labels = classes - 1 - torch.arange(batch, device=device)
    arguments = {"x": x, "W": W, "labels": labels, "scale": 8.0}

    def sampled() -> list[Tensor]:
        found = differentiate(fastloss.arcface, arguments)
        return [found["value"], found["x"], found["W"][-2 * batch : -batch].clone(), found["W"][-batch:].clone()]

    fastloss.set_workspace_limit(2**34)
    fused = sampled()
    with fastloss.use_backend("torch"):
        errors = [relative_error(a, b) for a, b in zip(fused, sampled(), strict=True)]
    fastloss.set_workspace_limit(None)
    assert max(errors) < 1e-4, errors
    return {"summary": f"errors {max(errors):.1e}"}


def _large_pairs(name: str, batch: int, device: torch.device) -> dict:
    """Past the workspace limit, with many tiles and splits."""
    labels = torch.randint(batch // 8, (batch,), device=device)
    arguments = {"x": torch.randn(batch, 128, device=device, requires_grad=True), "labels": labels}
    fused = differentiate(getattr(fastloss, name), arguments)
    with fastloss.use_backend("torch"):
        witness = differentiate(getattr(fastloss, name), place(arguments, "cpu"))
    error = max(relative_error(fused[key], witness[key]) for key in fused)
    assert error < 1e-4, error
    return {"summary": f"errors {error:.1e}"}


def _sparse_step(device: torch.device) -> dict:
    """The sampler and SparseSGD, against a dense step on the same classes."""
    head = fastloss.nn.ArcFace(5000, 128, sample_rate=0.1, sparse_grad=True, device=device)
    x, labels = torch.randn(64, 128, device=device), torch.randint(5000, (64,), device=device)
    ids, dense = head.sampled_classes(labels), head.weight.detach().clone().requires_grad_()
    assert len(ids.unique()) == 500
    assert torch.isin(labels, ids).all()
    if fastloss.sampling.status() != "loaded, built for CPU":  # or the two devices would draw in different ways
        assert torch.equal(ids.cpu(), copy.deepcopy(head).cpu().sampled_classes(labels.cpu()))
    head(x, labels).backward()
    fastloss.arcface(x, dense, labels, classes=ids).backward()
    fastloss.optim.SparseSGD(head.parameters(), 0.01, 0.9).step()
    torch.testing.assert_close(head.weight, dense - 0.01 * dense.grad)
    return {"summary": "agrees"}


def _timed(cell: Cell, device: torch.device, rounds: int) -> dict:
    row = run.measured(cell, device, rounds)
    return row | {"summary": f"{run.fastest_peer(row)[1]:.2f}x; {run.listed(row)}"}


def _timed_step(case: steps.Training, device: torch.device) -> dict:
    row = steps.measured(case, device, rounds=1)
    return row | {"summary": run.listed(row)}


def _tune(kernel: str, cell: Cell, device: torch.device) -> dict:
    """The whole step's time with each neighbour of one kernel's tile shape."""
    from triton.runtime import OutOfResources

    from fastloss.kernels import tiles

    wide, architecture = cell.dtype == "fp32", tiles.capability(torch.empty(0, device=device))
    table = list(tiles.TABLE.get(architecture, tiles.TABLE[89]))
    current = getattr(table[wide], kernel)
    step = contenders.step(cell, contenders.calls(cell, device)["function"])
    times = {}
    changes = [{}, {"stages": current.stages + 1}, {"step": current.step * 2}, {"step": max(current.step // 2, 16)}]
    changes += [{"warps": 4}, {"rows": 192 - current.rows}, *[{"columns": current.columns // 2}] * (kernel != "sweep")]
    for change in changes:
        table[wide] = table[wide]._replace(**{kernel: current._replace(**change)})
        with patch.dict(tiles.TABLE, {architecture: tuple(table)}):
            try:
                times[str(tuple(current._replace(**change)))] = round(
                    measure.milliseconds({"": step}, device, 1)[""], 3
                )
            except OutOfResources:
                continue
    return {"ms": times, "summary": ", ".join(f"{shape} {times[shape]}" for shape in sorted(times, key=times.get)[:4])}


def cases(toy: bool) -> dict[str, Case]:
    """By name, the most important first."""
    device, found = torch.device("cpu" if toy else "cuda"), {}
    every = variants.HEADS | pair_variants.PAIRS
    modules = {
        "arcface": partial(fastloss.nn.ArcFace, 1000, 128, sample_rate=0.5),
        "proxy_anchor": partial(fastloss.nn.ProxyAnchor, 100, 128),
        "memory bank": lambda: fastloss.nn.MemoryBank(fastloss.nn.Triplet(), 100),
    }
    for name, build in modules.items():
        found[f"check graph {name}"] = partial(_graph, build, device)
    found["check unit rows"] = partial(_unit_rows, device)
    found["check sparse step"] = partial(_sparse_step, device)
    for name in ("circle", "contrastive"):
        found[f"check large {name}"] = partial(_large_pairs, name, 64 if toy else 12_001, device)
    for name, variant in every.items():
        found[f"check values {name}"] = partial(_values, name, device, DTYPES if variant.products else DTYPES[:1])
    found["offsets past 2^31"] = partial(_offsets, *((40, 4, 8) if toy else (4_200_000, 512, 512)), device)

    shapes = itertools.product(("bf16", "fp32"), (1_000_000, 360_232), (512, 128))
    cells = [Cell("arcface", batch, 512, classes, dtype=dtype, without=("pml",)) for dtype, classes, batch in shapes]
    trainings, later = steps.ON_GPU, []
    for batch, features in ((1024, 512), (4096, 128), (128, 512)):
        later += [
            Cell(loss, batch, features, without=("pml",) * (batch > 1024 and "triplet" in loss)) for loss in PAIRS
        ]
    later.append(Cell("triplet semihard", 4096, 128, group=410, without=("pml",)))
    if toy:
        cells, later = [Cell("arcface", 8, 16, 50, dtype="bf16")], [Cell("circle", 8, 16)]
        trainings = [case._replace(classes=200, batch=8, features=16) for case in trainings]
    timings = [
        (f"time {cell.loss}, {cell.shape}", partial(_timed, cell, device, 1 if toy else 3)) for cell in cells + later
    ]
    found |= timings[: len(cells)]
    found |= {
        f"time step, C {case.classes:,}, rate {case.rate}": partial(_timed_step, case, device) for case in trainings
    }
    found |= timings[len(cells) :]
    for cell, kernel in itertools.product(cells[:2] + cells[4:5], ("sweep", "pull", "push")):
        found[f"tune {kernel}, {cell.shape}"] = partial(
            _tune, kernel, cell._replace(without=("pml", "compiled")), device
        )
    return found
