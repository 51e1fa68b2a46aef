"""A block of anchors' triplets. Each routine returns the anchors' losses and divisors, [T, 1] each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastloss.checks import Number
from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.negatives import Ranked, Scanned
from fastloss.fallback.pair_masks import Pairs
from fastloss.fallback.pair_measure import FAR, per_difference
from fastloss.fallback.primitives import first_minimum, marked
from fastloss.formulas.pairs import triplet_kinds, triplet_term
from fastloss.plans import PairPlan

_MOST_SCANS = 12  # positives; past this, sorting the negatives costs less...
_FEW_TRIPLETS = 2**16  # ...unless the whole block has only this many


class Block(NamedTuple):
    plan: PairPlan
    distances: Array  # [T, M]; overwritten
    pairs: Pairs
    numbers: Sequence[Number]
    elements: int  # how large a temporary may be
    kinds: Array  # [3, T] to fill, or None
    slopes: Array  # [T, M] to fill, or None; [T, 2] for batch-hard


def _negatives(block: Block) -> Scanned | Ranked:
    distances, (rows, places) = block.pairs.exclude(block.distances, FAR), block.pairs.index.shape
    scans = places <= _MOST_SCANS or rows * places * distances.shape[1] <= _FEW_TRIPLETS
    return Scanned(distances, block.elements) if scans else Ranked(distances)


def _is(number: Number, value: float) -> bool:
    return not isinstance(number, Tensor) and number == value


def window(block: Block) -> tuple[Array, Array]:
    """Every triplet whose gap is between two bounds."""
    plan, distances, pairs, (margin, lower, upper, _) = block[:4]
    own = xp.fill(xp.gather(distances, pairs.index), pairs.absent, 0.0)
    negatives = Scanned(pairs.exclude(distances, FAR), block.elements) if plan.soft else _negatives(block)

    def bound(gap: Number, strict: bool = False, low: Array = None, high: Array = None) -> Array:
        """The largest distance of a negative whose gap is at most, or with `strict` less than, this."""
        limit = xp.fill(xp.minimum(own + gap, FAR / 2), pairs.absent, -1.0)
        limit = xp.just_below(limit) if strict else limit
        limit = limit if low is None else xp.maximum(limit, low)
        return limit if high is None else xp.minimum(limit, high)

    low = None if _is(lower, -math.inf) else bound(lower)
    high = bound(upper, plan.open_window, low)
    inside_margin = high if plan.open_window else bound(margin, True, low, high)
    if plan.soft:
        assert isinstance(negatives, Scanned)
        loss, active, own_slopes = _soft_terms(negatives, own, low, high, margin, block.slopes)
    else:  # the hinge is linear where it is active, so counts are enough
        slopes = xp.empty_like(distances) if block.slopes is None else block.slopes
        own_slopes = negatives.between(low, inside_margin, slopes)
        loss = xp.maximum(xp.row_dot(own_slopes, own + margin) + xp.row_dot(slopes, distances), 0.0)
        active = xp.sum(own_slopes, 1)

    if plan.active or plan.reduction == "none":
        count = active
    elif low is None and _is(upper, math.inf):
        count = pairs.positive_count * pairs.negative_count
    elif not plan.soft and (plan.open_window or marked(high != inside_margin) is None):
        count = active
    else:
        count = xp.sum(negatives.between(low, high), 1)
    if block.kinds is not None:
        hard = bound(0.0, False, low, high)
        limits = (high, xp.maximum(inside_margin, hard), hard)
        mined, not_easy, hard = (xp.cast(negatives.between(low, limit), block.kinds).sum(1) for limit in limits)
        block.kinds[0], block.kinds[1], block.kinds[2] = mined - not_easy, not_easy - hard, hard
    if block.slopes is not None:
        slopes = per_difference(plan, block.slopes, distances)
        xp.scatter_add(slopes, pairs.index, per_difference(plan, own_slopes, own))
    return loss, count


def _soft_terms(
    negatives: Scanned, own: Array, low: Array, high: Array, margin: Number, slopes: Array
) -> tuple[Array, Array, Array]:
    """Softplus does not separate into a positive's part and a negative's, so every triplet is visited."""
    loss, active, own_slopes = (xp.empty_like(own)[..., None] for _ in range(3))
    if slopes is not None:
        slopes[:] = 0.0
    for places, mask in negatives.masks(low, high):
        terms, slope = triplet_term(negatives.distances - own[:, places, None], margin, True)  # type: ignore[arg-type]
        terms *= mask
        loss[:, places], active[:, places] = xp.sum(terms, 2), xp.sum(xp.above(terms, 0.0), 2)
        if slopes is not None:
            slope *= mask
            own_slopes[:, places] = xp.sum(slope, 2)
            slopes -= slope.sum(1)
    return loss.sum(1), active.sum(1), own_slopes[..., 0]


def _chosen(block: Block, own: Array, other: Array, absent: Array) -> tuple[Array, Array, Array]:
    """Triplets given as [T, K] distances. Also returns the [T, 2K] slopes: the positives', then the negatives'."""
    plan, margin = block.plan, block.numbers[0]
    gap = xp.fill(other - own, absent, math.inf)
    terms, slope = triplet_term(gap, margin, plan.soft)  # type: ignore[arg-type]
    if block.kinds is not None:
        for row, kind in enumerate(triplet_kinds(gap, margin)):  # type: ignore[arg-type]
            block.kinds[row] = (kind & ~absent).sum(1)
    count = xp.sum(xp.cast(terms > 0 if plan.active else ~absent, terms), 1)
    slopes = per_difference(plan, xp.concatenate([slope, -slope], 1), xp.concatenate([own, other], 1))
    return xp.sum(terms, 1), count, slopes


def nearest_semihard(block: Block) -> tuple[Array, Array]:
    distances, pairs = block.distances, block.pairs
    own = xp.gather(distances, pairs.index)
    farthest = first_minimum(pairs.exclude(-distances, FAR))
    nearest, found = _negatives(block).first_above(own)
    index = xp.where(found, nearest, farthest)
    loss, count, slopes = _chosen(block, own, xp.gather(distances, index), pairs.absent | (pairs.negative_count == 0))
    if block.slopes is not None:
        refs = xp.concatenate([pairs.index, index], 1)
        block.slopes[:] = 0.0
        if xp.on_host(refs):
            xp.scatter_add(block.slopes, refs, slopes)
        else:  # sorts, where scatter_add_ uses atomics
            block.slopes.index_put_((xp.arange(refs, refs.shape[0])[:, None], refs), slopes, accumulate=True)
    return loss, count


def batch_hard(block: Block, picks: Array) -> tuple[Array, Array]:
    """Fills the [T, 2] `picks` with each anchor's positive and negative."""
    distances, pairs = block.distances, block.pairs
    own = xp.fill(xp.gather(distances, pairs.index), pairs.absent, -1.0)
    place, nearest = first_minimum(-own), first_minimum(pairs.exclude(distances, FAR))
    picks[:, :1], picks[:, 1:] = xp.gather(pairs.index, place), nearest
    absent = pairs.positive_count * pairs.negative_count == 0
    loss, count, slopes = _chosen(block, xp.gather(own, place), xp.gather(distances, nearest), absent)
    if block.slopes is not None:
        block.slopes[:] = slopes
    return loss, count
