"""A block of anchors under a loss that reduces each one's positives, and its negatives, to one number."""

import math

import torch
from torch import Tensor

from fastloss.fallback.pairs.masks import PairMask
from fastloss.fallback.pairs.scores import per_difference
from fastloss.formulas import FORMULAS, xp
from fastloss.formulas.geometry import LOG2_E
from fastloss.plans import LOWEST, PairPlan


def _log_sum_exp(terms: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the sums of the exponentials, which replace the terms."""
    top = terms.amax(1, keepdim=True)
    sums = terms.sub_(top).mul_(LOG2_E).exp2_().sum(1, keepdim=True)
    return sums.log() + top, sums


def _count_active(terms: Tensor) -> Tensor:
    return xp.above(terms, 0.0).sum(1, keepdim=True)


def pool(plan: PairPlan, scores: Tensor, mask: PairMask, *, numbers: Tensor, slopes: Tensor | None) -> list[Tensor]:
    """Each anchor's two parts of the loss and what they add to their divisors, all [T, 1]. Fills `slopes`."""
    *options, epsilon = numbers
    positive_scores, vacant = scores.gather(1, mask.index), mask.vacant
    positive_count, negative_count = mask.positive_count, mask.negative_count

    negative_terms, negative_slope = FORMULAS[plan.negative](scores, *options)
    if negative_terms is scores:  # both are overwritten
        negative_terms = scores.clone()
    if plan.filtered:
        least_positive = positive_scores.masked_fill(vacant, math.inf).amin(1, keepdim=True)
        most_negative = mask.keep_negatives(scores, -math.inf).amax(1, keepdim=True)
        vacant = vacant | (positive_scores >= most_negative + epsilon)
        negative_terms.add_(scores.le_(least_positive.clamp_(max=plan.least_positive) - epsilon), alpha=LOWEST)
    if plan.soft_negatives:
        negatives, negative_sums = _log_sum_exp(mask.keep_negatives(negative_terms, LOWEST))
    else:
        negatives = mask.keep_negatives(negative_terms, 0.0).sum(1, keepdim=True)
        negative_count = _count_active(negative_terms) if plan.active else negative_count

    positive_terms, positive_slope, slope_in_negatives = FORMULAS[plan.positive](positive_scores, negatives, *options)
    positive_terms = torch.where(vacant, LOWEST if plan.soft_positives else 0.0, positive_terms)
    if plan.soft_positives:
        positives, positive_sums = _log_sum_exp(positive_terms)
    else:
        positives = positive_terms.sum(1, keepdim=True)
        positive_count = _count_active(positive_terms) if plan.active else positive_count

    first, second, first_count, second_count, d_positives, d_negatives = FORMULAS[plan.combine](
        positives, negatives, positive_count, negative_count, *options
    )
    if plan.active and plan.soft_positives:
        first_count = second_count = _count_active(first + second)
    if slopes is None:
        return [first, second, first_count, second_count]

    d_positive_terms = positive_terms * (d_positives / positive_sums) if plan.soft_positives else d_positives
    if isinstance(slope_in_negatives, Tensor) or slope_in_negatives:
        d_negatives = d_negatives + torch.where(vacant, 0.0, d_positive_terms * slope_in_negatives).sum(1, keepdim=True)
    if plan.soft_negatives:
        torch.mul(negative_terms.mul_(negative_slope), d_negatives / negative_sums, out=slopes)
    else:
        mask.keep_negatives(slopes.copy_(negative_slope * d_negatives), 0.0)
    positive_slopes = torch.where(vacant, scores.new_zeros(()), d_positive_terms * positive_slope)
    per_difference(plan, slopes.scatter_add_(1, mask.index, positive_slopes), scores)
    return [first, second, first_count, second_count]
