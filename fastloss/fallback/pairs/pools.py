"""A block of anchors under a loss that reduces each one's positives, and its negatives, to one number."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastloss.core.plans import LOWEST, PairPlan
from fastloss.fallback.common import own_copy
from fastloss.fallback.pairs.masks import PairMask
from fastloss.fallback.pairs.scores import per_difference
from fastloss.formulas import xp
from fastloss.formulas.geometry import LOG2_E


def weighs_late(plan: PairPlan) -> bool:
    """Whether one number an anchor cannot turn kept slopes into the gradients. The scores are then kept instead."""
    return plan.reduction == "pools" or plan.learned > 0


def _log_sum_exp(terms: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the sums of the exponentials, which replace the terms."""
    top = terms.amax(1, keepdim=True).clamp_(min=LOWEST)
    sums = terms.sub_(top).mul_(LOG2_E).exp2_().sum(1, keepdim=True).clamp_(min=1.0)
    return sums.log() + top, sums


def _count_active(terms: Tensor) -> Tensor:
    return xp.above(terms, 0.0).sum(1, keepdim=True)


class PooledBlock:
    """[T, M] scores through the formulas. `parts` and `counts` are two [T, 1] tensors each."""

    def __init__(
        self, plan: PairPlan, scores: Tensor, mask: PairMask, *, numbers: Sequence[Tensor], epsilon: Tensor
    ) -> None:
        self.plan, self.scores, self.mask, formulas = plan, scores, mask, plan.formulas
        self._keep_negatives = mask.drop_unpaired if plan.overlap else mask.keep_negatives
        positive_scores, self._vacant = scores.gather(1, mask.index), mask.vacant
        positive_count = mask.positive_count
        negative_count = mask.negative_count + positive_count if plan.overlap else mask.negative_count

        terms, *self._negative_slopes = formulas.negative(scores, numbers)
        self._negative_terms = terms = own_copy(terms, scores, *self._negative_slopes)
        if plan.filtered:
            least_positive = positive_scores.masked_fill(mask.vacant, math.inf).amin(1, keepdim=True)
            most_negative = mask.keep_negatives(scores, -math.inf).amax(1, keepdim=True)
            self._vacant = mask.vacant | (positive_scores >= most_negative + epsilon)
            terms.add_(scores.le_(least_positive.clamp_(max=plan.least_positive) - epsilon), alpha=LOWEST)
        if plan.lse_negatives:
            negatives, self._negative_sums = _log_sum_exp(self._keep_negatives(terms, LOWEST))
        else:
            negatives = self._keep_negatives(terms, 0.0).sum(1, keepdim=True)
            negative_count = _count_active(terms) if plan.active else negative_count

        terms, *self._positive_slopes = formulas.positive(positive_scores, negatives, numbers)
        self._positive_terms = terms = torch.where(self._vacant, LOWEST if plan.lse_positives else 0.0, terms)
        if plan.lse_positives:
            positives, self._positive_sums = _log_sum_exp(terms)
        else:
            positives = terms.sum(1, keepdim=True)
            positive_count = _count_active(terms) if plan.active else positive_count

        first, second, first_count, second_count, self._d_positives, self._d_negatives = formulas.combine(
            positives, negatives, positive_count, negative_count, numbers
        )
        if plan.active and plan.lse_positives:
            first_count = second_count = _count_active(first + second)
        self.parts, self.counts = [first, second], [first_count, second_count]

    def fill_slopes(self, slopes: Tensor, *, upstream: Tensor | None = None, d_learned: Tensor | None = None) -> None:
        """Once only. `upstream` is the [2, T, 1] gradient of the parts, 1 by default, and `d_learned` is [L, T]."""
        plan, (first, second) = self.plan, (1.0, 1.0) if upstream is None else upstream
        positive_slope, slope_in_negatives, *learned_by_positives = self._positive_slopes
        negative_slope, *learned_by_negatives = self._negative_slopes

        d_positive_terms, d_negative_terms = self._d_positives * first, self._d_negatives * second
        if plan.lse_positives:
            d_positive_terms = self._positive_terms * (d_positive_terms / self._positive_sums)

        def of_positives(slope: Tensor | float) -> Tensor:
            return torch.where(self._vacant, slopes.new_zeros(()), d_positive_terms * slope)

        if isinstance(slope_in_negatives, Tensor) or slope_in_negatives:
            d_negative_terms = d_negative_terms + of_positives(slope_in_negatives).sum(1, keepdim=True)
        if plan.lse_negatives:
            d_negative_terms = self._negative_terms.mul_(d_negative_terms / self._negative_sums)
        elif not isinstance(d_negative_terms, Tensor):
            d_negative_terms = slopes.new_full((), d_negative_terms)

        def of_negatives(slope: Tensor | float) -> Tensor:
            return self._keep_negatives(torch.mul(d_negative_terms.expand_as(slopes), slope, out=slopes), 0.0)

        if d_learned is not None:
            for k, out in enumerate(d_learned):
                out[:] = of_positives(learned_by_positives[k]).sum(1) + of_negatives(learned_by_negatives[k]).sum(1)
        of_negatives(negative_slope).scatter_add_(1, self.mask.index, of_positives(positive_slope))
        per_difference(plan, slopes, self.scores)
