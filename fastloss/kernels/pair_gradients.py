"""After the products: from the partial sums to the gradient of the anchors or the refs."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels import xp
from fastloss.kernels.access import Strided, at, block, strided
from fastloss.kernels.lowering import lowered
from fastloss.kernels.prepare import LIVE, Vectors
from fastloss.kernels.pull import summed_partials
from fastloss.kernels.stage import divisor
from fastloss.kernels.tiles import row_block
from fastloss.plans import PairPlan

tangent = lowered(geometry.tangent)


@triton.jit(do_not_specialize=["count", "splits"])
def pair_gradients_kernel(
    x: Strided,
    operand: tl.tensor,
    scalars: Strided,
    partials: tl.tensor,
    sums: tl.tensor,
    losses: tl.tensor,
    out: Strided,
    count: tl.tensor,
    splits: tl.tensor,
    coefficient: tl.tensor,
    D: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    live = tl.load(scalars[0] + LIVE * scalars[1] + rows, rows < count, 0.0) != 0.0
    inside = live & (features < D)
    gradient = summed_partials(partials, splits, count, rows, features, inside, D)
    if sums is not None:
        total = summed_partials(sums, splits, count, rows, tl.zeros([1, 1], tl.int32), live, 1)
        own = tl.where(total == 0.0, 0.0, total * tl.load(operand + rows * D + features, inside, 0.0))
        gradient = own - gradient
    gradient *= coefficient
    if NORMALIZE:
        values = tl.load(at(x, rows, features), inside, 0.0).to(tl.float32)
        inverse = 1.0 / divisor(xp.row_norm(values))
        # A row that is not finite has made the loss NaN, unless it met no other row.
        unit, inverse = tl.where(inverse == inverse, values * inverse, 0.0), tl.where(inverse == inverse, inverse, 1.0)
        gradient = tangent(gradient, unit, xp.row_dot(gradient, unit), inverse)
    if losses is not None:  # where mining hid a NaN, GradScaler must still see it
        gradient += tl.load(losses + rows, live, 0.0) * 0.0
    pointers = at(out, rows, features)
    tl.store(pointers, gradient.to(pointers.dtype.element_ty), (rows < count) & (features < D))


def pair_gradients(
    plan: PairPlan,
    x: Tensor,
    vectors: Vectors,
    partials: Tensor,
    sums: Tensor | None,
    losses: Tensor | None,
    out: Tensor,
) -> None:
    (count, features), shape = x.shape, row_block(x.shape[1])
    pair_gradients_kernel[shape.grid(count)](
        *(strided(x), vectors.operand, strided(vectors.scalars), partials, sums, losses, strided(out)),
        *(count, len(partials), plan.coefficient, features, plan.normalize),
        **shape.options,
    )
