"""A block of anchors under a loss that pools its positives and its negatives."""

import math
from collections.abc import Sequence

from fastloss.checks import Number
from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.pair_masks import Pairs
from fastloss.fallback.pair_measure import per_difference
from fastloss.formulas import FORMULAS
from fastloss.formulas.geometry import LOG2_E
from fastloss.plans import LOWEST, PairPlan


def _log_sum_exp(terms: Array) -> tuple[Array, Array]:
    """Also returns the sums of the exponentials, which replace the terms."""
    top = xp.amax(terms, 1)
    terms -= top
    terms *= LOG2_E
    sums = xp.sum(xp.exp2(terms, out=terms), 1)
    return xp.log(sums) + top, sums


def _active(terms: Array) -> Array:
    return xp.sum(xp.above(terms, 0.0), 1)


def _is_number(slope: Array) -> bool:
    return isinstance(slope, (float, int))


def pool(plan: PairPlan, values: Array, pairs: Pairs, numbers: Sequence[Number], slopes: Array) -> Sequence[Array]:
    """The anchors' four [T, 1] terms. Fills `slopes`, if given, with each pair's."""
    *options, epsilon = numbers
    own, absent = xp.gather(values, pairs.index), pairs.absent
    positive_count, negative_count = pairs.positive_count, pairs.negative_count

    terms, slope = FORMULAS[plan.negative](values, *options)
    terms = xp.copy(terms) if terms is values else terms  # both are overwritten
    if plan.filtered:
        floor = xp.minimum(xp.amin(xp.where(absent, math.inf, own), 1), plan.least_positive) - epsilon
        absent = absent | (own >= xp.amax(pairs.exclude(values, -math.inf), 1) + epsilon)
        xp.add_product(terms, xp.at_most(values, floor, out=values), LOWEST, out=terms)
    if plan.soft_negatives:
        negatives, sums = _log_sum_exp(pairs.exclude(terms, LOWEST))
    else:
        negatives = xp.sum(pairs.exclude(terms, 0.0), 1)
        negative_count = _active(terms) if plan.active else negative_count

    own_terms, own_slope, d_rivals = FORMULAS[plan.positive](own, negatives, *options)
    own_terms = xp.where(absent, LOWEST if plan.soft_positives else 0.0, own_terms)
    if plan.soft_positives:
        positives, own_sums = _log_sum_exp(own_terms)
    else:
        positives = xp.sum(own_terms, 1)
        positive_count = _active(own_terms) if plan.active else positive_count

    *results, d_positives, d_negatives = FORMULAS[plan.combine](
        positives, negatives, positive_count, negative_count, *options
    )
    if plan.active and plan.soft_positives:
        results[2] = results[3] = _active(results[0] + results[1])
    if slopes is None:
        return results

    weights = own_terms * (d_positives / own_sums) if plan.soft_positives else d_positives
    if not _is_number(d_rivals):
        d_negatives = d_negatives + xp.sum(xp.fill(weights * d_rivals, absent, 0.0), 1)
    if plan.soft_negatives and _is_number(slope):
        xp.multiply(terms, d_negatives * slope / sums, out=slopes)
    elif plan.soft_negatives:
        xp.multiply(xp.multiply(terms, slope, out=terms), d_negatives / sums, out=slopes)
    elif _is_number(slope) or slope.shape != slopes.shape:
        slopes[:] = slope * d_negatives
    else:
        xp.multiply(slope, d_negatives, out=slopes)
    if not plan.soft_negatives:
        pairs.exclude(slopes, 0.0)
    own_slopes = xp.empty_like(own)
    own_slopes[:] = weights * own_slope
    per_difference(plan, xp.scatter_add(slopes, pairs.index, xp.fill(own_slopes, absent, 0.0)), values)
    return results
