"""A triplet's term and its kind, from gap = dist(anchor, negative) - dist(anchor, positive)."""

from torch import Tensor

from fastloss.formulas import xp


def triplet_term(gap: Tensor, margin: Tensor, soft: bool) -> tuple[Tensor, Tensor]:
    """The term, and its slope in the positive's distance."""
    if soft:
        term, slope = xp.softplus(margin - gap), xp.sigmoid(margin - gap)
    else:
        term = xp.maximum(margin - gap, 0.0)
        slope = xp.above(term, 0.0)
    return term, slope


def triplet_kinds(gap: Tensor, margin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether a triplet is easy, semi-hard or hard."""
    return (gap > 0.0) & (gap >= margin), (gap > 0.0) & (gap < margin), gap <= 0.0
