"""The logits' gradient G, as the backward products take it.

G is an operand times one number a row. That number is applied to dx after its product, and to x before dW's.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import Matrix, as_matrix, at, block, ceil_div, field, launch_options
from fastloss.kernels.common.rows import row_block
from fastloss.kernels.gemm.operands import Planes, as_planes, headroom, store_planes
from fastloss.kernels.head.buffers import Kept, kept_precision
from fastloss.kernels.head.state import IGNORED, INVERSE_NORM, LENGTH, TARGET

_MOST_PROGRAMS = 256  # each reads every row's weight
_TILE = 64
_LAUNCH = launch_options(warps=4, fuse_multiply_adds=False)


class RowWeights(NamedTuple):
    """G[i, j] = slopes[i] x inverse_sums[i] x operand[i, j] / headroom + shifts[i], all [B].

    The two factors are apart because their product can underflow in float32.
    """

    slopes: Any
    inverse_sums: Any
    shifts: Any  # label smoothing's, for every class but the target; or None


@triton.jit(do_not_specialize=["batch"])
def weighted_x_kernel(
    x: Matrix,
    places: tl.tensor,
    state: tl.tensor,
    weights: RowWeights,
    operand: Planes,
    factor: tl.tensor,
    batch: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = operand.data.dtype.element_ty
    # In bfloat16 the sums span most of its range, as the exponentials do, so only the slopes are scaled.
    largest = tl.zeros([1024], tl.float32)
    for start in range(0, batch, 1024):
        every = start + tl.arange(0, 1024)
        size = tl.load(weights.slopes + every, every < batch, 0.0)
        size *= tl.load(field(state, LENGTH, every, batch), every < batch, 0.0)
        if dtype == tl.float16:
            size *= tl.load(weights.inverse_sums + every, every < batch, 0.0)
        largest = tl.maximum(largest, tl.abs(size))
    peak = tl.maximum(tl.max(largest), 1e-30)
    if tl.program_id(0) == 0:
        tl.store(factor, peak / (headroom(dtype) * headroom(dtype)))

    features = tl.arange(0, FEATURES)[None, :]
    for number in range(tl.program_id(0), tl.cdiv(batch, ROWS), tl.num_programs(0)):
        rows = block(tl.cast(number, tl.int32), ROWS)[:, None]
        live = tl.load(field(places, TARGET, rows, batch), rows < batch, IGNORED) != IGNORED
        values = tl.load(at(x, rows, features), live & (features < D), 0.0).to(tl.float32)
        values *= tl.load(field(state, INVERSE_NORM, rows, batch), live, 0.0)
        weight = (
            tl.load(weights.slopes + rows, live, 0.0) * tl.load(field(state, LENGTH, rows, batch), live, 0.0) / peak
        )
        weight *= tl.load(weights.inverse_sums + rows, live, 0.0) * headroom(dtype)
        store_planes(operand, rows, features, values * weight, (rows < batch) & (features < operand.row_stride))


class WeightedX(NamedTuple):
    """dW, before the Jacobian, is `factor` x the gradient's operand.T @ `operand` + `shift`."""

    operand: Tensor
    factor: Tensor  # 0-d
    shift: Tensor | None  # [D]


def weigh_x(x: Tensor, kept: Kept, weights: RowWeights) -> WeightedX:
    (batch, features), state = x.shape, kept.state
    operand, factor = kept_precision(kept).operand(x, batch, features, forward=False), state.new_empty(())
    shape = row_block(features, 2048)
    weighted_x_kernel[(min(*shape.grid(batch), _MOST_PROGRAMS),)](
        x=as_matrix(x),
        places=kept.places,
        state=state,
        weights=weights,
        operand=as_planes(operand),
        factor=factor,
        batch=batch,
        **shape.options,
    )
    if weights.shifts is None:
        return WeightedX(operand, factor, None)
    seen = x * (weights.shifts * state[LENGTH.value] * state[INVERSE_NORM.value])[:, None]
    return WeightedX(operand, factor, torch.where(kept.places[TARGET.value, :, None] == IGNORED.value, 0, seen).sum(0))


@triton.jit(do_not_specialize=["batch", "count"])
def given_gradient_kernel(
    gradient: Matrix, peaks: tl.tensor, operand: Planes, batch: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    row_blocks = tl.cdiv(batch, TILE)
    rows, slots = (
        block(tl.program_id(0) % row_blocks, TILE)[None, :],
        block(tl.program_id(0) // row_blocks, TILE)[:, None],
    )
    values = tl.load(at(gradient, rows, slots), (rows < batch) & (slots < count), 0.0)
    values *= headroom(operand.data.dtype.element_ty) / tl.load(peaks + rows, rows < batch, 1.0)
    store_planes(operand, slots, rows, values, (slots < count) & (rows < operand.row_stride))


def row_peaks(gradient: Tensor, operand_dtype: torch.dtype) -> Tensor:
    """What each row of a gradient that is given as a matrix must be divided by, to fit an operand."""
    if operand_dtype == torch.bfloat16:
        return gradient.new_ones(gradient.shape[0])
    return torch.linalg.vector_norm(gradient, torch.inf, dim=1).clamp_(min=1e-30)


def store_given_gradient(gradient: Tensor, peaks: Tensor, operand: Tensor) -> None:
    batch, count = gradient.shape
    given_gradient_kernel[(ceil_div(batch, _TILE) * ceil_div(count, _TILE),)](
        gradient=as_matrix(gradient),
        peaks=peaks,
        operand=as_planes(operand),
        batch=batch,
        count=count,
        TILE=_TILE,
        **_LAUNCH,
    )
