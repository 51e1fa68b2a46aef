"""Anchors or refs as the pair kernels take them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss import _compat
from fastloss.core.checks import Number
from fastloss.core.plans import PairPlan
from fastloss.formulas import geometry
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Matrix, Vector, as_matrix, as_option, as_vector, at, block, read_option
from fastloss.kernels.common.labels import check_labels, read_labels
from fastloss.kernels.common.lowering import lowered
from fastloss.kernels.common.rows import divisor, row_block
from fastloss.kernels.gemm import operands
from fastloss.kernels.gemm.operands import Planes, Precision, as_planes, store_planes, store_rows

deficit = lowered(geometry.deficit)


class Embeddings(NamedTuple):
    """A row is normalised if the loss normalises, and 0 if it is ignored."""

    operand: Tensor  # [planes, N, padded D]; for a distance, the rows less the pivot
    rows: Tensor  # [1, N, padded D]: float32 for a distance, or the backward operand in bfloat16, or else empty
    factors: Tensor  # [N], which take the operand's rows back to their size
    squares: Tensor  # [N], for a distance: their squared norms
    deficits: Tensor  # [N], for the cosine distance
    live: Tensor  # [N], bool
    labels: Tensor  # [N], int64

    @property
    def precision(self) -> Precision:
        backward = torch.bfloat16 if self.rows.dtype == torch.bfloat16 else torch.float16
        return Precision(torch.float16, backward, split=self.operand.shape[0] > 1)

    def part(self, rows: slice) -> "Embeddings":
        return Embeddings(*(tensor[:, rows] if tensor.dim() == 3 else tensor[rows] for tensor in self))


def choose_precision(plan: PairPlan) -> Precision:
    if plan.measure != "dot":
        return operands.FLOAT32
    halves = {torch.float16: operands.FLOAT16, torch.bfloat16: operands.FLOAT16_THEN_BFLOAT16}
    return halves.get(plan.product) or operands.full_precision()


def allocate_embeddings(plan: PairPlan, precision: Precision, like: Tensor, count: int) -> Embeddings:
    operand = precision.operand(like, count, like.shape[1], forward=True, left=True)
    distance, rounded = plan.measure != "dot", precision.backward == torch.bfloat16
    factors = like.new_empty(count, dtype=torch.float32)
    return Embeddings(
        operand=operand,
        rows=like.new_empty(
            (1, count if distance or rounded else 0, operand.shape[2]),
            dtype=torch.bfloat16 if rounded else torch.float32,
        ),
        factors=factors,
        squares=torch.empty_like(factors),
        deficits=torch.empty_like(factors),
        live=like.new_empty(count, dtype=torch.bool),
        labels=like.new_empty(count, dtype=torch.int64),
    )


class RowResults(NamedTuple):
    factors: Any
    squares: Any
    deficits: Any
    live: Any
    labels: Any


@triton.jit
def _load(
    x: Matrix, rows: tl.tensor, features: tl.tensor, mask: tl.tensor, NORMALIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows, their norms, and the rows as the loss sees them."""
    values = tl.load(at(x, rows, features), mask, 0.0).to(tl.float32)
    norm = xp.row_norm(values)
    return values, norm, tl.div_rn(values, divisor(norm)) if NORMALIZE else values + norm * 0.0


