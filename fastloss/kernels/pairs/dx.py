"""One side's gradient: its slopes times the other side's rows, then the near pairs and the Jacobian."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import PairPlan
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant, Matrix, as_matrix, at, block
from fastloss.kernels.common.rows import divisor, row_block, tangent
from fastloss.kernels.gemm.operands import Planes, as_planes, load_planes
from fastloss.kernels.gemm.partials import allocate_partials, multiply_into_partials, split_depth, sum_partials
from fastloss.kernels.pairs.operands import Embeddings
from fastloss.kernels.pairs.slopes import Slopes, SplitRows, read_slopes, slopes_operand

SCAN = Constant(128)


@triton.jit
def _near_gradient(
    slopes: Slopes,
    own: tl.tensor,
    other_rows: Planes,
    rows: tl.tensor,
    features: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """Each round adds one near pair's difference in every row that has one."""
    gradient = tl.zeros_like(own)
    for start in range(first, last, SCAN):
        columns = start + tl.arange(0, SCAN)[None, :]
        _, near = read_slopes(slopes, rows, columns, size, count, True)
        column = tl.min(tl.where(near != 0.0, columns, count), 1, keep_dims=True)
        while tl.min(column) < count:
            other = load_planes(other_rows, column, features, (column < count) & (features < other_rows.row_stride))
            slope = tl.sum(tl.where(columns == column, near, 0.0), 1, keep_dims=True)
            gradient += tl.where(column < count, slope * (own - other), 0.0)
            near = tl.where(columns == column, 0.0, near)
            column = tl.min(tl.where(near != 0.0, columns, count), 1, keep_dims=True)
    return gradient


@triton.jit(do_not_specialize=["losses", "size", "count", "splits"])
def pair_dx_kernel(
    x: Matrix,
    live_rows: tl.tensor,
    operand: Planes,
    factors: tl.tensor,
    own_rows: Planes,
    other_rows: Planes,
    slopes: Slopes,
    partials: tl.tensor,
    split_rows: SplitRows,
    losses: tl.tensor,
    out: Matrix,
    coefficient: tl.tensor,
    split_depth: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    live = tl.load(live_rows + rows, rows < size, 0) != 0
    inside = live & (features < D)
    gradient = sum_partials(partials, split_rows.factors, splits, size, rows, features, live, D)
    if split_rows.sums is not None:
        total, gradient = tl.zeros([ROWS, 1], tl.float32), -gradient
        for split in range(splits):
            entries, first = split * size.to(tl.int64) + rows, split * split_depth
            total += tl.load(split_rows.sums + entries, live, 0.0)
            if tl.max(tl.load(split_rows.near + entries, live, 0.0)) > 0.0:
                own, last = load_planes(own_rows, rows, features, inside), tl.minimum(first + split_depth, count)
                gradient += _near_gradient(slopes, own, other_rows, rows, features, first, last, size, count)
        centered = load_planes(operand, rows, features, inside) * tl.load(factors + rows, live, 0.0)
        gradient += tl.where(total == 0.0, 0.0, total * centered)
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
    tl.store(pointers, gradient.to(pointers.dtype.element_ty), (rows < size) & (features < D))


def side_gradient(
    plan: PairPlan,
    slopes: Slopes,
    *,
    x: Tensor,
    own: Embeddings,
    others: Embeddings,
    out: Tensor,
    losses: Tensor | None = None,
) -> None:
    """Fill `out` with the gradient of `x`, whose rows `own` was prepared from."""
    (size, features), count, distance = x.shape, others.labels.shape[0], plan.measure != "dot"
    rounded = others.precision.backward == torch.bfloat16
    right = others.rows if rounded else others.operand
    partials = allocate_partials(right, rows=size, workspace=plan.workspace)
    transposed = rounded and slopes.direct is None
    if transposed or (rounded and slopes.transposed is None):  # the slopes are an operand as they are
        left, split_rows = (slopes.transposed if transposed else slopes.direct)[None], SplitRows(None, None, None)
    else:
        left, split_rows = slopes_operand(slopes, others, partials, distance=distance)
    multiply_into_partials(left, right, partials, left_transposed=transposed)

    shape = row_block(features)
    pair_dx_kernel[shape.grid(size)](
        x=as_matrix(x),
        live_rows=own.live,
        operand=as_planes(own.operand if distance else None),
        factors=own.factors,
        own_rows=as_planes(own.rows if distance else None),
        other_rows=as_planes(others.rows if distance else None),
        slopes=slopes if distance else None,
        partials=partials,
        split_rows=split_rows,
        losses=losses,
        out=as_matrix(out),
        coefficient=plan.coefficient,
        split_depth=split_depth(count, partials.shape[0]),
        size=size,
        count=count,
        splits=partials.shape[0],
        NORMALIZE=plan.normalize,
        **shape.options,
    )
