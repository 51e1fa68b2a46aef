"""One anchor's triplets a program: a few positives at a time against all of its negatives.

The backward pass runs the same kernel on the same distances, so it mines the same triplets.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import pairs
from fastloss.kernels.access import Constant
from fastloss.kernels.anchors import SIZES, Anchors, Backward, Table, anchor, compared, per_difference, weight
from fastloss.kernels.lowering import lowered
from fastloss.plans import PairPlan

triplet_term, triplet_kinds = lowered(pairs.triplet_term), lowered(pairs.triplet_kinds)
NONE = Constant(2**31 - 1)


@triton.jit
def _first_least(keys: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Along the last axis, the least key and the first column that has it."""
    least = tl.min(keys, 1, keep_dims=True)
    return least, tl.min(tl.where(keys == least, columns, NONE), 1, keep_dims=True)


@triton.jit
def _keep_least(best: tl.tuple, keys: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tuple:
    better = mask & (keys < best[0])
    return tl.where(better, keys, best[0]), tl.where(better, columns, best[1])


@triton.jit
def _tally(
    tallies: tl.tuple, gap: tl.tensor, mined: tl.tensor, margin: tl.tensor, active: tl.tensor, SOFT: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Add a tile of triplets to each lane's loss, divisor and kinds. Also returns their slopes."""
    term, slope = triplet_term(gap, margin, SOFT)
    easy, semihard, hard = triplet_kinds(gap, margin)
    counted = mined & ((active == 0) | (term > 0.0))
    tallies = (
        tallies[0] + tl.sum(tl.where(mined, term, 0.0), 0),
        tallies[1] + tl.sum(counted.to(tl.int32), 0),
        tallies[2] + tl.sum((mined & easy).to(tl.int32), 0),
        tallies[3] + tl.sum((mined & semihard).to(tl.int32), 0),
        tallies[4] + tl.sum((mined & hard).to(tl.int32), 0),
    )
    return tallies, tl.where(mined, slope, 0.0)


@triton.jit(do_not_specialize=[*SIZES, "active", "closed"])
def triplets_kernel(
    table: Table,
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
    who = anchor(table, row, first, size, mirrored)
    label, live, own = who
    margin, lower, upper = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    if backward is not None:
        slopes, scale = backward[3] + row * table[5], weight(backward, first + row, live, 0)

    # Where the anchor's label lies in the refs' order, and its extremes.
    poison, before, members = tl.zeros([1, COLUMNS], tl.float32), lanes * 0, lanes * 0
    farthest = (poison + float("inf"), before + NONE)
    for start in range(0, count, COLUMNS):
        columns = start + lanes
        values, positive, negative = compared(table, who, row, columns, count, ignore_index)
        poison += values * 0.0  # mining could hide a NaN
        ref_label = tl.load(table[3] + columns, columns < count, 0)
        before += ((columns < count) & (ref_label < label)).to(tl.int32)
        members += ((columns < count) & (ref_label == label)).to(tl.int32)
        farthest = _keep_least(farthest, -values, columns, positive if MINING == "batch_hard" else negative)
        if backward is not None:
            tl.store(slopes + columns, tl.zeros([1, COLUMNS], tl.float32), columns < table[5])
    far, far_column = _first_least(farthest[0], farthest[1])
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
        near = tl.load(table[4] + row * table[5] + positives, present, 0.0)
        LANES: tl.constexpr = COLUMNS if MINING == "window" else 1
        none = tl.zeros([LANES], tl.int32)
        tallies = (tl.zeros([LANES], tl.float32), none, none, none, none)
        tile = tl.zeros([PLACES, COLUMNS], tl.float32)

        if MINING == "window":
            for start in range(0, count, COLUMNS):
                columns = start + lanes
                values, positive, negative = compared(table, who, row, columns, count, ignore_index)
                gap = values - near
                mined = present & negative & (gap > lower) & tl.where(closed != 0, gap <= upper, gap < upper)
                tallies, slope = _tally(tallies, gap, mined, margin, active, SOFT)
                if backward is not None:
                    tile += slope
                    pushed = per_difference(tl.sum(slope, 0, keep_dims=True) * scale, values, EUCLIDEAN)
                    so_far = tl.load(slopes + columns, negative, 0.0)
                    tl.store(slopes + columns, so_far - pushed, negative)
            own_slope = tl.sum(tile, 1, keep_dims=True)
        else:
            nearest = (tile + float("inf"), tile.to(tl.int32) + NONE)
            for start in range(0, count, COLUMNS):
                columns = start + lanes
                values, positive, negative = compared(table, who, row, columns, count, ignore_index)
                nearest = _keep_least(nearest, values, columns, negative & ((values > near) | (MINING == "batch_hard")))
            other, chosen = _first_least(nearest[0], nearest[1])
            if MINING == "nearest_semihard":
                other, chosen = tl.where(chosen == NONE, -far, other), tl.where(chosen == NONE, far_column, chosen)
            mined = present & (chosen < count)
            tallies, own_slope = _tally(tallies, other - near, mined, margin, active, SOFT)
            if backward is not None:
                # Several positives may choose one negative. The first of them adds all their slopes.
                chosen = tl.where(mined, chosen, NONE)
                shared = chosen == tl.trans(chosen)
                leads = mined & (tl.min(tl.where(shared, tl.trans(places), PLACES), 1, keep_dims=True) == places)
                total = tl.sum(tl.where(shared, tl.trans(own_slope), 0.0), 1, keep_dims=True)
                so_far = tl.load(slopes + chosen, leads, 0.0)
                tl.debug_barrier()  # several warps may have loaded what one of them stores
                tl.store(slopes + chosen, so_far - per_difference(total * scale, other, EUCLIDEAN), leads)

        if backward is not None:
            tl.store(slopes + positives, per_difference(own_slope * scale, near, EUCLIDEAN), present)
        loss += tl.sum(tallies[0])
        counted += tl.sum(tallies[1])
        easy += tl.sum(tallies[2])
        semihard += tl.sum(tallies[3])
        hard += tl.sum(tallies[4])

    field = batch.to(tl.int64)
    if terms is not None:
        tl.store(terms + first + row, loss)
        tl.store(terms + field + first + row, 0.0)
        tl.store(terms + 2 * field + first + row, counted.to(tl.float32))
        tl.store(terms + 3 * field + first + row, counted.to(tl.float32))
    if kinds is not None:
        tl.store(kinds + first + row, easy)
        tl.store(kinds + field + first + row, semihard)
        tl.store(kinds + 2 * field + first + row, hard)


def triplets(
    plan: PairPlan,
    anchors: Anchors,
    numbers: Tensor,
    order: Tensor,
    terms: Tensor | None = None,
    kinds: Tensor | None = None,
    backward: Backward = None,
) -> None:
    """Fill the terms and kinds, or with `backward` the slopes. `order` lists the refs by label."""
    hardest = plan.mining == "batch_hard"
    triplets_kernel[(len(anchors.values),)](
        *(anchors.table, numbers, None if hardest else order, terms, kinds if plan.stats else None, backward),
        *(*anchors.sizes(plan, 0 if terms is None else terms.shape[1]), int(plan.active), int(not plan.open_window)),
        *(plan.mining, plan.soft, plan.measure == "euclidean"),
        PLACES=2 if hardest else 4,
        COLUMNS=512,
        num_warps=4,
        maxnreg=255,
    )
