"""One anchor's triplets a program: a few positives at a time against all of its negatives.

The backward pass runs the same kernel on the same distances, so it mines the same triplets.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import PairPlan
from fastloss.formulas import triplets as formulas
from fastloss.kernels.common.arguments import Constant, field, launch_options
from fastloss.kernels.common.lowering import lowered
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

triplet_term, triplet_kinds = lowered(formulas.triplet_term), lowered(formulas.triplet_kinds)
NONE = Constant(2**31 - 1)
_LAUNCH = launch_options(warps=4, fuse_multiply_adds=True)


class Least(NamedTuple):
    """Each lane's least key so far, and its column."""

    key: Any
    column: Any


class Tally(NamedTuple):
    """Each lane's loss, what it adds to the divisor, and its triplets of each kind."""

    loss: Any
    counted: Any
    easy: Any
    semihard: Any
    hard: Any


@triton.jit
def _first_least(lanes: Least) -> tuple[tl.tensor, tl.tensor]:
    """Along the last axis, the least key and the first column that has it."""
    least = tl.min(lanes.key, 1, keep_dims=True)
    return least, tl.min(tl.where(lanes.key == least, lanes.column, NONE), 1, keep_dims=True)


@triton.jit
def _keep_least(best: Least, keys: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> Least:
    better = mask & (keys < best.key)
    return Least(tl.where(better, keys, best.key), tl.where(better, columns, best.column))


@triton.jit
def _add_triplets(
    tally: Tally, gap: tl.tensor, mined: tl.tensor, margin: tl.tensor, active: tl.tensor, SOFT: tl.constexpr
) -> tuple[Tally, tl.tensor]:
    """Also returns their slopes."""
    term, slope = triplet_term(gap, margin, SOFT)
    easy, semihard, hard = triplet_kinds(gap, margin)
    counted = mined & ((active == 0) | (term > 0.0))
    tally = Tally(
        tally.loss + tl.sum(tl.where(mined, term, 0.0), 0),
        tally.counted + tl.sum(counted.to(tl.int32), 0),
        tally.easy + tl.sum((mined & easy).to(tl.int32), 0),
        tally.semihard + tl.sum((mined & semihard).to(tl.int32), 0),
        tally.hard + tl.sum((mined & hard).to(tl.int32), 0),
    )
    return tally, tl.where(mined, slope, 0.0)


@triton.jit(do_not_specialize=[*SIZES, "active", "closed"])
def triplets_kernel(
    pairs: Pairs,
    numbers: tl.tensor,
    order: tl.tensor,
    terms: tl.tensor,
    kinds: tl.tensor,
    backward: Backward,
    batch: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    mirrored: tl.tensor,
    ignore_index: tl.tensor,
    active: tl.tensor,
    closed: tl.tensor,
    MINING: tl.constexpr,
    SOFT: tl.constexpr,
    EUCLIDEAN: tl.constexpr,
    PLACES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, lanes, places = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :], tl.arange(0, PLACES)[:, None]
    anchor = read_anchor(pairs, row, first, size, mirrored)
    label, live, own = anchor.label, anchor.live, anchor.own
    margin, lower, upper = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    if backward is not None:
        slopes, scale = backward.slopes + row * pairs.width, term_gradient(backward, first + row, live, 0)
        limit = near_limit(pairs, row, live, EUCLIDEAN)

    # Where the anchor's label lies in the refs' order, and its extremes.
    poison, before, members = tl.zeros([1, COLUMNS], tl.float32), lanes * 0, lanes * 0
    farthest = Least(poison + float("inf"), before + NONE)
    for start in range(0, count, COLUMNS):
        columns = start + lanes
        scores, positive, negative = compare(pairs, anchor, row, columns, count, ignore_index)
        poison += scores * 0.0  # mining could hide a NaN
        ref_label = tl.load(pairs.ref_labels + columns, columns < count, 0)
        before += ((columns < count) & (ref_label < label)).to(tl.int32)
        members += ((columns < count) & (ref_label == label)).to(tl.int32)
        farthest = _keep_least(farthest, -scores, columns, positive if MINING == "batch_hard" else negative)
        if backward is not None:
            tl.store(slopes + columns, tl.zeros([1, COLUMNS], tl.float32), columns < pairs.width)
    far, far_column = _first_least(farthest)
    run_start, run_length = tl.sum(before), tl.where(live, tl.sum(members), 0)
    if MINING == "batch_hard":
        run_length = tl.minimum(run_length, 1)

    loss, zero = tl.sum(poison), tl.zeros([], tl.int64)
    counted, easy, semihard, hard = zero, zero, zero, zero
    for place in range(0, run_length, PLACES):
        tl.debug_barrier()  # other threads stored the slopes that this one adds to
        if MINING == "batch_hard":
            positives = tl.where(places == 0, far_column, NONE)
        else:
            positives = tl.load(order + run_start + place + places, place + places < run_length, NONE).to(tl.int32)
        present = (positives < count) & (positives != own)
        to_positive = tl.load(pairs.scores + row * pairs.width + positives, present, 0.0)
        LANES: tl.constexpr = COLUMNS if MINING == "window" else 1
        none = tl.zeros([LANES], tl.int32)
        tally = Tally(tl.zeros([LANES], tl.float32), none, none, none, none)
        tile = tl.zeros([PLACES, COLUMNS], tl.float32)

        if MINING == "window":
            for start in range(0, count, COLUMNS):
                columns = start + lanes
                scores, positive, negative = compare(pairs, anchor, row, columns, count, ignore_index)
                gap = scores - to_positive
                mined = present & negative & (gap > lower) & tl.where(closed != 0, gap <= upper, gap < upper)
                tally, slope = _add_triplets(tally, gap, mined, margin, active, SOFT)
                if backward is not None:
                    tile += slope
                    added = per_difference(tl.sum(slope, 0, keep_dims=True) * scale, scores, EUCLIDEAN)
                    so_far = tl.load(slopes + columns, negative, 0.0)
                    tl.store(slopes + columns, mark_near(so_far - added, scores, limit), negative)
            own_slope = tl.sum(tile, 1, keep_dims=True)
        else:
            nearest = Least(tile + float("inf"), tile.to(tl.int32) + NONE)
            for start in range(0, count, COLUMNS):
                columns = start + lanes
                scores, positive, negative = compare(pairs, anchor, row, columns, count, ignore_index)
                nearest = _keep_least(
                    nearest, scores, columns, negative & ((scores > to_positive) | (MINING == "batch_hard"))
                )
            other, chosen = _first_least(nearest)
            if MINING == "nearest_semihard":
                other, chosen = tl.where(chosen == NONE, -far, other), tl.where(chosen == NONE, far_column, chosen)
            mined = present & (chosen < count)
            tally, own_slope = _add_triplets(tally, other - to_positive, mined, margin, active, SOFT)
            if backward is not None:
                # Several positives may choose one negative. The first of them adds all their slopes.
                chosen = tl.where(mined, chosen, NONE)
                shared = chosen == tl.trans(chosen)
                leads = mined & (tl.min(tl.where(shared, tl.trans(places), PLACES), 1, keep_dims=True) == places)
                total = tl.sum(tl.where(shared, tl.trans(own_slope), 0.0), 1, keep_dims=True)
                so_far = tl.load(slopes + chosen, leads, 0.0)
                tl.debug_barrier()  # several warps may have loaded what one of them stores
                so_far -= per_difference(total * scale, other, EUCLIDEAN)
                tl.store(slopes + chosen, mark_near(so_far, other, limit), leads)

        if backward is not None:
            own_slope = per_difference(own_slope * scale, to_positive, EUCLIDEAN)
            tl.store(slopes + positives, mark_near(own_slope, to_positive, limit), present)
        loss += tl.sum(tally.loss)
        counted += tl.sum(tally.counted)
        easy += tl.sum(tally.easy)
        semihard += tl.sum(tally.semihard)
        hard += tl.sum(tally.hard)

    if terms is not None:
        divisor = counted.to(tl.float32)
        store_terms(terms, first + row, batch, None, loss, 0.0, divisor, divisor)
    if kinds is not None:
        tl.store(field(kinds, 0, first + row, batch), easy)
        tl.store(field(kinds, 1, first + row, batch), semihard)
        tl.store(field(kinds, 2, first + row, batch), hard)


def mine_triplets(
    plan: PairPlan,
    chunk: AnchorChunk,
    *,
    numbers: Tensor,
    order: Tensor,
    terms: Tensor | None = None,
    kinds: Tensor | None = None,
    backward: Backward | None = None,
) -> None:
    """Fill the terms and kinds, or with `backward` the slopes. `order` lists the refs by label."""
    hardest = plan.mining == "batch_hard"
    triplets_kernel[(chunk.scores.shape[0],)](
        numbers=numbers,
        order=None if hardest else order,
        terms=terms,
        kinds=kinds if plan.stats else None,
        backward=backward,
        active=int(plan.active),
        closed=int(not plan.open_window),
        MINING=plan.mining,
        SOFT=plan.soft,
        EUCLIDEAN=plan.measure == "euclidean",
        PLACES=2 if hardest else 4,
        COLUMNS=512,
        **chunk.arguments(plan),
        **_LAUNCH,
    )
