"""A block of anchors' triplets. Each routine returns the anchors' losses and divisors, [T, 1] each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.checks import Number
from fastloss.fallback.negatives import Ranked, Scanned
from fastloss.fallback.pair_masks import Pairs
from fastloss.fallback.pair_measure import FAR, per_difference
from fastloss.fallback.primitives import first_minimum, on_host
from fastloss.formulas import xp
from fastloss.formulas.pairs import triplet_kinds, triplet_term
from fastloss.plans import PairPlan

_MOST_SCANS = 12  # positives; past this, sorting the negatives costs less


class Block(NamedTuple):
    plan: PairPlan
    distances: Tensor  # [T, M]; overwritten
    pairs: Pairs
    numbers: Sequence[Number]
    elements: int  # how large a temporary may be
    kinds: Tensor | None  # [3, T], to fill
    slopes: Tensor | None  # [T, M], to fill; [T, 2] for batch-hard


def _negatives(block: Block) -> Scanned | Ranked:
    distances = block.pairs.exclude(block.distances, FAR)
    return Scanned(distances, block.elements) if block.pairs.index.shape[1] <= _MOST_SCANS else Ranked(distances)


def _is(number: Number, value: float) -> bool:
    return not isinstance(number, Tensor) and number == value


def window(block: Block) -> tuple[Tensor, Tensor]:
    """Every triplet whose gap is between two bounds."""
    plan, distances, pairs, (margin, lower, upper, _) = block[:4]
    own = distances.gather(1, pairs.index).masked_fill_(pairs.absent, 0.0)
    negatives = Scanned(pairs.exclude(distances, FAR), block.elements) if plan.soft else _negatives(block)

    def bound(gap: Number, strict: bool = False) -> Tensor:
        """The largest distance of a negative whose gap is at most, or with `strict` less than, this."""
        limit = (own + gap).clamp_(max=FAR / 2).masked_fill_(pairs.absent, -1.0)
        return limit.nextafter_(own.new_full((), -math.inf)) if strict else limit

    low = None if _is(lower, -math.inf) else bound(lower)
    high = bound(upper, plan.open_window).clamp_(min=low) if low is not None else bound(upper, plan.open_window)
    inside_margin = high if plan.open_window else bound(margin, strict=True).clamp_(low, high)
    if plan.soft:
        assert isinstance(negatives, Scanned)
        loss, active, own_slopes = _soft_terms(negatives, own, low, high, margin, block.slopes)
    else:  # the hinge is linear where it is active, so counts are enough
        slopes = torch.empty_like(distances) if block.slopes is None else block.slopes
        own_slopes = negatives.between(low, inside_margin, slopes)
        loss = (xp.row_dot(own_slopes, own + margin) + xp.row_dot(slopes, distances)).clamp_(min=0.0)
        active = own_slopes.sum(1, keepdim=True)

    if plan.active or plan.reduction == "none":
        count = active
    elif low is None and _is(upper, math.inf):
        count = pairs.positive_count * pairs.negative_count
    elif not plan.soft and on_host(high) and torch.equal(high, inside_margin):
        count = active
    else:
        count = negatives.between(low, high).sum(1, keepdim=True)
    if block.kinds is not None:
        hard = bound(0.0).clamp_(low, high)
        limits = (high, torch.maximum(inside_margin, hard), hard)
        mined, not_easy, hard = (negatives.between(low, limit).long().sum(1) for limit in limits)
        torch.stack([mined - not_easy, not_easy - hard, hard], out=block.kinds)
    if block.slopes is not None:
        per_difference(plan, block.slopes, distances).scatter_add_(
            1, pairs.index, per_difference(plan, own_slopes, own)
        )
    return loss, count


def _soft_terms(
    negatives: Scanned, own: Tensor, low: Tensor | None, high: Tensor, margin: Number, slopes: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Softplus does not separate into a positive's part and a negative's, so every triplet is visited."""
    loss, active, own_slopes = (torch.empty_like(own) for _ in range(3))
    if slopes is not None:
        slopes.zero_()
    for places, mask in negatives.masks(low, high):
        terms, slope = triplet_term(negatives.distances - own[:, places, None], margin, True)  # type: ignore[arg-type]
        loss[:, places], active[:, places] = terms.mul_(mask).sum(2), xp.above(terms, 0.0).sum(2)
        if slopes is not None:
            own_slopes[:, places] = slope.mul_(mask).sum(2)
            slopes.sub_(slope.sum(1))
    return loss.sum(1, keepdim=True), active.sum(1, keepdim=True), own_slopes


def _chosen(block: Block, own: Tensor, other: Tensor, absent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Triplets given as [T, K] distances. Also returns the [T, 2K] slopes: the positives', then the negatives'."""
    plan, margin = block.plan, block.numbers[0]
    gap = (other - own).masked_fill_(absent, math.inf)
    terms, slope = triplet_term(gap, margin, plan.soft)  # type: ignore[arg-type]
    if block.kinds is not None:
        torch.sum(torch.stack(triplet_kinds(gap, margin)) & ~absent, 2, out=block.kinds)  # type: ignore[arg-type]
    count = (terms > 0 if plan.active else ~absent).sum(1, keepdim=True, dtype=terms.dtype)
    slopes = per_difference(plan, torch.cat([slope, -slope], 1), torch.cat([own, other], 1))
    return terms.sum(1, keepdim=True), count, slopes


def nearest_semihard(block: Block) -> tuple[Tensor, Tensor]:
    distances, pairs = block.distances, block.pairs
    own = distances.gather(1, pairs.index)
    farthest = first_minimum(pairs.exclude(distances.neg(), FAR))
    nearest, found = _negatives(block).first_above(own)
    index = torch.where(found, nearest, farthest)
    loss, count, slopes = _chosen(block, own, distances.gather(1, index), pairs.absent | (pairs.negative_count == 0))
    if block.slopes is not None:
        refs = torch.cat([pairs.index, index], 1)
        if on_host(refs):
            block.slopes.zero_().scatter_add_(1, refs, slopes)
        else:  # sorts, where scatter_add_ uses atomics
            rows = torch.arange(len(refs), device=refs.device)[:, None]
            block.slopes.zero_().index_put_((rows, refs), slopes, accumulate=True)
    return loss, count


def batch_hard(block: Block, picks: Tensor) -> tuple[Tensor, Tensor]:
    """Fills the [T, 2] `picks` with each anchor's positive and negative."""
    distances, pairs = block.distances, block.pairs
    own = distances.gather(1, pairs.index).masked_fill_(pairs.absent, -1.0)
    farthest, place = own.max(1, keepdim=True)
    nearest = first_minimum(pairs.exclude(distances, FAR))
    torch.cat([pairs.index.gather(1, place), nearest], 1, out=picks)
    absent = pairs.positive_count * pairs.negative_count == 0
    loss, count, slopes = _chosen(block, farthest, distances.gather(1, nearest), absent)
    if block.slopes is not None:
        block.slopes.copy_(slopes)
    return loss, count
