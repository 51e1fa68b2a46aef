"""G.T @ x, with the normalisation's Jacobian: the gradient of the weights, but for the targets' terms.

The Jacobian needs a dot product over a whole row, so a program owns whole rows and walks along the
features. It finishes the last block in registers, and corrects the earlier ones while they are in L2.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels import xp
from fastloss.kernels.access import Strided, at, block, ceil_div, class_rows, strided, vectors, within
from fastloss.kernels.factors import LogitGradient, into_range
from fastloss.kernels.lowering import lowered
from fastloss.kernels.tiles import CLASS_TILE, fitted, precision, tiles_for

tangent = lowered(geometry.tangent)


@triton.jit
def _gradient(
    pointers: tl.tensor, stored: tl.tensor, factors: tl.tensor, shifts: tl.tensor, rows: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """A block of G.T."""
    kept = tl.load(pointers, stored[:, None] & valid[None, :], 0.0).to(tl.float32)
    gradient = kept
    if factors is not None:
        gradient *= tl.load(factors + rows, valid, 0.0)[None, :]
    if shifts is not None:
        gradient = tl.where(kept < 0.0, 0.0, gradient + tl.load(shifts + rows, valid, 0.0)[None, :])
    return gradient


@triton.jit(do_not_specialize=["batch", "count"])
def push_kernel(
    values: Strided,
    width: tl.tensor,
    factors: Strided,
    shifts: tl.tensor,
    tile_peaks: tl.tensor,
    operand: tl.tensor,
    row_factors: tl.tensor,
    weight: Strided,
    weight_classes: tl.tensor,
    column_factors: tl.tensor,
    lengths: tl.tensor,
    d_weight: Strided,
    d_bias: Strided,
    out_classes: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE: tl.constexpr,
    CLASSES: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    slots, tile = block(tl.program_id(0), CLASSES), (tl.program_id(0) // (TILE // CLASSES)).to(tl.int64)
    out_rows, out_valid = class_rows(out_classes, slots, count)
    stored, lanes = slots < width, tl.arange(0, STEP)
    first_kept, kept_step = at(values, lanes[None, :], slots[:, None]), tl.full([], STEP, tl.int64) * values[1]
    tile_factors = None if factors is None else factors[0] + tile * factors[1]
    inward, outward = 1.0, 1.0
    if tile_peaks is not None:
        inward, outward = into_range(tl.load(tile_peaks + tile))

    if d_bias is not None:
        summed, kept = tl.zeros([CLASSES, STEP], tl.float32), first_kept
        for row in range(0, batch, STEP):
            summed += _gradient(kept, stored, tile_factors, shifts, row + lanes, lanes < batch - row)
            kept += kept_step
        tl.store(d_bias[0] + out_rows * d_bias[1], tl.sum(summed, 1).to(d_bias[0].dtype.element_ty), out_valid)

    if d_weight is not None:
        ids, valid = class_rows(weight_classes, slots, count)
        factor = tl.load(column_factors + slots, slots < count, 0.0)
        # A weight that is not finite has made every loss NaN already, unless all rows are ignored.
        valid &= factor == factor
        factor = tl.where(valid, factor, 0.0)[:, None]
        inverse = 1.0 / tl.load(lengths + slots, valid, 1.0)[:, None] if NORMALIZE else 1.0
        radial = tl.zeros([CLASSES, 1], tl.float32)
        last: tl.constexpr = (D - 1) // FEATURES * FEATURES
        for start in tl.range(0, D, FEATURES, disable_licm=True):
            features = start + tl.arange(0, FEATURES)[None, :]
            inside = within(features, D, FEATURES)
            pushed, kept, x_block = tl.zeros([CLASSES, FEATURES], tl.float32), first_kept, operand
            for row in range(0, batch, STEP):
                live = lanes < batch - row
                gradient = _gradient(kept, stored, tile_factors, shifts, row + lanes, live)
                gradient *= (tl.load(row_factors + row + lanes, live, 0.0) * inward)[None, :]
                x = tl.load(x_block + (lanes[:, None] * D + features), live[:, None] & inside, 0.0)
                pushed = tl.dot(gradient.to(x.dtype), x, pushed, input_precision=PRECISION)
                kept += kept_step
                x_block += STEP * D
            pushed *= outward
            if NORMALIZE:
                w = tl.load(at(weight, ids[:, None], features), valid[:, None] & inside, 0.0).to(tl.float32)
                radial += xp.row_dot(pushed, w) * factor
                pushed = tangent(pushed, w, tl.where(start == last, radial * factor, 0.0), inverse)
            pointers = at(d_weight, out_rows[:, None], features)
            tl.store(pointers, pushed.to(pointers.dtype.element_ty), out_valid[:, None] & inside)
        if NORMALIZE and last > 0:
            tl.debug_barrier()  # other threads stored what this one loads
            correction = radial * factor * inverse
            for start in range(0, last, 64):
                earlier = start + tl.arange(0, 64)[None, :]
                unit = tl.load(at(weight, ids[:, None], earlier), valid[:, None], 0.0).to(tl.float32)
                again = at(d_weight, out_rows[:, None], earlier)
                corrected = tl.load(again, out_valid[:, None], 0.0).to(tl.float32) - correction * unit
                tl.store(again, corrected.to(again.dtype.element_ty), out_valid[:, None])


def push(
    gradient: LogitGradient,
    operand: Tensor,
    row_factors: Tensor,
    weight: Tensor,
    weight_classes: Tensor | None,
    norms: Tensor,
    normalize: bool,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    out_classes: Tensor | None,
) -> None:
    (batch, features), count = operand.shape, len(weight if weight_classes is None else weight_classes)
    shape = tiles_for(operand, operand.dtype).push
    plain = out_classes is None and weight_classes is None and gradient.factors is not None and gradient.shift is None
    if not (plain and (d_weight is None or d_weight.is_contiguous())):
        shape = shape._replace(rows=64, columns=shape.rows * shape.columns // 128)  # frees registers for addresses
    push_kernel[(ceil_div(count, shape.rows),)](
        *(strided(gradient.values), gradient.values.shape[1], strided(gradient.factors), gradient.shift),
        *(gradient.tile_peaks, operand, row_factors, vectors(weight), weight_classes, norms[0], norms[1]),
        *(vectors(d_weight), strided(d_bias), out_classes, batch, count, features, normalize, CLASS_TILE),
        *(shape.rows, fitted(shape.columns, features), shape.step, precision(operand.dtype)),
        **shape.options,
    )
