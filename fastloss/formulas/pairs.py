"""The terms of the pair losses.

A pooled loss is three formulas, which share up to three numbers (a, b, c):

- `negative(v, a, b, c)`: a negative pair's term from its similarity or distance v, and the slope in v.
- `positive(v, rivals, a, b, c)`: the same for a positive pair, then the slope in `rivals`, which is
  the anchor's pooled negatives.
- `combine(positives, negatives, n_positive, n_negative, a, b, c)`: from the two pools to the
  anchor's loss in two parts, what each part adds to its divisor, and the slopes in the two pools.
  The positives' gradient is divided as the first part is, and the negatives' as the second.
"""

from torch import Tensor

from fastloss.formulas import formula, xp

Slope = Tensor | float
Negative = tuple[Tensor, Slope]
Positive = tuple[Tensor, Slope, Slope]
Combined = tuple[Tensor, Tensor, Tensor, Tensor, Slope, Slope]


@formula
def contrastive_positive(d: Tensor, rivals: Tensor, margin: Tensor, b: Tensor, c: Tensor) -> Positive:
    return 0.5 * d * d, d, 0.0


@formula
def contrastive_negative(d: Tensor, margin: Tensor, b: Tensor, c: Tensor) -> Negative:
    excess = xp.minimum(d - margin, 0.0)
    return 0.5 * excess * excess, excess


@formula
def over_all_pairs(
    positives: Tensor,
    negatives: Tensor,
    n_positive: Tensor,
    n_negative: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
) -> Combined:
    pairs = n_positive + n_negative
    return positives, negatives, pairs, pairs, 1.0, 1.0


@formula
def hinge_positive(d: Tensor, rivals: Tensor, near: Tensor, far: Tensor, c: Tensor) -> Positive:
    """The contrastive loss without its squares, and with a margin on each side."""
    return xp.maximum(d - near, 0.0), xp.above(d, near), 0.0


@formula
def hinge_negative(d: Tensor, near: Tensor, far: Tensor, c: Tensor) -> Negative:
    short = xp.maximum(far - d, 0.0)
    return short, -xp.above(short, 0.0)


@formula
def over_each_kind(
    positives: Tensor,
    negatives: Tensor,
    n_positive: Tensor,
    n_negative: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
) -> Combined:
    return positives, negatives, n_positive, n_negative, 1.0, 1.0


@formula
def npair_positive(s: Tensor, rivals: Tensor, scale: Tensor, b: Tensor, c: Tensor) -> Positive:
    behind = rivals - scale * s
    wrong = xp.sigmoid(behind)
    return xp.softplus(behind), -scale * wrong, wrong


@formula
def npair_negative(s: Tensor, scale: Tensor, b: Tensor, c: Tensor) -> Negative:
    return scale * s, scale


@formula
def over_positives(
    positives: Tensor,
    negatives: Tensor,
    n_positive: Tensor,
    n_negative: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
) -> Combined:
    return positives, xp.zeros_like(positives), n_positive, n_positive, 1.0, 0.0


@formula
def multi_similarity_positive(s: Tensor, rivals: Tensor, alpha: Tensor, beta: Tensor, base: Tensor) -> Positive:
    return alpha * (base - s), -alpha, 0.0


@formula
def multi_similarity_negative(s: Tensor, alpha: Tensor, beta: Tensor, base: Tensor) -> Negative:
    return beta * (s - base), beta


@formula
def multi_similarity_anchor(
    positives: Tensor,
    negatives: Tensor,
    n_positive: Tensor,
    n_negative: Tensor,
    alpha: Tensor,
    beta: Tensor,
    base: Tensor,
) -> Combined:
    one = xp.zeros_like(n_positive) + 1.0
    pull, push = xp.softplus(positives) / alpha, xp.softplus(negatives) / beta
    return pull, push, one, one, xp.sigmoid(positives) / alpha, xp.sigmoid(negatives) / beta


@formula
def circle_positive(s: Tensor, rivals: Tensor, margin: Tensor, gamma: Tensor, c: Tensor) -> Positive:
    weight = -gamma * xp.maximum(1.0 + margin - s, 0.0)  # carries no gradient
    return weight * (s - (1.0 - margin)), weight, 0.0


@formula
def circle_negative(s: Tensor, margin: Tensor, gamma: Tensor, c: Tensor) -> Negative:
    weight = gamma * xp.maximum(s + margin, 0.0)
    return weight * (s - margin), weight


@formula
def circle_anchor(
    positives: Tensor,
    negatives: Tensor,
    n_positive: Tensor,
    n_negative: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
) -> Combined:
    both = positives + negatives
    counted, slope = xp.above(n_positive * n_negative, 0.0), xp.sigmoid(both)
    return xp.softplus(both), xp.zeros_like(both), counted, counted, slope, slope


@formula
def proxy_positive(c: Tensor, rivals: Tensor, alpha: Tensor, margin: Tensor, unused: Tensor) -> Positive:
    return alpha * (margin - c), -alpha, 0.0


@formula
def proxy_negative(c: Tensor, alpha: Tensor, margin: Tensor, unused: Tensor) -> Negative:
    return alpha * (c + margin), alpha


@formula
def proxy_as_anchor(
    positives: Tensor,
    negatives: Tensor,
    n_positive: Tensor,
    n_negative: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
) -> Combined:
    in_batch, one = xp.above(n_positive, 0.0), xp.zeros_like(n_positive) + 1.0
    return xp.softplus(positives), xp.softplus(negatives), in_batch, one, xp.sigmoid(positives), xp.sigmoid(negatives)


@formula
def triplet_term(gap: Tensor, margin: Tensor, soft: bool) -> tuple[Tensor, Tensor]:
    """The term, and its slope in the positive's distance."""
    if soft:
        term, slope = xp.softplus(margin - gap), xp.sigmoid(margin - gap)
    else:
        term = xp.maximum(margin - gap, 0.0)
        slope = xp.above(term, 0.0)
    return term, slope


@formula
def triplet_kinds(gap: Tensor, margin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether a triplet is easy, semi-hard or hard."""
    return (gap > 0.0) & (gap >= margin), (gap > 0.0) & (gap < margin), gap <= 0.0
