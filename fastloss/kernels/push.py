"""G.T @ x, with the normalisation's Jacobian: the gradient of the weights, but for the targets' terms.

The Jacobian needs a dot product over a whole row, so a program owns whole rows and walks along the
features. It finishes the last block in registers, and corrects any earlier ones while they are in L2.
A block is held in parts, because a wide one spills when it changes layout for the store.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels import xp
from fastloss.kernels.access import Strided, at, block, ceil_div, class_rows, strided, vectors, within
from fastloss.kernels.factors import LogitGradient, into_range
from fastloss.kernels.lowering import lowered
from fastloss.kernels.product import awaited
from fastloss.kernels.tiles import CLASS_TILE, fitted, must_await, precision, tiles_for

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


@triton.jit
def _load(matrix: Strided, rows: tl.tensor, features: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at(matrix, rows[:, None], features), mask, 0.0).to(tl.float32)


@triton.jit
def _store(matrix: Strided, rows: tl.tensor, features: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at(matrix, rows[:, None], features), values.to(matrix[0].dtype.element_ty), mask)


@triton.jit
def _factor(column_factors: tl.tensor, slots: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A weight that is not finite is left out: it has made every loss NaN, unless all rows are ignored."""
    factor = tl.load(column_factors + slots, valid, 0.0)
    usable = valid & (factor == factor)
    return tl.where(usable, factor, 0.0)[:, None], usable[:, None]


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
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    WAIT: tl.constexpr,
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
        radial = tl.zeros([CLASSES, 1], tl.float32)
        BLOCK: tl.constexpr = PARTS * PART
        last: tl.constexpr = (D - 1) // BLOCK * BLOCK
        for start in tl.range(0, D, BLOCK, disable_licm=True):
            first_part = start + tl.arange(0, PART)[None, :]
            pushed, kept, x_block = (tl.zeros([CLASSES, PART], tl.float32),) * PARTS, first_kept, operand
            for row in range(0, batch, STEP):
                live = lanes < batch - row
                gradient = _gradient(kept, stored, tile_factors, shifts, row + lanes, live)
                gradient *= (tl.load(row_factors + row + lanes, live, 0.0) * inward)[None, :]
                added = ()  # type: tl.tuple
                for part in tl.static_range(PARTS):
                    features = first_part + part * PART
                    x = tl.load(
                        x_block + (lanes[:, None] * D + features), live[:, None] & within(features, D, BLOCK), 0.0
                    )
                    added += (awaited(tl.dot(gradient.to(x.dtype), x, pushed[part], input_precision=PRECISION), WAIT),)
                pushed = added
                kept += kept_step
                x_block += STEP * D
            inverse = outward
            if NORMALIZE:
                factor, usable = _factor(column_factors, slots, valid)
                inverse = outward / tl.load(lengths + slots[:, None], usable, 1.0)
                for part in tl.static_range(PARTS):
                    features = first_part + part * PART
                    w = _load(weight, ids, features, usable & within(features, D, BLOCK))
                    radial += xp.row_dot(pushed[part], w) * factor
                tl.debug_barrier()  # makes the compiler load the weights again, rather than hold them all
            for part in tl.static_range(PARTS):
                features = first_part + part * PART
                finished = pushed[part] * inverse
                if NORMALIZE:
                    w = _load(weight, ids, features, usable & within(features, D, BLOCK))
                    finished = tangent(pushed[part], w, tl.where(start == last, radial * factor, 0.0), inverse)
                _store(d_weight, out_rows, features, finished, out_valid[:, None] & within(features, D, BLOCK))
        if NORMALIZE and last > 0:
            tl.debug_barrier()  # other threads stored what this one loads
            factor, usable = _factor(column_factors, slots, valid)
            correction = radial * factor * outward / tl.load(lengths + slots[:, None], usable, 1.0)
            for start in range(0, last, 32):
                earlier = start + tl.arange(0, 32)[None, :]
                corrected = _load(d_weight, out_rows, earlier, out_valid[:, None])
                corrected -= correction * _load(weight, ids, earlier, usable)
                _store(d_weight, out_rows, earlier, corrected, out_valid[:, None])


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
    columns = fitted(shape.columns, features)
    part = min(columns, 128)
    push_kernel[(ceil_div(count, shape.rows),)](
        *(strided(gradient.values), gradient.values.shape[1], strided(gradient.factors), gradient.shift),
        *(gradient.tile_peaks, operand, row_factors, vectors(weight), weight_classes, norms[0], norms[1]),
        *(vectors(d_weight), strided(d_bias), out_classes, batch, count, features, normalize, CLASS_TILE),
        *(shape.rows, columns // part, part, shape.step, precision(operand.dtype)),
        maxnreg=255,  # or ptxas may spill to stay within 128
        WAIT=must_await(operand),
        **shape.options,
    )
