"""A chunk of distances, from a product. Pairs too near for that are measured again, by their differences."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels.access import Constant, Strided, block, ceil_div, strided, vectors
from fastloss.kernels.prepare import DEFICIT, SIZE, Vectors
from fastloss.kernels.product import tile_product
from fastloss.kernels.tiles import fitted, tiles_for

NEAR = Constant(geometry.NEAR)


@triton.jit(do_not_specialize=["batch", "count", "diagonal"])
def distances_kernel(
    operand: tl.tensor,
    units: tl.tensor,
    scalars: Strided,
    ref_operand: Strided,
    ref_units: tl.tensor,
    ref_scalars: Strided,
    out: tl.tensor,
    width: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    diagonal: tl.tensor,
    D: tl.constexpr,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row_blocks = tl.cdiv(batch, ROWS)
    rows, first = block(tl.program_id(0) % row_blocks, ROWS), tl.program_id(0) // row_blocks * COLUMNS
    lanes = tl.arange(0, COLUMNS)
    row_valid, columns = rows < batch, first + lanes
    valid = columns < count
    dots, _ = tile_product(
        operand, rows, row_valid, ref_operand, columns, valid, None, None, None, D, STEP, False, "tf32x3"
    )
    own = tl.load(scalars[0] + SIZE * scalars[1] + rows, row_valid, 0.0)[:, None]
    squared = own + tl.load(ref_scalars[0] + SIZE * ref_scalars[1] + columns, valid, 0.0)[None, :] - 2.0 * dots
    squared = tl.where((squared < own * NEAR) & valid[None, :], -1.0, squared)
    itself = (diagonal >= 0) & ((rows + diagonal).to(tl.int32)[:, None] == columns[None, :])
    squared = tl.where(itself, own * 0.0, squared)

    # Each round settles one near pair in every row that has one.
    lane = tl.min(tl.where(squared < 0.0, lanes[None, :], COLUMNS), 1)
    while tl.min(lane) < COLUMNS:
        sums = tl.zeros([ROWS, STEP], tl.float32)
        for start in range(0, D, STEP):
            features = start + tl.arange(0, STEP)[None, :]
            wanted = (lane < COLUMNS)[:, None] & (features < D)
            difference = tl.load(units + rows[:, None] * D + features, wanted, 0.0)
            difference -= tl.load(ref_units + (first + lane).to(tl.int64)[:, None] * D + features, wanted, 0.0)
            sums += difference * difference
        squared = tl.where(lanes[None, :] == lane[:, None], tl.sum(sums, 1)[:, None], squared)
        lane = tl.min(tl.where(squared < 0.0, lanes[None, :], COLUMNS), 1)

    if MEASURE == "euclidean":
        squared = tl.sqrt(squared)
    elif MEASURE == "cosine":
        squared = 0.5 * squared + tl.load(scalars[0] + DEFICIT * scalars[1] + rows, row_valid, 0.0)[:, None]
        squared += tl.load(ref_scalars[0] + DEFICIT * ref_scalars[1] + columns, valid, 0.0)[None, :]
    tl.store(out + rows[:, None] * width + columns[None, :], squared, row_valid[:, None] & (columns < width)[None, :])


def distances(measure: str, anchors: Vectors, refs: Vectors, diagonal: int, out: Tensor) -> None:
    """If `diagonal` is not negative, the first anchor is that ref and the others follow it."""
    (batch, features), count = anchors.operand.shape, len(refs.operand)
    shape = tiles_for(out, torch.float32).sweep._replace(rows=64)
    distances_kernel[(ceil_div(batch, shape.rows) * ceil_div(count, shape.columns),)](
        *(anchors.operand, anchors.units, strided(anchors.scalars)),
        *(vectors(refs.operand), refs.units, strided(refs.scalars), out, out.shape[1], batch, count, diagonal),
        *(features, measure, shape.rows, shape.columns, fitted(shape.step, features)),
        maxnreg=255,  # or ptxas may spill to stay within 128
        **shape.options,
    )
