"""After the products: dx, and each row's term for its target's weight, in float32 from the inputs."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels.access import Strided, at, block, strided
from fastloss.kernels.lowering import lowered
from fastloss.kernels.pull import summed_partials
from fastloss.kernels.targets import COS, GAIN, IGNORED, SCALE, W_GAIN, X_GAIN
from fastloss.kernels.tiles import row_block
from fastloss.plans import HeadPlan

gradients = lowered(geometry.row_gradients)


@triton.jit(do_not_specialize=["batch", "splits"])
def row_gradients_kernel(
    x: Strided,
    weight: Strided,
    places: Strided,
    state: Strided,
    upstream: tl.tensor,
    partials: tl.tensor,
    dx: tl.tensor,
    d_scale: tl.tensor,
    d_target: tl.tensor,
    batch: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    NORMALIZE_X: tl.constexpr,
    NORMALIZE_WEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    valid, field = rows < batch, batch.to(tl.int64)
    inside = valid & (features < D)
    target = tl.load(places[0] + rows, valid, IGNORED)
    live, present = target != IGNORED, target >= 0
    center = tl.load(places[0] + places[1] + rows, valid, 0)
    own = weight[0] + target * weight[1] + center * weight[2] + features.to(tl.int64) * weight[3]
    pulled = tl.zeros([ROWS, FEATURES], tl.float32)
    if dx is not None:
        pulled = summed_partials(partials, splits, batch, rows, features, inside & live, D)
    own_dx, own_dw, own_scale = gradients(
        tl.load(at(x, rows, features), inside & live, 0.0).to(tl.float32),
        tl.load(own, inside & present, 0.0).to(tl.float32),
        pulled,
        tl.load(state[0] + X_GAIN * state[1] + rows, present, 0.0),
        tl.load(state[0] + W_GAIN * state[1] + rows, present, 0.0),
        tl.load(state[0] + SCALE * state[1] + rows, valid, 0.0),
        tl.load(upstream + COS * field + rows, present, 0.0),
        tl.load(upstream + GAIN * field + rows, present, 0.0),
        NORMALIZE_X,
        NORMALIZE_WEIGHT,
    )
    if dx is not None:
        tl.store(dx + rows * D + features, own_dx.to(dx.dtype.element_ty), inside)
        tl.store(d_scale + rows, own_scale, valid)
    if d_target is not None:
        tl.store(d_target + rows * D + features, own_dw, inside)


def row_gradients(
    plan: HeadPlan,
    x: Tensor,
    weight: Tensor,
    places: Tensor,
    state: Tensor,
    upstream: Tensor,
    partials: Tensor,
    dx: Tensor,
    d_scale: Tensor,
) -> Tensor | None:
    """Fill dx and d_scale. Returns the targets' [B, D] terms if the weight needs a gradient."""
    batch, features = x.shape
    d_target = state.new_empty((batch, features)) if plan.need_weight else None
    shape = row_block(features)
    row_gradients_kernel[shape.grid(batch)](
        *(strided(x), strided(weight), strided(places), strided(state), upstream),
        *((partials, dx, d_scale) if plan.need_x else (None, None, None)),
        *(d_target, batch, len(partials), features, plan.normalize_x, plan.normalize_weight),
        **shape.options,
    )
    return d_target
