"""The product loop. It only loads and multiplies, so the tensor cores never wait for an operand to be computed.

From sm_90 up it loads through tensor descriptors, and below through pointers, as descriptors are not pipelined there.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastloss.kernels.common.arguments import Constant, launch_options
from fastloss.kernels.common.device import capability
from fastloss.kernels.gemm.operands import as_planes
from fastloss.kernels.gemm.tiles import Tile

# Tensor cores round each sum toward zero. Float32 leaves them no more depth than this, about 1e-6 of drift.
RUN = Constant(512)


class Gemm(NamedTuple):
    """What is compiled into a product of [rows, depth] and [depth, columns]."""

    rows: int
    columns: int
    depth: int
    left_planes: int
    left_transposed: bool  # stored [depth, rows]
    right_transposed: bool  # stored [columns, depth]
    in_runs: bool  # sums of `RUN` are added outside the tensor cores
    described: bool


def gemm_arguments(
    left: Tensor,
    right: Tensor,
    tile: Tile,
    *,
    left_transposed: bool = False,
    right_transposed: bool = False,
    in_runs: bool = False,
) -> dict[str, Any]:
    """A kernel's `left`, `right` and `GEMM`, and its launch options."""
    described = capability(left) >= 90
    arguments = _compiled_in(tile, left.shape[0], left_transposed, right_transposed, in_runs, described)
    if not described:
        return arguments | {"left": as_planes(left), "right": as_planes(right)}
    left_block = [1, tile.depth, tile.rows] if left_transposed else [1, tile.rows, tile.depth]
    right_block = [1, tile.columns, tile.depth] if right_transposed else [1, tile.depth, tile.columns]
    # Triton 3.6 launches a descriptor only as an argument of its own, not inside a tuple.
    return arguments | {
        "left": TensorDescriptor(left, left.shape, left.stride(), left_block),
        "right": TensorDescriptor(right, right.shape, right.stride(), right_block),
    }


@cache
def _compiled_in(
    tile: Tile, left_planes: int, left_transposed: bool, right_transposed: bool, in_runs: bool, described: bool
) -> dict[str, Any]:
    gemm = Gemm(tile.rows, tile.columns, tile.depth, left_planes, left_transposed, right_transposed, in_runs, described)
    return {"GEMM": gemm} | launch_options(warps=tile.warps, stages=tile.stages, fuse_multiply_adds=True)


@triton.jit
def _load(
    source: tl.tuple,
    plane: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> tl.tensor:
    """The block from [plane, row, column] of an operand as it is stored, with zeros past its edges."""
    if DESCRIBED:
        values = source.load([plane, row, column]).reshape(ROWS, COLUMNS)
        if TRANSPOSE:
            values = values.T
    else:  # transposing the values rather than the pointers would take them through registers
        down = tl.expand_dims(tl.arange(0, ROWS), 0 if TRANSPOSE else 1)
        across = tl.expand_dims(tl.arange(0, COLUMNS), 1 if TRANSPOSE else 0)
        corner = source.data + tl.cast(row, tl.int64) * source.row_stride + column
        if source.low is not None:
            corner += tl.cast(plane, tl.int64) * source.low
        inside = (down < rows - row) & (across < source.row_stride - column)
        values = tl.load(corner + (down.to(tl.int64) * source.row_stride + across), inside, 0.0)
    return values


class Window(NamedTuple):
    """Where one program's block lies in a product."""

    row: Any
    column: Any
    rows: Any  # of the whole product
    columns: Any
    depth: Any
    right_offset: Any  # added along the right operand's depth


@triton.jit
def zero_block(GEMM: tl.constexpr) -> tl.tensor:
    # Triton 3.6 takes a constant's field into a shape only by way of a name.
    ROWS: tl.constexpr = GEMM.rows
    COLUMNS: tl.constexpr = GEMM.columns
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _run(
    left: tl.tuple, right: tl.tuple, window: Window, start: tl.tensor, stop: tl.tensor, GEMM: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = GEMM.rows
    COLUMNS: tl.constexpr = GEMM.columns
    DEPTH: tl.constexpr = GEMM.depth
    DESCRIBED: tl.constexpr = GEMM.described
    SPLIT: tl.constexpr = GEMM.left_planes > 1
    sums = zero_block(GEMM)
    # The small terms go first, left low by right high and then left whole by right low, while the sums are small too.
    phase, position = 0 if SPLIT else 2, start
    for _ in range(tl.cdiv(stop - start, DEPTH) * (3 if SPLIT else 1)):
        left_plane, right_plane = 0, 0
        if SPLIT:
            left_plane = tl.where(phase == 0, 1, tl.where(phase == 1, 2 if GEMM.left_planes == 3 else 0, 0))
            right_plane = tl.where(phase == 1, 1, 0)
        here = tl.multiple_of(position, DEPTH)
        there = here + window.right_offset
        if GEMM.left_transposed:
            a = _load(left, left_plane, here, window.row, window.depth, DEPTH, ROWS, True, DESCRIBED)
        else:
            a = _load(left, left_plane, window.row, here, window.rows, ROWS, DEPTH, False, DESCRIBED)
        if GEMM.right_transposed:
            b = _load(right, right_plane, window.column, there, window.columns, COLUMNS, DEPTH, True, DESCRIBED)
        else:
            b = _load(right, right_plane, there, window.column, window.depth, DEPTH, COLUMNS, False, DESCRIBED)
        sums = tl.dot(a, b, sums)
        position += DEPTH
        if SPLIT:
            phase += (position >= stop).to(tl.int32)
            position = tl.where(position >= stop, start, position)
    return sums


@triton.jit
def product(
    left: tl.tuple, right: tl.tuple, window: Window, start: tl.tensor, stop: tl.tensor, GEMM: tl.constexpr
) -> tl.tensor:
    """A block of left @ right in float32, summed over the depth from `start`, a multiple of the step, to `stop`."""
    start, stop = tl.cast(start, tl.int32), tl.cast(stop, tl.int32)
    if GEMM.in_runs:
        sums = zero_block(GEMM)
        for first in range(start, stop, RUN):
            sums += _run(left, right, window, first, tl.minimum(first + RUN, stop), GEMM)
    else:
        sums = _run(left, right, window, start, stop, GEMM)
    return sums


@triton.jit
def row_groups(block: tl.tensor, GROUPS: tl.constexpr) -> tl.tuple:
    """A block cut into equal groups of rows, for an epilogue that has no registers to treat them all at once."""
    if GROUPS == 1:
        return (block,)
    else:
        upper, lower = block.reshape(2, block.shape[0] // 2, block.shape[1]).permute(1, 2, 0).split()
        return row_groups(upper, GROUPS // 2) + row_groups(lower, GROUPS // 2)
