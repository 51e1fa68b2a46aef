"""Checks values at sizes that no dense reference can hold. The witness is the PyTorch back end, in float64."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import fastloss
from benchmarks import contenders
from benchmarks.cells import Cell
from support.compare import LIMITS, ROW_SLACK, SMALLEST_ROW, place, placed

_BLOCK = 64  # rows: among a million single ones, rounding alone puts a few over any useful limit
_MINED = ("triplet", "multi_similarity", "arcface inter-top-k")
_TIED_SHARE = 0.05  # of the rows. Among millions of near ties, float64 decides a few otherwise.


def exact_results(cell: Cell, call: contenders.Call) -> tuple[Tensor, ...]:
    """The loss and gradients of a cell's "function" call."""
    function, leaves = call
    arguments = [placed(value, leaves[0].device, torch.float64) for value in function.args]
    wide = partial(function.func, *arguments, **place(function.keywords, leaves[0].device, torch.float64))
    with fastloss.use_backend("torch"):
        return contenders.step(cell._replace(dtype="fp32"), (wide, arguments[: len(leaves)]))()


def _worst_block(errors: Tensor) -> float:
    blocks = torch.nn.functional.pad(errors, (0, -len(errors) % _BLOCK)).view(-1, _BLOCK)
    return float(blocks.square().mean(1).sqrt().max())


def check(results: Sequence[Tensor], exact: Sequence[Tensor], *, dtype: str, has_ties: bool = False) -> float:
    """Each result as a whole, and then by blocks in which every row counts alike. Returns the worst whole error."""
    limit, worst = LIMITS[contenders.DTYPES[dtype]], 0.0
    for number, (found, wanted) in enumerate(zip(results, exact, strict=True)):
        assert found.isfinite().all(), f"result {number} is not finite"
        wrong, norms = (torch.atleast_2d(t).norm(dim=-1).flatten() for t in (found - wanted, wanted))
        floored = norms.clamp(min=max(SMALLEST_ROW * float(norms.max()), 1e-300))
        if has_ties:
            wrong[(wrong / floored).topk(int(_TIED_SHARE * len(wrong))).indices] = 0
        whole, block = float(wrong.norm() / floored.norm()), _worst_block(wrong / floored)
        assert whole <= limit, f"result {number} errs by {whole:.1e}"
        assert block <= ROW_SLACK * limit, f"a block of rows of result {number} errs by {block:.1e}"
        worst = max(worst, whole)
    return worst


def check_cell(cell: Cell, results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    return check(results, exact, dtype=cell.dtype, has_ties=cell.loss.startswith(_MINED) or cell.sub_centers > 1)
