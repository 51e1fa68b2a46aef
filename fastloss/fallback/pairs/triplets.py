"""A block of anchors' triplets. Each way of mining returns the anchors' losses and divisors, [T, 1] each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core.plans import PairPlan
from fastloss.fallback.common import argmin, mask_or_none, on_host
from fastloss.fallback.pairs.masks import PairMask
from fastloss.fallback.pairs.near import FAR
from fastloss.fallback.pairs.negatives import ScannedNegatives, SortedNegatives
from fastloss.fallback.pairs.scores import per_difference
from fastloss.formulas import xp
from fastloss.formulas.triplets import triplet_kinds, triplet_term

_MOST_SCANS = 12  # positives; past this, sorting the negatives costs less


class TripletBlock(NamedTuple):
    plan: PairPlan
    distances: Tensor  # [T, M]; overwritten
    mask: PairMask
    margin: Tensor
    most_elements: int  # in a temporary
    kinds: Tensor | None  # [3, T] to fill
    slopes: Tensor | None  # [T, M] to fill; [T, 2] for batch-hard


def _negatives(block: TripletBlock, *, scan: bool = False) -> ScannedNegatives | SortedNegatives:
    distances = block.mask.keep_negatives(block.distances, FAR)
    if scan or block.mask.index.shape[1] <= _MOST_SCANS:
        return ScannedNegatives(distances, most_elements=block.most_elements)
    return SortedNegatives(distances)


def _known_infinite(number: Tensor) -> bool:
    return on_host(number) and math.isinf(number)


def window(block: TripletBlock, *, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Every triplet with lower < gap <= upper."""
    plan, distances, mask, margin = block.plan, block.distances, block.mask, block.margin
    positives = distances.gather(1, mask.index).masked_fill_(mask.vacant, 0.0)
    negatives = _negatives(block, scan=plan.soft)

    def bound(gap: Tensor | float, *, strict: bool = False) -> Tensor:
        """The largest distance of a negative whose gap is at most, or with `strict` less than, this."""
        limit = (positives + gap).clamp_(max=FAR / 2).masked_fill_(mask.vacant, -1.0)
        return limit.nextafter_(limit.new_full((), -math.inf)) if strict else limit

    low = None if _known_infinite(lower) and lower < 0 else bound(lower)
    high = bound(upper, strict=plan.open_window)
    high = high if low is None else torch.maximum(high, low)
    within_margin = high if plan.open_window else bound(margin, strict=True).clamp_(low, high)
    if isinstance(negatives, ScannedNegatives) and plan.soft:
        loss, active, positive_slopes = _soft_terms(block, positives, negatives, low=low, high=high)
    else:  # the hinge is linear where it is active, so counts are enough
        slopes = torch.empty_like(distances) if block.slopes is None else block.slopes
        positive_slopes = negatives.count_between(low, within_margin, slopes=slopes)
        loss = (xp.row_dot(positive_slopes, positives + margin) + xp.row_dot(slopes, distances)).clamp_(min=0.0)
        active = positive_slopes.sum(1, keepdim=True)

    if plan.active or plan.reduction == "none":
        count = active
    elif low is None and _known_infinite(upper) and upper > 0:
        count = mask.positive_count * mask.negative_count
    elif not plan.soft and (plan.open_window or mask_or_none(high != within_margin) is None):
        count = active
    else:
        count = negatives.count_between(low, high).sum(1, keepdim=True)
    if block.kinds is not None:
        level = bound(0.0).clamp_(low, high)
        limits = (high, torch.maximum(within_margin, level), level)
        mined, not_easy, hard = (negatives.count_between(low, limit).long().sum(1) for limit in limits)
        block.kinds[:] = torch.stack([mined - not_easy, not_easy - hard, hard])
    if block.slopes is not None:
        per_difference(plan, block.slopes, distances)
        block.slopes.scatter_add_(1, mask.index, per_difference(plan, positive_slopes, positives))
    return loss, count


def _soft_terms(
    block: TripletBlock, positives: Tensor, negatives: ScannedNegatives, *, low: Tensor | None, high: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Softplus does not separate into a positive's part and a negative's, so every triplet is visited."""
    loss, active, positive_slopes = (torch.empty_like(positives) for _ in range(3))
    if block.slopes is not None:
        block.slopes.zero_()
    for places, mined in negatives.masks(low, high):
        terms, slope = triplet_term(negatives.distances - positives[:, places, None], block.margin, soft=True)
        loss[:, places], active[:, places] = terms.mul_(mined).sum(2), xp.above(terms, 0.0).sum(2)
        if block.slopes is not None:
            positive_slopes[:, places] = slope.mul_(mined).sum(2)
            block.slopes.sub_(slope.sum(1))
    return loss.sum(1, keepdim=True), active.sum(1, keepdim=True), positive_slopes


def _listed_terms(
    block: TripletBlock, *, positives: Tensor, negatives: Tensor, vacant: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Triplets given as [T, P] distances. Also returns the [T, 2P] slopes: the positives', then the negatives'."""
    plan, gap = block.plan, (negatives - positives).masked_fill_(vacant, math.inf)
    terms, slope = triplet_term(gap, block.margin, soft=plan.soft)
    if block.kinds is not None:
        block.kinds[:] = (torch.stack(triplet_kinds(gap, block.margin)) & ~vacant).sum(2)
    count = (terms > 0 if plan.active else ~vacant).sum(1, keepdim=True, dtype=terms.dtype)
    slopes = per_difference(plan, torch.cat([slope, -slope], 1), torch.cat([positives, negatives], 1))
    return terms.sum(1, keepdim=True), count, slopes


def nearest_semihard(block: TripletBlock) -> tuple[Tensor, Tensor]:
    distances, mask = block.distances, block.mask
    positives = distances.gather(1, mask.index)
    farthest = argmin(mask.keep_negatives(-distances, FAR))
    nearest = _negatives(block).first_above(positives)
    found = distances.gather(1, nearest)
    index = torch.where((found > positives) & (found < FAR), nearest, farthest)
    vacant = mask.vacant | (mask.negative_count == 0)
    loss, count, slopes = _listed_terms(block, positives=positives, negatives=distances.gather(1, index), vacant=vacant)
    if block.slopes is not None:
        refs = torch.cat([mask.index, index], 1)
        if on_host(refs):
            block.slopes.zero_().scatter_add_(1, refs, slopes)
        else:  # sorts, where scatter_add_ uses atomics
            rows = torch.arange(len(refs), device=refs.device)[:, None]
            block.slopes.zero_().index_put_((rows, refs), slopes, accumulate=True)
    return loss, count


def batch_hard(block: TripletBlock, *, hardest: Tensor) -> tuple[Tensor, Tensor]:
    """Fills the [T, 2] `hardest` with each anchor's positive and negative."""
    distances, mask = block.distances, block.mask
    positives = distances.gather(1, mask.index).masked_fill_(mask.vacant, -1.0)
    place, nearest = argmin(-positives), argmin(mask.keep_negatives(distances, FAR))
    torch.cat([mask.index.gather(1, place), nearest], 1, out=hardest)
    loss, count, slopes = _listed_terms(
        block,
        positives=positives.gather(1, place),
        negatives=distances.gather(1, nearest),
        vacant=mask.positive_count * mask.negative_count == 0,
    )
    if block.slopes is not None:
        block.slopes[:] = slopes
    return loss, count
