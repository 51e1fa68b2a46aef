"""Losses that pool each anchor's positives and negatives: the pools, and then each pair's slope."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss import plans
from fastloss.kernels import xp
from fastloss.kernels.access import Constant, Strided, block, ceil_div, strided
from fastloss.kernels.anchors import SIZES, Anchors, Backward, Table, anchor, compared, per_difference, weight
from fastloss.kernels.lowering import named
from fastloss.plans import PairPlan

LOWEST = Constant(plans.LOWEST)
# What the forward pass leaves for each anchor. A pool's TOP is its largest term, and SLOPE multiplies exp(term - TOP).
STATE_FIELDS = 7
FLOOR, CEILING, RIVALS, POSITIVE_TOP, POSITIVE_SLOPE, NEGATIVE_TOP, NEGATIVE_SLOPE = map(Constant, range(7))
_SHAPE = {"ROWS": 4, "COLUMNS": 256, "num_warps": 4, "maxnreg": 255}


@triton.jit
def _add(
    pool: tl.tuple, terms: tl.tensor, mask: tl.tensor, slope: tl.tensor, active: tl.tensor, SOFT: tl.constexpr
) -> tl.tuple:
    """A pool is (top, sum, count, the sum of `slope` weighted as the terms are). Only `top` is across lanes."""
    top, total, count, slopes = pool
    if SOFT:
        higher = tl.maximum(top, tl.max(tl.where(mask, terms, LOWEST), 1, keep_dims=True))
        shrink, share = tl.exp(top - higher), tl.where(mask, tl.exp(terms - higher), 0.0)
        pool = (higher, total * shrink + share, count + mask.to(tl.float32), slopes * shrink + share * slope)
    else:
        counted = mask & ((active == 0) | (terms > 0.0))
        pool = (
            top,
            total + tl.where(mask, terms, 0.0),
            count + counted.to(tl.float32),
            slopes + tl.where(mask, slope, 0.0),
        )
    return pool


@triton.jit
def _close(pool: tl.tuple, SOFT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pool's value, its count, and its slope in a term at its top."""
    total = tl.sum(pool[1], 1, keep_dims=True)
    share = tl.zeros_like(total) + 1.0
    if SOFT:
        share = 1.0 / tl.maximum(total, 1.0)
        total = pool[0] + tl.log(tl.maximum(total, 1.0))
    return total, tl.sum(pool[2], 1, keep_dims=True), share


@triton.jit(do_not_specialize=[*SIZES, "active"])
def pool_kernel(
    table: Table,
    numbers: tl.tensor,
    terms: tl.tensor,
    state: Strided,
    batch: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    mirrored: tl.tensor,
    ignore_index: tl.tensor,
    active: tl.tensor,
    least_positive: tl.tensor,
    POSITIVE: tl.constexpr,
    NEGATIVE: tl.constexpr,
    COMBINE: tl.constexpr,
    SOFT_POSITIVES: tl.constexpr,
    SOFT_NEGATIVES: tl.constexpr,
    FILTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, lanes = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    who = anchor(table, rows, first, size, mirrored)
    a, b, c, epsilon = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2), tl.load(numbers + 3)
    zeros = tl.zeros([ROWS, COLUMNS], tl.float32)
    lowest = tl.full([ROWS, 1], LOWEST, tl.float32)

    floor, ceiling = lowest, -lowest
    if FILTERED:
        least, most = zeros + least_positive, zeros + LOWEST
        for start in range(0, count, COLUMNS):
            values, positive, negative = compared(table, who, rows, start + lanes, count, ignore_index)
            least = tl.where(positive, tl.minimum(least, values), least)
            most = tl.where(negative, tl.maximum(most, values), most)
        floor, ceiling = tl.min(least, 1, keep_dims=True) - epsilon, tl.max(most, 1, keep_dims=True) + epsilon

    pushed, poison = (lowest, zeros, zeros, zeros), zeros
    for start in range(0, count, COLUMNS):
        values, positive, negative = compared(table, who, rows, start + lanes, count, ignore_index)
        poison += values * 0.0  # mining could hide a NaN
        if FILTERED:
            negative &= values > floor
        pushed = _add(pushed, NEGATIVE(values, a, b, c)[0], negative, zeros, active, SOFT_NEGATIVES)
    negatives, negative_count, negative_share = _close(pushed, SOFT_NEGATIVES)

    pulled = (lowest, zeros, zeros, zeros)
    for start in range(0, count, COLUMNS):
        values, positive, negative = compared(table, who, rows, start + lanes, count, ignore_index)
        if FILTERED:
            positive &= values < ceiling
        own_terms, _own_slope, d_rivals = POSITIVE(values, negatives, a, b, c)
        pulled = _add(pulled, own_terms, positive, zeros + d_rivals, active, SOFT_POSITIVES)
    positives, positive_count, positive_share = _close(pulled, SOFT_POSITIVES)

    pull, push, pull_count, push_count, d_positives, d_negatives = COMBINE(
        positives, negatives, positive_count, negative_count, a, b, c
    )
    if SOFT_POSITIVES:
        pull_count = tl.where(active != 0, xp.above(pull + push, 0.0), pull_count)
        push_count = tl.where(active != 0, pull_count, push_count)
    positive_slope = positive_share * d_positives
    negative_slope = negative_share * (d_negatives + positive_slope * tl.sum(pulled[3], 1, keep_dims=True))
    valid, live, row_terms, field = rows < size, who[1], terms + first + rows, batch.to(tl.int64)
    tl.store(row_terms, tl.where(live, pull + tl.sum(poison, 1, keep_dims=True), 0.0), valid)
    tl.store(row_terms + field, tl.where(live, push, 0.0), valid)
    tl.store(row_terms + 2 * field, tl.where(live, pull_count, 0.0), valid)
    tl.store(row_terms + 3 * field, tl.where(live, push_count, 0.0), valid)
    row_state = state[0] + first + rows
    tl.store(row_state + FLOOR * state[1], floor, valid)
    tl.store(row_state + CEILING * state[1], ceiling, valid)
    tl.store(row_state + RIVALS * state[1], negatives, valid)
    tl.store(row_state + POSITIVE_TOP * state[1], pulled[0], valid)
    tl.store(row_state + POSITIVE_SLOPE * state[1], positive_slope, valid)
    tl.store(row_state + NEGATIVE_TOP * state[1], pushed[0], valid)
    tl.store(row_state + NEGATIVE_SLOPE * state[1], negative_slope, valid)