@triton.jit
def _first_live(labels: Vector, start: tl.tensor, count: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    """The first row from `start` on that is not ignored, or `count`."""
    found = count
    while (found == count) & (start < count):
        rows = start + tl.arange(0, 256)
        label = read_labels(labels, rows, rows < count)
        found = tl.min(tl.where(label != ignore_index, tl.minimum(rows, count), count))
        start += 256
    return found


@triton.jit
def _pivot(
    x: Matrix,
    labels: Vector,
    features: tl.tensor,
    count: tl.tensor,
    ignore_index: tl.tensor,
    D: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> tl.tensor:
    """[1, D]: the median of three rows, which one outlier cannot move."""
    first = _first_live(labels, count * 0, count, ignore_index)
    second = _first_live(labels, first + 1, count, ignore_index)
    third = _first_live(labels, second + 1, count, ignore_index)
    _, _, a = _load(x, first, features, (features < D) & (first < count), NORMALIZE)
    _, _, b = _load(x, second, features, (features < D) & (second < count), NORMALIZE)
    _, _, c = _load(x, third, features, (features < D) & (third < count), NORMALIZE)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit(do_not_specialize=["count", "first", "ignore_index", "checked_count", "limit", "exempt"])
def operands_kernel(
    x: Matrix,
    labels: Vector,
    operand: Planes,
    seen_rows: Planes,
    out: RowResults,
    pivot: tl.tensor,
    given: tl.tuple,
    numbers: tl.tensor,
    checked: Vector,
    all_valid: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    ignore_index: tl.tensor,
    checked_count: tl.tensor,
    limit: tl.tensor,
    exempt: tl.tensor,
    D: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    valid, leads = rows < count, tl.program_id(0) == 0
    if checked is not None:
        check_labels(checked, all_valid, checked_count, limit, exempt)
    if numbers is not None:
        lanes = tl.arange(0, 4)
        for place in tl.static_range(4):
            tl.store(numbers + lanes, read_option(given[place], lanes * 0, lanes >= 0), leads & (lanes == place))
    label, live = first + rows, valid
    if labels is not None:
        label = read_labels(labels, rows, valid)
        live = valid & (label != ignore_index)
    values, norm, seen = _load(x, rows, features, live & (features < D), NORMALIZE)
    if pivot is None:
        factor = store_rows(operand, rows, features, values, norm, valid)
        if NORMALIZE:
            factor /= divisor(norm)
    else:
        if numbers is None:
            origin = tl.load(pivot + features, features < D, 0.0)
        else:
            origin = _pivot(x, labels, features, count, ignore_index, D, NORMALIZE)
            tl.store(pivot + features, origin, leads & (features < D))
        centered = tl.where(live, seen - origin, 0.0)
        squares = xp.row_dot(centered, centered)
        factor = store_rows(operand, rows, features, centered, tl.sqrt_rn(squares), valid)
        tl.store(out.squares + rows, squares, valid)
        tl.store(out.deficits + rows, deficit(norm), valid)
    if seen_rows.data is not None:
        store_planes(seen_rows, rows, features, seen, valid & (features < seen_rows.row_stride))
    tl.store(out.factors + rows, factor, valid)
    tl.store(out.live + rows, live, valid)
    tl.store(out.labels + rows, label, valid)


class Check(NamedTuple):
    """Integers that must be in [0, limit), or equal `exempt`."""

    values: Tensor
    limit: int
    exempt: int
    message: str


def prepare_embeddings(
    plan: PairPlan,
    x: Tensor,
    labels: Tensor | None,
    out: Embeddings,
    pivot: Tensor,
    *,
    first: int = 0,
    given: tuple[Number, ...] = (),
    numbers: Tensor | None = None,
    check: Check | None = None,
) -> None:
    """The refs' call, which has `numbers`, copies the given ones there and finds the pivot. The anchors' reads it."""
    shape, all_valid = row_block(x.shape[1]), None if check is None else x.new_empty((), dtype=torch.bool)
    operands_kernel[shape.grid(x.shape[0])](
        x=as_matrix(x),
        labels=as_vector(labels),
        operand=as_planes(out.operand),
        seen_rows=as_planes(out.rows if out.rows.shape[1] else None),
        out=RowResults(out.factors, out.squares, out.deficits, out.live, out.labels),
        pivot=None if plan.measure == "dot" else pivot,
        given=tuple(map(as_option, given)) or None,
        numbers=numbers,
        checked=as_vector(check and check.values),
        all_valid=all_valid,
        count=x.shape[0],
        first=first,
        ignore_index=plan.ignore_index,
        checked_count=len(check.values) if check else 0,
        limit=check.limit if check else 0,
        exempt=check.exempt if check else 0,
        NORMALIZE=plan.normalize,
        **shape.options,
    )
    if check is not None and all_valid is not None:
        _compat.assert_async(all_valid, check.message)
