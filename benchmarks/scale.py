"""Sizes past the workspace limit: one step each, and its memory beside that limit."""

import time
from collections.abc import Iterator

import torch

import fastloss
from benchmarks import contenders
from benchmarks.cells import Cell
from fastloss import measure, settings

_ALONE = ("eager", "compiled", "pml", "sentence-transformers")
CASES = [
    (Cell("arcface", 256, 512, 500_000), 2**27),
    *((Cell(loss, 16_384, 128), 2**28) for loss in ("circle", "triplet semihard")),
]


def measured(cell: Cell, limit: int | None, device: torch.device) -> dict:
    call = contenders.calls(cell._replace(without=_ALONE), device)["function"]
    step, leaves, seconds = contenders.step(cell, call), call[1], []

    def timed() -> None:
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)

    fastloss.set_workspace_limit(limit)
    allowed = settings.workspace_limit(leaves[1] if cell.classes else None)
    beyond = (measure.peak_bytes(timed, device) or 0) - sum(leaf.nbytes for leaf in leaves)
    fastloss.set_workspace_limit(None)
    memory = {"peak_mib": {"function": round(beyond / 2**20)}, "limit_mib": round(allowed / 2**20)}
    return {"loss": cell.loss, "shape": cell.shape, "ms": {"function": round(1e3 * seconds[0])}} | memory


def rows(device: torch.device) -> Iterator[dict]:
    return (measured(cell, limit, device) for cell, limit in CASES)
