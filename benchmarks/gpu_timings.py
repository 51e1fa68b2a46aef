"""The timed cases of `gpu_check.py`. Each checks its values first, at the size at which it is timed."""

from collections.abc import Iterator
from unittest.mock import patch

import torch
from triton.runtime import OutOfResources

import fastloss
from benchmarks import contenders, run, steps, witness
from benchmarks.cells import Cell
from fastloss import measure
from fastloss.kernels.common.device import capability
from fastloss.kernels.gemm import tiles


def _summary(row: dict, ratio: float | None) -> str:
    parts = [ratio and f"{ratio:.2f}x", f"error {row['error']:.0e}", run.listed(row)]
    parts += [f"{name} ran out of memory" for name in row.get("out_of_memory", ())]
    return "; ".join(filter(None, parts))


def precompile(cell: Cell, device: torch.device) -> dict:
    """Fill the compilers' caches on disk."""
    calls = contenders.calls(cell, device)
    for name in calls.keys() & {"function", "compiled", contenders.YARDSTICK}:
        contenders.step(cell, calls[name])()
    return {}


def precompile_step(case: steps.Training, device: torch.device) -> dict:
    """fastloss compiles the same kernels for any number of classes."""
    for way in set(case.ways) & {*steps.OURS, "compiled"}:
        steps.build(way, case if way == "compiled" else case._replace(classes=8192), device).step()
    return {}


def timed(cell: Cell, device: torch.device, rounds: int) -> dict:
    calls = contenders.calls(cell, device)
    exact = witness.exact_results(cell, calls["function"])
    error = witness.check_cell(cell, contenders.step(cell, calls["function"])(), exact)
    del exact
    row = {"loss": cell.loss, "shape": cell.shape, "error": error}
    row |= run.timed({name: contenders.step(cell, call) for name, call in calls.items()}, device, rounds)
    has_peer = row["ms"].keys() - set(contenders.OURS)
    return row | {"summary": _summary(row, run.fastest_peer(row)[1] if has_peer else None)}


def _step_error(way: str, case: steps.Training, device: torch.device) -> float:
    """With no decay, the optimizer's first state shows the gradient. `torch.optim` must make the same step of that."""
    trainer = steps.build(way, case, device, weight_decay=0.0)
    ids = trainer.head.sampled_classes(trainer.labels)
    before = trainer.head.weight.detach()[ids].requires_grad_()
    trainer.step()
    state = trainer.optimizer.state[trainer.head.weight]
    if case.optimizer == "SGD":
        gradient = state["momentum_buffer"][ids]
    else:
        gradient = state["exp_avg"][ids] / (1 - trainer.optimizer.defaults["betas"][0])
    after, x, slots = trainer.head.weight.detach()[ids], trainer.x, torch.searchsorted(ids, trainer.labels)
    del trainer, state  # makes room for the witness

    wide = [tensor.detach().double().requires_grad_() for tensor in (x, before)]
    with fastloss.use_backend("torch"):
        exact = torch.autograd.grad(fastloss.arcface(*wide, slots), wide)
    error = witness.check([x.grad, gradient], exact, dtype=case.dtype)
    before.grad = gradient
    steps.torch_optimizer(case, [before], weight_decay=0.0).step()
    torch.testing.assert_close(after, before.detach(), rtol=1e-5, atol=1e-7)
    return error


def timed_step(case: steps.Training, device: torch.device, rounds: int) -> dict:
    error = max(_step_error(way, case, device) for way in case.ways if way in steps.OURS)
    row = steps.measured(case, device, rounds) | {"error": error}
    return row | {"summary": _summary(row, steps.speed_up(row))}


def _neighbours(tile: tiles.Tile) -> Iterator[tiles.Tile]:
    yield tile
    yield from (tile._replace(stages=tile.stages + change) for change in (-1, 1))
    yield tile._replace(warps=8 if tile.warps == 4 else 4)
    for side in ("depth", "rows", "columns"):
        sizes = (getattr(tile, side) // 2, getattr(tile, side) * 2)
        yield from (tile._replace(**{side: size}) for size in sizes if 32 <= size <= 256)


def tune(role: str, cell: Cell, device: torch.device, most: int | None) -> dict:
    """The time of forward and backward with each neighbour of one of the table's tiles."""
    like = torch.empty(0, device=device)
    current, call = tiles.tiles_for(like), contenders.calls(cell, device)["function"]
    step, exact = contenders.step(cell, call), witness.exact_results(cell, call)
    times, too_large = {}, []
    for tile in list(_neighbours(getattr(current, role)))[:most]:
        with patch.dict(tiles.TABLE, {capability(like): current._replace(**{role: tile})}):
            try:
                witness.check_cell(cell, step(), exact)
            except OutOfResources:
                too_large.append(str(tuple(tile)))
            except AssertionError as error:
                raise AssertionError(f"with {tile}, {error}") from error
            else:
                times[str(tuple(tile))] = round(measure.milliseconds({"": step}, device, rounds=1)[""], 3)
    fastest = ", ".join(f"{shape} {times[shape]}" for shape in sorted(times, key=times.get)[:4])
    return {"ms": times, "too_large": too_large, "summary": f"ms: {fastest}; now {next(iter(times.values()))}"}
