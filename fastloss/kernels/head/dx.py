"""After the products: dx, and each row's term for its target's weight, in float32 from the inputs."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import HeadPlan
from fastloss.formulas import geometry
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Matrix, Weights, as_matrix, as_weights, at, block, field, weight_at
from fastloss.kernels.common.lowering import lowered
from fastloss.kernels.common.rows import divisor, row_block, tangent
from fastloss.kernels.gemm.operands import headroom_of
from fastloss.kernels.gemm.partials import sum_partials
from fastloss.kernels.head.buffers import Inputs, Kept
from fastloss.kernels.head.gradient import RowWeights
from fastloss.kernels.head.state import CENTER, COS, GAIN, IGNORED, INVERSE_NORM, LENGTH, TARGET, W_GAIN, X_GAIN

row_gradients = lowered(geometry.row_gradients)


@triton.jit(do_not_specialize=["batch", "splits"])
def dx_kernel(
    x: Matrix,
    weight: Weights,
    places: tl.tensor,
    state: tl.tensor,
    upstream: tl.tensor,
    weights: RowWeights,
    partials: tl.tensor,
    class_sum: tl.tensor,
    dx: tl.tensor,
    d_scale: tl.tensor,
    d_target: tl.tensor,
    batch: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    OPERAND_HEADROOM: tl.constexpr,
    NORMALIZE_X: tl.constexpr,
    NORMALIZE_WEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    valid = rows < batch
    inside = valid & (features < D)
    target = tl.load(field(places, TARGET, rows, batch), valid, IGNORED)
    center = tl.load(field(places, CENTER, rows, batch), valid, 0)
    live, present = target != IGNORED, target >= 0
    own_x = tl.load(at(x, rows, features), inside & live, 0.0).to(tl.float32)
    own_w = tl.load(weight_at(weight, target, center, features), inside & present, 0.0).to(tl.float32)
    length = tl.load(field(state, LENGTH, rows, batch), valid, 0.0)

    others = tl.zeros([ROWS, FEATURES], tl.float32)
    if dx is not None:
        others = sum_partials(partials, None, splits, batch, rows, features, live, D)
        others *= tl.load(weights.inverse_sums + rows, live, 0.0) / OPERAND_HEADROOM
        others *= tl.load(weights.slopes + rows, live, 0.0)
    if weights.shifts is not None:  # the shift goes to all classes, so the target's is taken back here
        shift = tl.load(weights.shifts + rows, live, 0.0)
        w_inverse = 1.0 / divisor(xp.row_norm(own_w)) if NORMALIZE_WEIGHT else 1.0
        if dx is not None:
            others += shift * (tl.load(class_sum + features, inside & live, 0.0) - own_w * w_inverse)
        surplus = own_x * (shift * length * tl.load(field(state, INVERSE_NORM, rows, batch), live, 0.0))
        if NORMALIZE_WEIGHT:
            surplus = tangent(surplus, own_w * w_inverse, xp.row_dot(surplus, own_w * w_inverse), w_inverse)

    own_dx, own_dw, own_scale = row_gradients(
        own_x,
        own_w,
        others,
        tl.load(field(state, X_GAIN, rows, batch), present, 0.0),
        tl.load(field(state, W_GAIN, rows, batch), present, 0.0),
        length,
        tl.load(field(upstream, COS, rows, batch), present, 0.0),
        tl.load(field(upstream, GAIN, rows, batch), present, 0.0),
        NORMALIZE_X,
        NORMALIZE_WEIGHT,
    )
    if dx is not None:
        tl.store(dx + rows * D + features, own_dx.to(dx.dtype.element_ty), inside)
        tl.store(d_scale + rows, own_scale, valid)
    if d_target is not None:
        tl.store(d_target + rows * D + features, own_dw if weights.shifts is None else own_dw - surplus, inside)


def finish_rows(
    plan: HeadPlan,
    inputs: Inputs,
    kept: Kept,
    *,
    upstream: Tensor,
    weights: RowWeights,
    partials: Tensor | None = None,
    class_sum: Tensor | None = None,
    dx: Tensor | None = None,
    d_scale: Tensor | None = None,
) -> Tensor | None:
    """Fill dx and d_scale. Returns the targets' [B, D] terms if the weight needs a gradient."""
    batch, features = inputs.x.shape
    d_target = kept.state.new_empty((batch, features)) if plan.need_weight else None
    shape = row_block(features)
    dx_kernel[shape.grid(batch)](
        x=as_matrix(inputs.x),
        weight=as_weights(inputs.weight),
        places=kept.places,
        state=kept.state,
        upstream=upstream,
        weights=weights,
        partials=partials,
        class_sum=class_sum,
        dx=dx if plan.need_x else None,
        d_scale=d_scale if plan.need_x else None,
        d_target=d_target,
        batch=batch,
        splits=0 if partials is None else partials.shape[0],
        OPERAND_HEADROOM=headroom_of(kept.exponentials.dtype),
        NORMALIZE_X=plan.normalize_x,
        NORMALIZE_WEIGHT=plan.normalize_weight,
        **shape.options,
    )
    return d_target
