"""The best score of each segment of a row, and the scores of the segments whose best is above the row's floor."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import Operand, SearchPlan
from fastloss.kernels.common.arguments import Vector, as_vector, ceil_div
from fastloss.kernels.gemm.loop import gemm_arguments
from fastloss.kernels.gemm.matrix import row_products
from fastloss.kernels.gemm.tiles import fitted, tiles_for


@triton.jit(do_not_specialize=["row_factors", "floors", "batch", "count"])
def segments_kernel(
    left: tl.tuple,
    right: tl.tuple,
    row_factors: tl.tensor,
    column_factors: Vector,
    bias: Vector,
    floors: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    dots, rows, columns = row_products(left, right, row_factors, column_factors, batch, count, WIDTH, GEMM)
    if bias is not None:
        dots += tl.load(bias.data + columns.to(tl.int64) * bias.stride, columns < count, 0.0).to(tl.float32)[None, :]
    dots = tl.where((columns < count)[None, :], tl.where(dots == dots, dots, float("inf")), -float("inf"))
    best = tl.max(dots, 1)
    places = rows.to(tl.int64) * tl.cdiv(count, GEMM.columns) + tl.program_id(0) // tl.cdiv(batch, GEMM.rows)
    tl.store(maxima + places, best, rows < batch)
    wanted = best > tl.load(floors + rows, rows < batch, float("inf"))
    tl.store(scores + places[:, None] * GEMM.columns + tl.arange(0, GEMM.columns)[None, :], dots, wanted[:, None])


def segment_scores(
    plan: SearchPlan, queries: Operand, gallery: Operand, *, bias: Tensor | None, floors: Tensor
) -> tuple[Tensor, Tensor]:
    (_, batch, width), count = queries.values.shape, gallery.count
    tile = fitted(tiles_for(floors).small, depth=width)
    maxima = floors.new_empty((batch, ceil_div(count, tile.columns)))
    scores = floors.new_empty((*maxima.shape, tile.columns))
    segments_kernel[(ceil_div(batch, tile.rows) * maxima.shape[1],)](
        row_factors=queries.factors,
        column_factors=as_vector(gallery.factors),
        bias=as_vector(bias),
        floors=floors,
        scores=scores,
        maxima=maxima,
        batch=batch,
        count=count,
        WIDTH=width,
        **gemm_arguments(queries.values, gallery.values, tile, right_transposed=True),
    )
    return scores, maxima
