"""Anchors or refs as the pair kernels need them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.checks import Number
from fastloss.formulas import geometry
from fastloss.kernels import xp
from fastloss.kernels.access import Constant, Option, Strided, at, block, option, padded, read_option, strided
from fastloss.kernels.lowering import lowered
from fastloss.kernels.stage import as_operand, divisor
from fastloss.kernels.targets import check_labels
from fastloss.kernels.tiles import row_block
from fastloss.plans import PairPlan

deficit = lowered(geometry.deficit)

# The fields of `scalars`. The first is a similarity's factor, or for a distance the operand's squared norm.
SIZE, DEFICIT, LIVE = map(Constant, range(3))


class Vectors(NamedTuple):
    operand: Tensor  # [N, D] for the forward product; for distances, the units less the pivot
    units: Tensor  # [N, D], normalised if the loss normalises; 0 in an ignored row
    scalars: Tensor  # [3, N, padded]
    labels: Tensor  # [N], int64


def allocate_vectors(plan: PairPlan, like: Tensor, count: int) -> Vectors:
    # With each row scaled into range, float16 is as fast as bfloat16 and has three more bits.
    forward = torch.float32 if plan.product == torch.float32 else torch.float16
    return Vectors(
        like.new_empty((count, like.shape[1]), dtype=forward),
        like.new_empty((count, like.shape[1]), dtype=slope_dtype(plan)),
        like.new_empty((3, padded(count)), dtype=torch.float32),
        like.new_empty(count, dtype=torch.int64),
    )


def slope_dtype(plan: PairPlan) -> torch.dtype:
    """Of the backward products. Small slopes would vanish in float16, so it takes TF32, which has its digits."""
    return torch.bfloat16 if plan.product == torch.bfloat16 else torch.float32


@triton.jit
def _units(
    x: Strided, rows: tl.tensor, features: tl.tensor, mask: tl.tensor, NORMALIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    values = tl.load(at(x, rows, features), mask, 0.0).to(tl.float32)
    norm = xp.row_norm(values)
    return values, norm, tl.div_rn(values, divisor(norm)) if NORMALIZE else values + norm * 0.0


@triton.jit
def _first_live(labels: Strided, start: tl.tensor, count: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    """The first row from `start` on that is not ignored, or `count`."""
    found = count
    while (found == count) & (start < count):
        rows = start + tl.arange(0, 256)
        label = tl.load(labels[0] + rows.to(tl.int64) * labels[1], rows < count, 0).to(tl.int64)
        found = tl.min(tl.where(label != ignore_index, tl.minimum(rows, count), count))
        start += 256
    return found


@triton.jit
def _pivot(
    x: Strided,
    labels: Strided,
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
    a = _units(x, first, features, (features < D) & (first < count), NORMALIZE)[2]
    b = _units(x, second, features, (features < D) & (second < count), NORMALIZE)[2]
    c = _units(x, third, features, (features < D) & (third < count), NORMALIZE)[2]
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit(do_not_specialize=["count", "first", "ignore_index", "checked_count", "limit", "exempt"])
def prepare_kernel(
    x: Strided,
    labels: Strided,
    operand: tl.tensor,
    units: tl.tensor,
    scalars: Strided,
    ids: tl.tensor,
    pivot: tl.tensor,
    given: tl.tuple,
    numbers: tl.tensor,
    checked: Strided,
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
        label = tl.load(labels[0] + rows * labels[1], valid, 0).to(tl.int64)
        live = valid & (label != ignore_index)
    values, norm, unit = _units(x, rows, features, live & (features < D), NORMALIZE)
    if pivot is None:
        rounded, size = as_operand(values, norm, operand.dtype.element_ty)
        if not NORMALIZE:
            size *= divisor(norm)
    else:
        if numbers is None:
            origin = tl.load(pivot + features, features < D, 0.0)
        else:
            origin = _pivot(x, labels, features, count, ignore_index, D, NORMALIZE)
            tl.store(pivot + features, origin, leads & (features < D))
        rounded = tl.where(live, unit - origin, 0.0)
        size = xp.row_dot(rounded, rounded)
    tl.store(operand + rows * D + features, rounded, valid & (features < D))
    tl.store(units + rows * D + features, unit.to(units.dtype.element_ty), valid & (features < D))
    tl.store(scalars[0] + SIZE * scalars[1] + rows, size, valid)
    tl.store(scalars[0] + DEFICIT * scalars[1] + rows, deficit(norm), valid)
    tl.store(scalars[0] + LIVE * scalars[1] + rows, live.to(tl.float32), valid)
    tl.store(ids + rows, label, valid)


class Check(NamedTuple):
    """Integers that must be in [0, limit), or equal `exempt`."""

    values: Tensor
    limit: int
    exempt: int
    message: str


def prepare(
    plan: PairPlan,
    x: Tensor,
    labels: Tensor | None,
    out: Vectors,
    pivot: Tensor,
    *,
    first: int = 0,
    given: tuple[Number, ...] = (),
    numbers: Tensor | None = None,
    check: Check | None = None,
) -> None:
    """The refs' call, which has `numbers`, copies the given ones there and finds the pivot. The anchors' reads it."""
    (count, features), shape = x.shape, row_block(x.shape[1])
    options: Option = tuple(map(option, given)) or None
    all_valid = None if check is None else x.new_empty((), dtype=torch.bool)
    prepare_kernel[shape.grid(count)](
        *(strided(x), strided(labels), out.operand, out.units, strided(out.scalars), out.labels),
        *(None if plan.measure == "dot" else pivot, options, numbers, strided(check and check.values), all_valid),
        *(count, first, plan.ignore_index, *((0, 0, 0) if check is None else (len(check.values), *check[1:3]))),
        *(features, plan.normalize),
        **shape.options,
    )
    if check is not None and all_valid is not None:
        torch._assert_async(all_valid, check.message)
