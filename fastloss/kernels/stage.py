"""Vectors as operands: a copy in the product's dtype, and the factor that normalises it.

The copy is scaled by a power of two only. So half inputs stay exact, float16 neither underflows nor
overflows, and the norm is applied after the product, in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels import xp
from fastloss.kernels.access import Strided, at, block, class_rows, strided
from fastloss.kernels.lowering import lowered
from fastloss.kernels.tiles import row_block

divisor = lowered(geometry.divisor)


@triton.jit
def as_operand(values: tl.tensor, norm: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rounded rows with norms in about [1, 2), and the [N, 1] factors that make them unit vectors."""
    length = divisor(norm)
    exponent = length.to(tl.int32, bitcast=True) & 0x7F800000
    rounded = (values * (0x7F000000 - exponent).to(tl.float32, bitcast=True)).to(dtype)
    # The rounded row's own norm: its error then vanishes as two vectors align.
    rounded_norm = tl.where(norm < 1e-12, 1.0, xp.row_norm(rounded.to(tl.float32)))
    return rounded, 1.0 / rounded_norm + length * 0.0


@triton.jit(do_not_specialize=["count"])
def stage_kernel(
    weight: Strided,
    classes: tl.tensor,
    copy: Strided,
    factors: tl.tensor,
    lengths: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    slots = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    rows, valid = class_rows(classes, slots, count)
    values = tl.load(at(weight, rows, features), valid & (features < D), 0.0).to(tl.float32)
    norm = xp.row_norm(values)
    length = divisor(norm)
    factor = 1.0 / length if NORMALIZE else 1.0 + length * 0.0
    if copy is not None:
        if NORMALIZE:
            rounded, factor = as_operand(values, norm, copy[0].dtype.element_ty)
        else:
            rounded = values.to(copy[0].dtype.element_ty)
        tl.store(at(copy, slots, features), rounded, (slots < count) & (features < D))
    tl.store(factors + slots, factor, slots < count)
    tl.store(lengths + slots, length, slots < count)


def stage(
    weight: Tensor, classes: Tensor | None, copy: Tensor | None, factors: Tensor, lengths: Tensor, normalize: bool
) -> None:
    """Fill each class's factor, length and, if there is one, row of the copy."""
    count, features = len(weight if classes is None else classes), weight.shape[1]
    shape = row_block(features, 4096)
    stage_kernel[shape.grid(count)](
        strided(weight), classes, strided(copy), factors, lengths, count, features, normalize, **shape.options
    )
