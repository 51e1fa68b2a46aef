"""A tile's cosines, counted above each of a few windows and kept only within them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import Operand
from fastloss.kernels.common.arguments import Vector, as_vector, ceil_div, padded
from fastloss.kernels.gemm.loop import gemm_arguments
from fastloss.kernels.gemm.matrix import row_products
from fastloss.kernels.gemm.tiles import fitted, tiles_for


@triton.jit(do_not_specialize=["row_factors", "window_count", "batch", "count"])
def sift_kernel(
    left: tl.tuple,
    right: tl.tuple,
    row_factors: tl.tensor,
    column_factors: Vector,
    spans: tl.tensor,
    windows: tl.tensor,
    above: tl.tensor,
    scores: tl.tensor,
    kept: tl.tensor,
    out_columns: tl.tensor,
    window_count: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    dots, rows, columns = row_products(left, right, row_factors, column_factors, batch, count, WIDTH, GEMM)
    rows, columns = rows[:, None], columns[None, :]
    start, stop = 0, tl.where(rows < batch, count, 0)
    if spans is not None:
        start, stop = tl.load(spans + 2 * rows, rows < batch, 0), tl.load(spans + 2 * rows + 1, rows < batch, 0)
    dots = tl.where((columns >= start) & (columns < stop), dots, -float("inf"))

    inside = tl.zeros(dots.shape, tl.int1)
    for window in range(window_count):
        over = dots >= tl.load(windows + 2 * window + 1)
        inside |= (dots >= tl.load(windows + 2 * window)) ^ over
        tl.store(above + tl.program_id(0).to(tl.int64) * window_count + window, tl.sum(over.to(tl.int32)))
    places = rows.to(tl.int64) * out_columns + columns
    tl.store(kept + places, inside, (rows < batch) & (columns < out_columns))
    tl.store(scores + places, dots, inside)


def sift(left: Operand, right: Operand, *, spans: Tensor | None, windows: Tensor) -> tuple[Tensor, Tensor]:
    (_, batch, width), count = left.values.shape, right.count
    tile = fitted(tiles_for(windows).small, depth=width)
    programs = ceil_div(batch, tile.rows) * ceil_div(count, tile.columns)
    above = windows.new_empty((programs, len(windows)), dtype=torch.int32)
    scores = windows.new_empty((batch, padded(count)))
    kept = torch.empty_like(scores, dtype=torch.bool)
    sift_kernel[(programs,)](
        row_factors=left.factors,
        column_factors=as_vector(right.factors),
        spans=spans,
        windows=windows,
        above=above,
        scores=scores,
        kept=kept,
        out_columns=scores.shape[1],
        window_count=len(windows),
        batch=batch,
        count=count,
        WIDTH=width,
        **gemm_arguments(left.values, right.values, tile, right_transposed=True),
    )
    return above.sum(0), scores[kept]