@triton.jit(do_not_specialize=SIZES)
def pooled_slopes_kernel(
    table: Table,
    numbers: tl.tensor,
    state: Strided,
    backward: Backward,
    batch: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    mirrored: tl.tensor,
    ignore_index: tl.tensor,
    POSITIVE: tl.constexpr,
    NEGATIVE: tl.constexpr,
    SOFT_POSITIVES: tl.constexpr,
    SOFT_NEGATIVES: tl.constexpr,
    FILTERED: tl.constexpr,
    EUCLIDEAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_blocks = tl.cdiv(count, COLUMNS)
    rows = block(tl.program_id(0) // column_blocks, ROWS)[:, None]
    columns = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    who = anchor(table, rows, first, size, mirrored)
    a, b, c = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    live, row_state = who[1], state[0] + first + rows
    values, positive, negative = compared(table, who, rows, columns, count, ignore_index)
    if FILTERED:
        positive &= values < tl.load(row_state + CEILING * state[1], live, 0.0)
        negative &= values > tl.load(row_state + FLOOR * state[1], live, 0.0)

    own_terms, own_slope, _d_rivals = POSITIVE(values, tl.load(row_state + RIVALS * state[1], live, 0.0), a, b, c)
    pull = (
        own_slope * tl.load(row_state + POSITIVE_SLOPE * state[1], live, 0.0) * weight(backward, first + rows, live, 0)
    )
    if SOFT_POSITIVES:
        pull *= tl.exp(own_terms - tl.load(row_state + POSITIVE_TOP * state[1], live, 0.0))
    terms, slope = NEGATIVE(values, a, b, c)
    push = slope * tl.load(row_state + NEGATIVE_SLOPE * state[1], live, 0.0) * weight(backward, first + rows, live, 1)
    if SOFT_NEGATIVES:
        push *= tl.exp(terms - tl.load(row_state + NEGATIVE_TOP * state[1], live, 0.0))
    slopes = per_difference(tl.where(positive, pull, tl.where(negative, push, 0.0)), values, EUCLIDEAN)
    pointers = backward[3] + rows * table[5] + columns
    tl.store(pointers, slopes.to(pointers.dtype.element_ty), (rows < size) & (columns < table[5]))


def pool(plan: PairPlan, anchors: Anchors, numbers: Tensor, terms: Tensor, state: Tensor) -> None:
    pool_kernel[(ceil_div(len(anchors.values), _SHAPE["ROWS"]),)](
        *(
            anchors.table,
            numbers,
            terms,
            strided(state),
            *anchors.sizes(plan, terms.shape[1]),
            int(plan.active),
            plan.least_positive,
        ),
        *map(named, (plan.positive, plan.negative, plan.combine)),
        *(plan.soft_positives, plan.soft_negatives, plan.filtered),
        **_SHAPE,
    )


def pooled_slopes(plan: PairPlan, anchors: Anchors, numbers: Tensor, state: Tensor, backward: Backward) -> None:
    blocks = ceil_div(len(anchors.values), _SHAPE["ROWS"]) * ceil_div(len(anchors.refs.labels), _SHAPE["COLUMNS"])
    pooled_slopes_kernel[(blocks,)](
        *(anchors.table, numbers, strided(state), backward, *anchors.sizes(plan, 0)),
        *(named(plan.positive), named(plan.negative), plan.soft_positives, plan.soft_negatives, plan.filtered),
        plan.measure == "euclidean",
        **_SHAPE,
    )
