"""The one form in which products take a matrix: [planes, rows, padded columns], in half precision.

Float32 is two float16 planes, high and low. Three products of those give 22 bits, at twice the rate of three TF32
products. Float16 has little range, so its operands are scaled by a power of two to about `HEADROOM`.

Tensor cores round their sums toward zero, a bias that a scale of 64 would make the largest error in float32. So a
row of features has its high plane on a grid of 2^-12 of its length, and the sum of two such planes' products is exact.
That leaves more to the low planes, whose product is no longer negligible. It costs nothing either: the right low plane
meets a third plane of the left operand, the whole row rounded, in place of its high one.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant, padded
from fastloss.kernels.common.rows import divisor

HEADROOM = Constant(2.0**14)


class Precision(NamedTuple):
    """The dtypes of the forward and the backward products' operands."""

    forward: torch.dtype
    backward: torch.dtype
    split: bool = False  # into high and low planes

    def operand(self, like: Tensor, rows: int, columns: int, *, forward: bool, left: bool = False) -> Tensor:
        planes = 1 if not self.split else 3 if forward and left else 2
        return like.new_empty((planes, rows, padded(columns)), dtype=self.forward if forward else self.backward)


FLOAT32 = Precision(torch.float16, torch.float16, split=True)
FLOAT16 = Precision(torch.float16, torch.float16)
BFLOAT16 = Precision(torch.bfloat16, torch.bfloat16)
# Cosines get three more bits at the same speed, and gradients keep bfloat16's range.
FLOAT16_THEN_BFLOAT16 = Precision(torch.float16, torch.bfloat16)


def full_precision() -> Precision:
    """For float32 inputs. If the user allows TF32, one float16 product has its digits."""
    return FLOAT16 if torch.backends.cuda.matmul.fp32_precision == "tf32" else FLOAT32


def headroom_of(dtype: torch.dtype) -> float:
    return HEADROOM.value if dtype == torch.float16 else 1.0


class Planes(NamedTuple):
    """An operand as pointers."""

    data: Any  # None if there is no operand
    row_stride: int | None
    low: int | None  # the offsets of the further planes, if there are any
    whole: int | None


def as_planes(operand: Tensor | None) -> Planes:
    if operand is None:
        return Planes(None, None, None, None)
    planes, (plane_stride, row_stride, _) = operand.shape[0], operand.stride()
    return Planes(operand, row_stride, plane_stride if planes > 1 else None, 2 * plane_stride if planes > 2 else None)


@triton.jit
def headroom(dtype: tl.constexpr) -> tl.constexpr:
    return HEADROOM if dtype == tl.float16 else 1.0


@triton.jit
def power_of_two(value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest power of two up to a norm, and its inverse. It stops at 2^-60, as smaller norms underflow."""
    exponent = tl.maximum(value.to(tl.int32, bitcast=True) & 0x7F800000, 0x21800000)
    return exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)


@triton.jit
def store_planes(
    out: Planes, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, mask: tl.tensor, length: tl.tensor = None
) -> None:
    """Rows of features give their `length`, a power of two that is at least their norm."""
    pointers = out.data + rows.to(tl.int64) * out.row_stride + columns
    high = values
    if out.low is not None and length is not None:
        rounder = length * (1.5 * 2.0**11)  # adding it drops the bits below the grid
        high = (values + rounder) - rounder
    high = high.to(pointers.dtype.element_ty)
    tl.store(pointers, high, mask)
    if out.low is not None:
        tl.store(pointers + out.low, (values - high.to(tl.float32)).to(high.dtype), mask)
    if out.whole is not None:
        tl.store(pointers + out.whole, values.to(high.dtype), mask)


@triton.jit
def load_planes(source: Planes, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = source.data + rows.to(tl.int64) * source.row_stride + columns
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    if source.low is not None:
        values += tl.load(pointers + source.low, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def store_rows(
    out: Planes, rows: tl.tensor, features: tl.tensor, values: tl.tensor, norm: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """Store each row scaled into range by a power of two, so that half inputs stay exact.

    Returns the [N, 1] factors that take the stored rows back, and give them their norm again after rounding.
    The error of a product then vanishes as two vectors align.
    """
    dtype: tl.constexpr = out.data.dtype.element_ty
    length, inverse = power_of_two(norm)
    scaled = values * (inverse * headroom(dtype))
    store_planes(out, rows, features, scaled, valid & (features < out.row_stride), 2.0 * headroom(dtype))
    factor = length / headroom(dtype)
    if out.low is None:
        factor = tl.where(norm < 1e-12, factor, norm / divisor(xp.row_norm(scaled.to(dtype).to(tl.float32))))
    return factor + norm * 0.0
