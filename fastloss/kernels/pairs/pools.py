"""Losses that pool each anchor's positives and negatives: the pools, and then each pair's slope."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core import plans
from fastloss.core.plans import PairPlan
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant, Matrix, as_matrix, block, ceil_div, field, launch_options
from fastloss.kernels.common.lowering import lowered, read_numbers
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

LOWEST = Constant(plans.LOWEST)
# What the forward pass leaves for each anchor. A pool's TOP is its largest term, and SLOPE multiplies exp(term - TOP).
# THROUGH is the negatives' slope by way of the positives' terms, which may take the negatives' pool.
STATE_FIELDS = 8
FLOOR, CEILING, NEGATIVES, POSITIVE_TOP, POSITIVE_SLOPE, NEGATIVE_TOP, NEGATIVE_SLOPE, THROUGH = map(Constant, range(8))
_ROWS, _COLUMNS = 4, 256
_LAUNCH = {"ROWS": _ROWS, "COLUMNS": _COLUMNS} | launch_options(warps=4, fuse_multiply_adds=True)


class Running(NamedTuple):
    """A pool so far. Only `top` is across lanes."""

    top: Any
    total: Any
    members: Any
    slopes: Any  # summed, each weighted as its term is


@triton.jit
def _add(
    pool: Running, terms: tl.tensor, mask: tl.tensor, slope: tl.tensor, active: tl.tensor, LSE: tl.constexpr
) -> Running:
    if LSE:
        top = tl.maximum(pool.top, tl.max(tl.where(mask, terms, LOWEST), 1, keep_dims=True))
        shrink, share = tl.exp(pool.top - top), tl.where(mask, tl.exp(terms - top), 0.0)
        total, counted = pool.total * shrink + share, mask
        slopes = pool.slopes * shrink + tl.where(mask, share * slope, 0.0)
    else:
        top, counted = pool.top, mask & ((active == 0) | (terms > 0.0))
        total, slopes = pool.total + tl.where(mask, terms, 0.0), pool.slopes + tl.where(mask, slope, 0.0)
    return Running(top, total, pool.members + counted.to(tl.float32), slopes)


@triton.jit
def _close(pool: Running, LSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pool's value, its count, and its slope in a term at its top."""
    total = tl.sum(pool.total, 1, keep_dims=True)
    share = tl.zeros_like(total) + 1.0
    if LSE:
        share = 1.0 / tl.maximum(total, 1.0)
        total = pool.top + tl.log(tl.maximum(total, 1.0))
    return total, tl.sum(pool.members, 1, keep_dims=True), share


