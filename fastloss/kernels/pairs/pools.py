"""Losses that pool each anchor's positives and negatives: the pools, and then each pair's slope."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastloss import plans
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant, block, ceil_div, field, launch_options
from fastloss.kernels.common.lowering import named
from fastloss.kernels.common.reduce import store_terms
from fastloss.kernels.pairs.anchors import (
    SIZES,
    AnchorChunk,
    Backward,
    Pairs,
    compare,
    mark_near,
    near_limit,
    per_difference,
    read_anchor,
    term_gradient,
)
from fastloss.plans import PairPlan

LOWEST = Constant(plans.LOWEST)
# What the forward pass leaves for each anchor. A pool's TOP is its largest term, and SLOPE multiplies exp(term - TOP).
STATE_FIELDS = 7
FLOOR, CEILING, NEGATIVES, POSITIVE_TOP, POSITIVE_SLOPE, NEGATIVE_TOP, NEGATIVE_SLOPE = map(Constant, range(7))
_ROWS, _COLUMNS = 4, 256
_LAUNCH = {"ROWS": _ROWS, "COLUMNS": _COLUMNS} | launch_options(warps=4, fuse_multiply_adds=True)


class Pool(NamedTuple):
    """Only `top` is across lanes."""

    top: Any
    total: Any
    members: Any
    slopes: Any  # summed, each weighted as its term is


@triton.jit
def _add(
    pool: Pool, terms: tl.tensor, mask: tl.tensor, slope: tl.tensor, active: tl.tensor, SOFT: tl.constexpr
) -> Pool:
    if SOFT:
        top = tl.maximum(pool.top, tl.max(tl.where(mask, terms, LOWEST), 1, keep_dims=True))
        shrink, share = tl.exp(pool.top - top), tl.where(mask, tl.exp(terms - top), 0.0)
        total, slopes, counted = pool.total * shrink + share, pool.slopes * shrink + share * slope, mask
    else:
        top, counted = pool.top, mask & ((active == 0) | (terms > 0.0))
        total, slopes = pool.total + tl.where(mask, terms, 0.0), pool.slopes + tl.where(mask, slope, 0.0)
    return Pool(top, total, pool.members + counted.to(tl.float32), slopes)


@triton.jit
def _close(pool: Pool, SOFT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pool's value, its count, and its slope in a term at its top."""
    total = tl.sum(pool.total, 1, keep_dims=True)
    share = tl.zeros_like(total) + 1.0
    if SOFT:
        share = 1.0 / tl.maximum(total, 1.0)
        total = pool.top + tl.log(tl.maximum(total, 1.0))
    return total, tl.sum(pool.members, 1, keep_dims=True), share


@triton.jit(do_not_specialize=[*SIZES, "active"])
def pools_kernel(
    pairs: Pairs,
    numbers: tl.tensor,
    terms: tl.tensor,
    state: tl.tensor,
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
    anchor = read_anchor(pairs, rows, first, size, mirrored)
    a, b, c, epsilon = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2), tl.load(numbers + 3)
    zeros = tl.zeros([ROWS, COLUMNS], tl.float32)
    lowest = tl.full([ROWS, 1], LOWEST, tl.float32)

    floor, ceiling = lowest, -lowest
    if FILTERED:
        least, most = zeros + least_positive, zeros + LOWEST
        for start in range(0, count, COLUMNS):
            scores, positive, negative = compare(pairs, anchor, rows, start + lanes, count, ignore_index)
            least = tl.where(positive, tl.minimum(least, scores), least)
            most = tl.where(negative, tl.maximum(most, scores), most)
        floor, ceiling = tl.min(least, 1, keep_dims=True) - epsilon, tl.max(most, 1, keep_dims=True) + epsilon

    negative_pool, poison = Pool(lowest, zeros, zeros, zeros), zeros
    for start in range(0, count, COLUMNS):
        scores, positive, negative = compare(pairs, anchor, rows, start + lanes, count, ignore_index)
        poison += scores * 0.0  # mining could hide a NaN
        if FILTERED:
            negative &= scores > floor
        negative_terms, _negative_slope = NEGATIVE(scores, a, b, c)
        negative_pool = _add(negative_pool, negative_terms, negative, zeros, active, SOFT_NEGATIVES)
    negatives, negative_count, negative_share = _close(negative_pool, SOFT_NEGATIVES)

    positive_pool = Pool(lowest, zeros, zeros, zeros)
    for start in range(0, count, COLUMNS):
        scores, positive, negative = compare(pairs, anchor, rows, start + lanes, count, ignore_index)
        if FILTERED:
            positive &= scores < ceiling
        positive_terms, _positive_slope, through_negatives = POSITIVE(scores, negatives, a, b, c)
        positive_pool = _add(positive_pool, positive_terms, positive, zeros + through_negatives, active, SOFT_POSITIVES)
    positives, positive_count, positive_share = _close(positive_pool, SOFT_POSITIVES)

    first_part, second_part, first_count, second_count, d_positives, d_negatives = COMBINE(
        positives, negatives, positive_count, negative_count, a, b, c
    )
    if SOFT_POSITIVES:
        first_count = tl.where(active != 0, xp.above(first_part + second_part, 0.0), first_count)
        second_count = tl.where(active != 0, first_count, second_count)
    positive_slope = positive_share * d_positives
    negative_slope = negative_share * (d_negatives + positive_slope * tl.sum(positive_pool.slopes, 1, keep_dims=True))
    valid, own = rows < size, first + rows
    store_terms(
        terms,
        own,
        batch,
        valid,
        first_part=tl.where(anchor.live, first_part + tl.sum(poison, 1, keep_dims=True), 0.0),
        second_part=tl.where(anchor.live, second_part, 0.0),
        first_count=tl.where(anchor.live, first_count, 0.0),
        second_count=tl.where(anchor.live, second_count, 0.0),
    )
    tl.store(field(state, FLOOR, own, batch), floor, valid)
    tl.store(field(state, CEILING, own, batch), ceiling, valid)
    tl.store(field(state, NEGATIVES, own, batch), negatives, valid)
    tl.store(field(state, POSITIVE_TOP, own, batch), positive_pool.top, valid)
    tl.store(field(state, POSITIVE_SLOPE, own, batch), positive_slope, valid)
    tl.store(field(state, NEGATIVE_TOP, own, batch), negative_pool.top, valid)
    tl.store(field(state, NEGATIVE_SLOPE, own, batch), negative_slope, valid)


