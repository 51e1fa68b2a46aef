"""A block of anchors under a loss that pools its positives and its negatives."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastloss.checks import Number
from fastloss.fallback.pair_masks import Pairs
from fastloss.fallback.pair_measure import per_difference
from fastloss.fallback.primitives import as_tensor
from fastloss.formulas import FORMULAS, xp
from fastloss.formulas.geometry import LOG2_E
from fastloss.plans import LOWEST, PairPlan


def _log_sum_exp(terms: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the sums of the exponentials, which replace the terms."""
    top = terms.amax(1, keepdim=True)
    sums = terms.sub_(top).mul_(LOG2_E).exp2_().sum(1, keepdim=True)
    return sums.log().add_(top), sums


def _active(terms: Tensor) -> Tensor:
    return xp.above(terms, 0.0).sum(1, keepdim=True)


def pool(
    plan: PairPlan, values: Tensor, pairs: Pairs, numbers: Sequence[Number], slopes: Tensor | None
) -> Sequence[Tensor]:
    """The anchors' four [T, 1] terms. Fills `slopes`, if given, with each pair's."""
    *options, epsilon = numbers
    own, absent = values.gather(1, pairs.index), pairs.absent
    positive_count, negative_count = pairs.positive_count, pairs.negative_count

    terms, slope = FORMULAS[plan.negative](values, *options)
    terms = terms.clone() if terms is values else terms  # both are overwritten
    if plan.filtered:
        floor = own.masked_fill(absent, math.inf).amin(1, keepdim=True).clamp_(max=plan.least_positive) - epsilon
        absent = absent | (own >= pairs.exclude(values, -math.inf).amax(1, keepdim=True) + epsilon)
        terms.add_(torch.le(values, floor, out=values), alpha=LOWEST)
    if plan.soft_negatives:
        negatives, sums = _log_sum_exp(pairs.exclude(terms, LOWEST))
    else:
        negatives = pairs.exclude(terms, 0.0).sum(1, keepdim=True)
        negative_count = _active(terms) if plan.active else negative_count

    own_terms, own_slope, d_rivals = FORMULAS[plan.positive](own, negatives, *options)
    own_terms = own_terms.masked_fill(absent, LOWEST if plan.soft_positives else 0.0)
    if plan.soft_positives:
        positives, own_sums = _log_sum_exp(own_terms)
    else:
        positives = own_terms.sum(1, keepdim=True)
        positive_count = _active(own_terms) if plan.active else positive_count

    *results, d_positives, d_negatives = FORMULAS[plan.combine](
        positives, negatives, positive_count, negative_count, *options
    )
    if plan.active and plan.soft_positives:
        results[2] = results[3] = _active(results[0] + results[1])
    if slopes is None:
        return results

    weights = own_terms.mul_(d_positives / own_sums) if plan.soft_positives else d_positives
    if isinstance(d_rivals, Tensor):
        d_negatives = d_negatives + (weights * d_rivals).masked_fill_(absent, 0.0).sum(1, keepdim=True)
    if not plan.soft_negatives:
        pairs.exclude(torch.mul(as_tensor(slope, values).expand_as(values), d_negatives, out=slopes), 0.0)
    elif isinstance(slope, Tensor):
        torch.mul(terms.mul_(slope), d_negatives / sums, out=slopes)
    else:
        torch.mul(terms, d_negatives * slope / sums, out=slopes)
    per_difference(
        plan, slopes.scatter_add_(1, pairs.index, torch.where(absent, 0.0, weights * as_tensor(own_slope, own))), values
    )
    return results