@triton.jit(do_not_specialize=[*SIZES, "active"])
def pools_kernel(
    pairs: Pairs,
    table: Matrix,
    epsilon: tl.tensor,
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
    LSE_POSITIVES: tl.constexpr,
    LSE_NEGATIVES: tl.constexpr,
    NUMBERS: tl.constexpr,
    OVERLAP: tl.constexpr,
    FILTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, lanes = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    anchor = read_anchor(pairs, rows, first, size, mirrored)
    numbers = read_numbers(table, first + rows, anchor.live, NUMBERS)
    zeros = tl.zeros([ROWS, COLUMNS], tl.float32)
    lowest = tl.full([ROWS, 1], LOWEST, tl.float32)

    floor, ceiling = lowest, -lowest
    if FILTERED:
        least, most = zeros + least_positive, zeros + LOWEST
        for start in range(0, count, COLUMNS):
            scores, positive, negative = compare(pairs, anchor, rows, start + lanes, count, ignore_index)
            least = tl.where(positive, tl.minimum(least, scores), least)
            most = tl.where(negative, tl.maximum(most, scores), most)
        floor = tl.min(least, 1, keep_dims=True) - tl.load(epsilon)
        ceiling = tl.max(most, 1, keep_dims=True) + tl.load(epsilon)

    negative_pool, poison = Running(lowest, zeros, zeros, zeros), zeros
    for start in range(0, count, COLUMNS):
        scores, positive, negative = compare(pairs, anchor, rows, start + lanes, count, ignore_index)
        poison += scores * 0.0  # mining could hide a NaN
        if FILTERED:
            negative &= scores > floor
        if OVERLAP:
            negative |= positive
        negative_pool = _add(negative_pool, NEGATIVE(scores, numbers)[0], negative, zeros, active, LSE_NEGATIVES)
    negatives, negative_count, negative_share = _close(negative_pool, LSE_NEGATIVES)

    positive_pool = Running(lowest, zeros, zeros, zeros)
    for start in range(0, count, COLUMNS):
        scores, positive, negative = compare(pairs, anchor, rows, start + lanes, count, ignore_index)
        if FILTERED:
            positive &= scores < ceiling
        positive_terms, _positive_slope, through_negatives = POSITIVE(scores, negatives, numbers)[:3]
        positive_pool = _add(positive_pool, positive_terms, positive, zeros + through_negatives, active, LSE_POSITIVES)
    positives, positive_count, positive_share = _close(positive_pool, LSE_POSITIVES)

    first_part, second_part, first_count, second_count, d_positives, d_negatives = COMBINE(
        positives, negatives, positive_count, negative_count, numbers
    )
    if LSE_POSITIVES:
        first_count = tl.where(active != 0, xp.above(first_part + second_part, 0.0), first_count)
        second_count = tl.where(active != 0, first_count, second_count)
    positive_slope = positive_share * d_positives
    through = negative_share * positive_slope * tl.sum(positive_pool.slopes, 1, keep_dims=True)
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
    tl.store(field(state, NEGATIVE_SLOPE, own, batch), negative_share * d_negatives, valid)
    tl.store(field(state, THROUGH, own, batch), through, valid)


@triton.jit
def _over_both(positive: tl.tensor, if_positive: tl.tensor, negative: tl.tensor, if_negative: tl.tensor) -> tl.tensor:
    return tl.where(positive, if_positive, 0.0) + tl.where(negative, if_negative, 0.0)


@triton.jit(do_not_specialize=SIZES)
def pool_slopes_kernel(
    pairs: Pairs,
    table: Matrix,
    state: tl.tensor,
    backward: Backward,
    learned_sums: tl.tensor,
    batch: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    mirrored: tl.tensor,
    ignore_index: tl.tensor,
    POSITIVE: tl.constexpr,
    NEGATIVE: tl.constexpr,
    LSE_POSITIVES: tl.constexpr,
    LSE_NEGATIVES: tl.constexpr,
    NUMBERS: tl.constexpr,
    OVERLAP: tl.constexpr,
    FILTERED: tl.constexpr,
    EUCLIDEAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_blocks = tl.cdiv(count, COLUMNS)
    rows = block(tl.program_id(0) // column_blocks, ROWS)[:, None]
    columns = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    anchor = read_anchor(pairs, rows, first, size, mirrored)
    live, own = anchor.live, first + rows
    numbers = read_numbers(table, own, live, NUMBERS)
    scores, positive, negative = compare(pairs, anchor, rows, columns, count, ignore_index)
    if FILTERED:
        positive &= scores < tl.load(field(state, CEILING, own, batch), live, 0.0)
        negative &= scores > tl.load(field(state, FLOOR, own, batch), live, 0.0)
    if OVERLAP:
        negative |= positive

    # Each is the term, then its slopes.
    as_positive = POSITIVE(scores, tl.load(field(state, NEGATIVES, own, batch), live, 0.0), numbers)
    as_negative = NEGATIVE(scores, numbers)
    d_first, d_second = term_gradient(backward, own, live, 0), term_gradient(backward, own, live, 1)
    d_positive = d_first * tl.load(field(state, POSITIVE_SLOPE, own, batch), live, 0.0)
    d_negative = d_second * tl.load(field(state, NEGATIVE_SLOPE, own, batch), live, 0.0)
    d_negative += d_first * tl.load(field(state, THROUGH, own, batch), live, 0.0)
    if LSE_POSITIVES:
        d_positive *= tl.exp(as_positive[0] - tl.load(field(state, POSITIVE_TOP, own, batch), live, 0.0))
    if LSE_NEGATIVES:
        d_negative *= tl.exp(as_negative[0] - tl.load(field(state, NEGATIVE_TOP, own, batch), live, 0.0))
    for k in tl.static_range(len(as_negative) - 2):
        shares = _over_both(positive, d_positive * as_positive[3 + k], negative, d_negative * as_negative[2 + k])
        entries = (k * column_blocks + tl.program_id(0) % column_blocks).to(tl.int64) * size + rows
        tl.store(learned_sums + entries, tl.sum(shares, 1, keep_dims=True), rows < size)
    slopes = _over_both(positive, d_positive * as_positive[1], negative, d_negative * as_negative[1])
    slopes = per_difference(slopes, scores, EUCLIDEAN)
    if pairs.squares is not None:
        slopes = mark_near(slopes, scores, near_limit(pairs, rows, live, EUCLIDEAN))
    pointers = backward.slopes + rows * pairs.width + columns
    tl.store(pointers, slopes.to(pointers.dtype.element_ty), (rows < size) & (columns < pairs.width))


def _formulas(plan: PairPlan, numbers: Tensor, table: Tensor | None) -> dict[str, Any]:
    formulas = plan.formulas
    return {
        "table": Matrix(numbers, row_stride=1, column_stride=0) if table is None else as_matrix(table),
        "NUMBERS": max(len(plan.numbers.split()), 1),
        "POSITIVE": lowered(formulas.positive),
        "NEGATIVE": lowered(formulas.negative),
        "LSE_POSITIVES": plan.lse_positives,
        "LSE_NEGATIVES": plan.lse_negatives,
        "OVERLAP": plan.overlap,
        "FILTERED": plan.filtered,
    }


def reduce_pools(
    plan: PairPlan, chunk: AnchorChunk, *, numbers: Tensor, table: Tensor | None, terms: Tensor, state: Tensor
) -> None:
    pools_kernel[(ceil_div(chunk.scores.shape[0], _ROWS),)](
        epsilon=numbers[3:] if plan.filtered else None,
        terms=terms,
        state=state,
        active=int(plan.active),
        least_positive=plan.least_positive,
        COMBINE=lowered(plan.formulas.combine),
        **chunk.arguments(plan),
        **_formulas(plan, numbers, table),
        **_LAUNCH,
    )


def fill_pool_slopes(
    plan: PairPlan,
    chunk: AnchorChunk,
    *,
    numbers: Tensor,
    table: Tensor | None,
    state: Tensor,
    backward: Backward,
    d_learned: Tensor,
) -> None:
    """Also fills the chunk's columns of the [L, B] `d_learned`."""
    size, column_blocks = chunk.scores.shape[0], ceil_div(chunk.refs.labels.shape[0], _COLUMNS)
    learned_sums = state.new_empty((plan.learned, column_blocks, size)) if plan.learned else None
    pool_slopes_kernel[(ceil_div(size, _ROWS) * column_blocks,)](
        state=state,
        backward=backward,
        learned_sums=learned_sums,
        EUCLIDEAN=plan.measure == "euclidean",
        **chunk.arguments(plan),
        **_formulas(plan, numbers, table),
        **_LAUNCH,
    )
    if learned_sums is not None:
        d_learned[:, chunk.rows] = learned_sums.sum(1)
