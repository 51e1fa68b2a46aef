"""G.T @ x with the normalisation's Jacobian: the weights' gradient, but for the targets' terms.

The Jacobian needs a dot product over a whole row, so then a program owns whole rows. If one block does not span them,
it stores them block by block, and comes back to them.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant, Weights, as_weights, ceil_div, weight_at
from fastloss.kernels.common.rows import row_width
from fastloss.kernels.gemm.loop import RUN, Window, gemm_arguments, product, row_groups
from fastloss.kernels.gemm.operands import Planes, as_planes, headroom, load_planes
from fastloss.kernels.gemm.tiles import Tile, fitted, tiles_for
from fastloss.kernels.head.gradient import WeightedX
from fastloss.kernels.head.weights import Chunk, class_ids

GROUPS = Constant(8)  # of a block's rows, which the epilogue takes in turn


@triton.jit
def _pointers(
    d_weight: Weights,
    classes: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    CENTERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    ids, used = class_ids(classes, rows // CENTERS, rows < count)
    return weight_at(d_weight, ids, rows % CENTERS, features), used & (features < D)


@triton.jit
def _without_radial(
    gradient: tl.tensor, units: Planes, rows: tl.tensor, features: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    unit = load_planes(units, rows, features, valid & (features < units.row_stride))
    size = headroom(units.data.dtype.element_ty)
    return gradient - xp.row_dot(gradient, unit) * (1.0 / (size * size)) * unit


@triton.jit
def gradient_groups(
    sums: tl.tensor, factor: tl.tensor, shift: tl.tensor, features: tl.tensor, D: tl.constexpr
) -> tl.tuple:
    """A block of the product as dW before the Jacobian, in groups of rows."""
    sums *= tl.load(factor)
    if shift is not None:
        sums += tl.load(shift + features, features < D, 0.0)
    return row_groups(sums, GROUPS)


@triton.jit(do_not_specialize=["batch", "count"])
def dw_kernel(
    left: tl.tuple,
    right: tl.tuple,
    factor: tl.tensor,
    shift: tl.tensor,
    d_weight: Weights,
    classes: tl.tensor,
    units: Planes,
    inverse_norms: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    FEATURES: tl.constexpr,
    CENTERS: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    """`count` is of the classes times their sub-centers. `units` is the weights' operand, if they are normalised."""
    GROUP: tl.constexpr = GEMM.rows // GROUPS
    SPAN: tl.constexpr = GEMM.columns if units.data is None else D  # the features of one program
    row, span = tl.program_id(0) // tl.cdiv(D, SPAN) * GEMM.rows, tl.program_id(0) % tl.cdiv(D, SPAN)
    for offset in tl.range(0, SPAN, GEMM.columns, disable_licm=True):
        start = span * SPAN + offset
        window = Window(row=row, column=start, rows=count, columns=D, depth=batch, right_offset=0)
        features = start + tl.arange(0, GEMM.columns)[None, :]
        groups = gradient_groups(product(left, right, window, 0, batch, GEMM), factor, shift, features, D)
        for group in tl.static_range(GROUPS):
            rows = row + group * GROUP + tl.arange(0, GROUP)[:, None]
            gradient = groups[group]
            inverse = tl.load(inverse_norms + rows, rows < count, 0.0)
            if units.data is not None:
                if D <= GEMM.columns:
                    gradient = _without_radial(gradient, units, rows, features, rows < count)
                gradient *= inverse
            # A weight that is not finite has made every loss NaN, unless all rows are ignored.
            gradient = tl.where(inverse == inverse, gradient, 0.0)
            pointers, inside = _pointers(d_weight, classes, rows, features, count, D, CENTERS)
            tl.store(pointers, gradient.to(pointers.dtype.element_ty), inside)

    if units.data is not None and D > GEMM.columns:
        STEP: tl.constexpr = min(8192 // FEATURES, GEMM.rows)
        for first in range(row, tl.minimum(row + GEMM.rows, count), STEP):
            tl.debug_barrier()  # other threads stored what this one loads
            own_rows, all_features = first + tl.arange(0, STEP)[:, None], tl.arange(0, FEATURES)[None, :]
            stored, within = _pointers(d_weight, classes, own_rows, all_features, count, D, CENTERS)
            own_inverse = tl.load(inverse_norms + own_rows, own_rows < count, 0.0)
            finite = (own_rows < count) & (own_inverse == own_inverse)
            whole = _without_radial(tl.load(stored, within, 0.0).to(tl.float32), units, own_rows, all_features, finite)
            tl.store(stored, whole.to(stored.dtype.element_ty), within)


def sums_in_runs(weighted: WeightedX) -> bool:
    planes, batch, _ = weighted.operand.shape
    return planes > 1 and batch > RUN.value


def dw_tile(like: Tensor, features: int, *, whole_rows: bool, in_runs: bool) -> Tile:
    tiles = tiles_for(like)
    if in_runs:
        return fitted(tiles.shallow, columns=features)
    if whole_rows and features > tiles.large.columns:
        return fitted(tiles.wide if features <= tiles.wide.columns else tiles.roomy, columns=features)
    return fitted(tiles.large, columns=features)


def multiply_dw(
    gradient: Tensor,
    weighted: WeightedX,
    chunk: Chunk,
    d_weight: Tensor,
    *,
    normalize: bool,
    classes: Tensor | None,
) -> None:
    """Store the chunk's rows in `d_weight`: in order, or at `classes`. The gradient's operand is [classes x K, B]."""
    count, features, in_runs = chunk.operands.forward.shape[1], d_weight.shape[-1], sums_in_runs(weighted)
    tile = dw_tile(d_weight, features, whole_rows=normalize, in_runs=in_runs)
    dw_kernel[(ceil_div(count, tile.rows) * (1 if normalize else ceil_div(features, tile.columns)),)](
        factor=weighted.factor,
        shift=weighted.shift,
        d_weight=as_weights(d_weight),
        classes=classes,
        units=as_planes(chunk.backward_operand if normalize else None),
        inverse_norms=chunk.operands.inverse_norms,
        batch=weighted.operand.shape[1],
        count=count,
        D=features,
        FEATURES=row_width(features),
        CENTERS=count // chunk.count,
        **gemm_arguments(gradient, weighted.operand, tile, in_runs=in_runs),
    )