@triton.jit(do_not_specialize=SIZES)
def pool_slopes_kernel(
    pairs: Pairs,
    numbers: tl.tensor,
    state: tl.tensor,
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
    anchor = read_anchor(pairs, rows, first, size, mirrored)
    a, b, c = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    live, own = anchor.live, first + rows
    scores, positive, negative = compare(pairs, anchor, rows, columns, count, ignore_index)
    if FILTERED:
        positive &= scores < tl.load(field(state, CEILING, own, batch), live, 0.0)
        negative &= scores > tl.load(field(state, FLOOR, own, batch), live, 0.0)

    terms, slope, _through_negatives = POSITIVE(
        scores, tl.load(field(state, NEGATIVES, own, batch), live, 0.0), a, b, c
    )
    as_positive = slope * tl.load(field(state, POSITIVE_SLOPE, own, batch), live, 0.0)
    as_positive *= term_gradient(backward, own, live, 0)
    if SOFT_POSITIVES:
        as_positive *= tl.exp(terms - tl.load(field(state, POSITIVE_TOP, own, batch), live, 0.0))
    terms, slope = NEGATIVE(scores, a, b, c)
    as_negative = slope * tl.load(field(state, NEGATIVE_SLOPE, own, batch), live, 0.0)
    as_negative *= term_gradient(backward, own, live, 1)
    if SOFT_NEGATIVES:
        as_negative *= tl.exp(terms - tl.load(field(state, NEGATIVE_TOP, own, batch), live, 0.0))
    slopes = per_difference(tl.where(positive, as_positive, tl.where(negative, as_negative, 0.0)), scores, EUCLIDEAN)
    if pairs.squares is not None:
        slopes = mark_near(slopes, scores, near_limit(pairs, rows, live, EUCLIDEAN))
    pointers = backward.slopes + rows * pairs.width + columns
    tl.store(pointers, slopes.to(pointers.dtype.element_ty), (rows < size) & (columns < pairs.width))


def _formulas(plan: PairPlan) -> dict[str, Any]:
    return {
        "POSITIVE": named(plan.positive),
        "NEGATIVE": named(plan.negative),
        "SOFT_POSITIVES": plan.soft_positives,
        "SOFT_NEGATIVES": plan.soft_negatives,
        "FILTERED": plan.filtered,
    }


def reduce_pools(plan: PairPlan, chunk: AnchorChunk, *, numbers: Tensor, terms: Tensor, state: Tensor) -> None:
    pools_kernel[(ceil_div(chunk.scores.shape[0], _ROWS),)](
        numbers=numbers,
        terms=terms,
        state=state,
        active=int(plan.active),
        least_positive=plan.least_positive,
        COMBINE=named(plan.combine),
        **chunk.arguments(plan),
        **_formulas(plan),
        **_LAUNCH,
    )


def fill_pool_slopes(plan: PairPlan, chunk: AnchorChunk, *, numbers: Tensor, state: Tensor, backward: Backward) -> None:
    pool_slopes_kernel[(ceil_div(chunk.scores.shape[0], _ROWS) * ceil_div(chunk.refs.labels.shape[0], _COLUMNS),)](
        numbers=numbers,
        state=state,
        backward=backward,
        EUCLIDEAN=plan.measure == "euclidean",
        **chunk.arguments(plan),
        **_formulas(plan),
        **_LAUNCH,
    )
