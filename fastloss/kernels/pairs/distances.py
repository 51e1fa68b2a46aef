"""A chunk of distances, from a product. Pairs too near for that are measured again, by their differences."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels.common.arguments import Constant, Vector, ceil_div
from fastloss.kernels.gemm.loop import gemm_arguments
from fastloss.kernels.gemm.matrix import row_products
from fastloss.kernels.gemm.tiles import fitted, tiles_for
from fastloss.kernels.pairs.operands import Embeddings

NEAR = Constant(geometry.NEAR)
STEP = Constant(16)


class Side(NamedTuple):
    rows: Any
    factors: Any
    squares: Any
    deficits: Any


@triton.jit(do_not_specialize=["batch", "count", "diagonal"])
def distances_kernel(
    left: tl.tuple,
    right: tl.tuple,
    anchors: Side,
    refs: Side,
    out: tl.tensor,
    out_columns: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    diagonal: tl.tensor,
    WIDTH: tl.constexpr,
    MEASURE: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    dots, rows, columns = row_products(left, right, anchors.factors, Vector(refs.factors, 1), batch, count, WIDTH, GEMM)
    row_valid, valid = rows < batch, columns < count
    own = tl.load(anchors.squares + rows, row_valid, 0.0)[:, None]
    squared = own + tl.load(refs.squares + columns, valid, 0.0)[None, :] - 2.0 * dots
    squared = tl.where((squared < own * NEAR) & valid[None, :], -1.0, squared)
    squared = tl.where((diagonal >= 0) & ((rows + diagonal)[:, None] == columns[None, :]), own * 0.0, squared)

    # Each round settles one near pair in every row that has one.
    near = tl.min(tl.where(squared < 0.0, columns[None, :], count), 1)
    while tl.min(near) < count:
        sums = tl.zeros([rows.shape[0], STEP], tl.float32)
        for start in range(0, WIDTH, STEP):
            features, wanted = start + tl.arange(0, STEP)[None, :], (near < count)[:, None]
            difference = tl.load(anchors.rows + rows.to(tl.int64)[:, None] * WIDTH + features, wanted, 0.0)
            difference -= tl.load(refs.rows + near.to(tl.int64)[:, None] * WIDTH + features, wanted, 0.0)
            sums += difference * difference
        squared = tl.where(columns[None, :] == near[:, None], tl.sum(sums, 1)[:, None], squared)
        near = tl.min(tl.where(squared < 0.0, columns[None, :], count), 1)

    if MEASURE == "euclidean":
        squared = tl.sqrt(squared)
    elif MEASURE == "cosine":
        squared = 0.5 * squared + tl.load(anchors.deficits + rows, row_valid, 0.0)[:, None]
        squared += tl.load(refs.deficits + columns, valid, 0.0)[None, :]
    pointers = out + rows.to(tl.int64)[:, None] * out_columns + columns[None, :]
    tl.store(pointers, squared, row_valid[:, None] & (columns < out_columns)[None, :])


def measure_distances(anchors: Embeddings, refs: Embeddings, out: Tensor, *, measure: str, diagonal: int) -> None:
    """If `diagonal` is not negative, the first anchor is that ref and the others follow it."""
    (_, batch, width), count = anchors.operand.shape, refs.operand.shape[1]
    tiles = tiles_for(out)
    tile = fitted(tiles.small if width > 128 else tiles.shallow, depth=width)  # on sm_80 the other would spill
    distances_kernel[(ceil_div(batch, tile.rows) * ceil_div(count, tile.columns),)](
        anchors=Side(anchors.rows, anchors.factors, anchors.squares, anchors.deficits),
        refs=Side(refs.rows, refs.factors, refs.squares, refs.deficits),
        out=out,
        out_columns=out.shape[1],
        batch=batch,
        count=count,
        diagonal=diagonal,
        WIDTH=width,
        MEASURE=measure,
        **gemm_arguments(anchors.operand, refs.operand, tile, right_transposed=True),
    )
