"""The pairs' slopes as one side's left operand: the anchors', or transposed the refs', or both in one.

Each of the other side's rows has its own factor, which goes in here, as the product sums over those rows. Each row of
each split of the sum is then scaled into float16's range.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import block, ceil_div, launch_options
from fastloss.kernels.gemm.operands import HEADROOM, Planes, as_planes, store_planes
from fastloss.kernels.gemm.partials import split_depth
from fastloss.kernels.pairs.anchors import is_near
from fastloss.kernels.pairs.operands import Embeddings

_ROWS, _COLUMNS = 16, 128
_LAUNCH = launch_options(warps=4, fuse_multiply_adds=False)


class Slopes(NamedTuple):
    """One side's matrix is `direct`, or the transpose of `transposed`, or their sum. Both are [anchors, width]."""

    direct: Any
    transposed: Any
    width: int


class SplitRows(NamedTuple):
    """[splits, rows] each, or None."""

    factors: Any  # take the partial products back from float16's range
    sums: Any  # for a distance: of the slopes in the operand
    near: Any  # and how many near pairs were left out of it


@triton.jit
def _far_and_near(values: tl.tensor, DISTANCE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    values = values.to(tl.float32)
    near = is_near(values) if DISTANCE else tl.zeros(values.shape, tl.int1)
    return tl.where(near, 0.0, values), tl.where(near, values, 0.0)


@triton.jit
def read_slopes(
    slopes: Slopes, rows: tl.tensor, columns: tl.tensor, size: tl.tensor, count: tl.tensor, DISTANCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block of the side's [size, count] matrix in two parts: the far pairs' slopes, and the near pairs'."""
    far = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    near = far
    if slopes.direct is not None:
        inside = (rows < size) & (columns < slopes.width)
        far, near = _far_and_near(tl.load(slopes.direct + rows * slopes.width + columns, inside, 0.0), DISTANCE)
    if slopes.transposed is not None:
        pointers, inside = slopes.transposed + columns.to(tl.int64) * slopes.width + rows, rows < slopes.width
        more_far, more_near = _far_and_near(tl.load(pointers, inside & (columns < count), 0.0), DISTANCE)
        far, near = far + more_far, near + more_near
    return far, near


@triton.jit(do_not_specialize=["size", "count"])
def slopes_operand_kernel(
    slopes: Slopes,
    column_factors: tl.tensor,
    operand: Planes,
    out: SplitRows,
    split_depth: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DISTANCE: tl.constexpr = out.sums is not None
    rows, lanes = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    first = tl.program_id(1) * split_depth
    last, entries = tl.minimum(first + split_depth, count), tl.program_id(1).to(tl.int64) * size + rows
    if column_factors is not None:
        peaks = tl.zeros([ROWS, COLUMNS], tl.float32)
        sums, nears = peaks, peaks
        for start in range(first, last, COLUMNS):
            columns = start + lanes
            far, near = read_slopes(slopes, rows, columns, size, count, DISTANCE)
            peaks = tl.maximum(peaks, tl.abs(far * tl.load(column_factors + columns, columns < count, 0.0)))
            sums, nears = sums + far, nears + (near != 0.0).to(tl.float32)
        peak = tl.maximum(tl.max(peaks, 1, keep_dims=True), 1e-33)
        tl.store(out.factors + entries, peak / HEADROOM, rows < size)
        if DISTANCE:
            tl.store(out.sums + entries, tl.sum(sums, 1, keep_dims=True), rows < size)
            tl.store(out.near + entries, tl.sum(nears, 1, keep_dims=True), rows < size)
    for start in range(first, last, COLUMNS):
        columns = start + lanes
        far, near = read_slopes(slopes, rows, columns, size, count, DISTANCE)
        if column_factors is not None:
            far = far * tl.load(column_factors + columns, columns < count, 0.0) * tl.div_rn(HEADROOM, peak)
        store_planes(operand, rows, columns, far, (rows < size) & (columns < operand.row_stride))


def slopes_operand(slopes: Slopes, others: Embeddings, partials: Tensor, *, distance: bool) -> tuple[Tensor, SplitRows]:
    (splits, size, _), count, precision = partials.shape, others.labels.shape[0], others.precision
    scaled, operand = precision.backward == torch.float16, precision.operand(partials, size, count, forward=False)
    out = SplitRows(
        *(partials.new_empty((splits, size)) if wanted else None for wanted in (scaled, distance, distance))
    )
    slopes_operand_kernel[ceil_div(size, _ROWS), splits](
        slopes=slopes,
        column_factors=others.factors if scaled else None,
        operand=as_planes(operand),
        out=out,
        split_depth=split_depth(count, splits),
        size=size,
        count=count,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        **_LAUNCH,
    )
    return operand, out
