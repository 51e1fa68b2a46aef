"""Losses on tuples that are already formed, row by row. They never mine, and they average over rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import FINITE, NON_NEGATIVE, Number
from fastloss.formulas import xp
from fastloss.formulas.geometry import deficit, divisor
from fastloss.formulas.pairs import contrastive_negative, contrastive_positive
from fastloss.formulas.triplets import triplet_term
from fastloss.losses import pairs

__all__ = ["contrastive", "npair", "triplet"]


def _check_rows(**tensors: Tensor) -> None:
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        checks.rows_like(name, tensor, first_name, first)


def _distances(rows: list[Tensor], distance: str, normalize: bool) -> Tensor:
    """[len(rows) - 1, B], from the first tensor's rows to each other's, by direct differences."""
    exact = torch.float64 if any(part.dtype == torch.float64 for part in rows) else torch.float32
    vectors = torch.stack([part.to(exact) for part in rows])
    if normalize or distance == "cosine":
        norms = xp.row_norm(vectors)
        vectors = vectors / divisor(norms)
    first, others = vectors.split([1, len(rows) - 1])
    lengths = xp.row_norm(others - first)
    lengths = lengths + lengths.detach() * 0.0  # an infinite row makes the loss NaN, as everywhere
    if distance == "cosine":
        return (0.5 * lengths.square() + deficit(norms[1:]) + deficit(norms[:1]))[..., 0]
    return (lengths.square() if distance == "squared" else lengths)[..., 0]


def _reduce(terms: Tensor, reduction: str) -> Tensor:
    if reduction == "mean_active":
        return terms.sum() / (terms > 0).sum().clamp(min=1)
    return terms if reduction == "none" else terms.mean() if reduction == "mean" and terms.shape[0] else terms.sum()


def contrastive(
    a: Tensor,
    b: Tensor,
    same: Tensor | Sequence[bool] | np.ndarray,
    *,
    margin: Number = 1.0,
    normalize: bool = True,
    reduction: str = "mean",
) -> Tensor:
    """Contrastive loss (Hadsell et al., CVPR 2006) of pairs that are already formed.

    With d the Euclidean distance from a[i] to b[i], a row adds d^2 / 2 if `same[i]`, and else max(margin - d, 0)^2 / 2.

    Args:
        a, b: [B, D] each.
        same: [B] booleans, or 0 and 1.
        margin: The distance past which a pair that differs adds nothing.
        normalize: Whether the rows are normalised first.
        reduction: "mean" over the rows, "sum" or "none".

    Example:
        >>> a, b = torch.randn(2, 4, 64)
        >>> loss = fastloss.paired.contrastive(a, b, [True, False, False, True])
    """
    _check_rows(a=a, b=b)
    checks.choice("reduction", reduction, checks.REDUCTIONS)
    same = same if isinstance(same, Tensor) else torch.tensor(np.asarray(same).copy(), device=a.device)
    if same.dtype != torch.bool:
        checks.require((same == 0) | (same == 1), "same must hold booleans, or 0 and 1")
    same = checks.labels("same", same.to(torch.uint8), a).bool()
    margin = checks.number("margin", margin, a, NON_NEGATIVE)
    d = _distances([a, b], "euclidean", checks.flag("normalize", normalize))[0]
    (if_same, _), (if_different, _) = contrastive_positive.function(d), contrastive_negative.function(d, margin)
    return _reduce(torch.where(same, if_same, if_different), reduction)


def triplet(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    margin: Number = 0.2,
    distance: str = "squared",
    soft: bool = False,
    normalize: bool = True,
    reduction: str = "mean",
) -> Tensor:
    """Triplet loss (Schroff et al., FaceNet, CVPR 2015) of triplets that are already formed.

    A row adds max(margin - gap, 0), where gap = dist(anchor, negative) - dist(anchor, positive).

    Args:
        anchor, positive, negative: [B, D] each.
        margin: The gap past which a row adds nothing.
        distance: "squared", "euclidean" or "cosine" (1 - cos).
        soft: Whether a row adds softplus(margin - gap) instead.
        normalize: Whether the rows are normalised first.
        reduction: "mean" over the rows, "mean_active" over those above 0, "sum" or "none".

    Example:
        >>> anchor, positive, negative = torch.randn(3, 8, 64)
        >>> loss = fastloss.paired.triplet(anchor, positive, negative)
    """
    _check_rows(anchor=anchor, positive=positive, negative=negative)
    checks.choice("distance", distance, pairs.DISTANCES)
    checks.choice("reduction", reduction, pairs.TRIPLET_REDUCTIONS)
    margin = checks.number("margin", margin, anchor, FINITE)
    near, far = _distances([anchor, positive, negative], distance, checks.flag("normalize", normalize))
    terms = triplet_term(far - near, margin, checks.flag("soft", soft))[0]  # type: ignore[arg-type]
    return _reduce(terms.relu(), reduction)  # autograd gives a clamp slope 1 at the margin itself, and relu 0


def npair(
    anchors: Tensor, positives: Tensor, *, scale: Number = 1.0, normalize: bool = False, reduction: str = "mean"
) -> Tensor:
    """N-pair loss (Sohn, NeurIPS 2016), in which the other rows' positives are each anchor's negatives.

    It is cross-entropy over scale * anchors @ positives.T, with row i's target in column i.

    Args:
        anchors, positives: [B, D] each.
        scale: What multiplies every dot product. A tensor gets a gradient.
        normalize: Whether the rows are normalised first.
        reduction: "mean" over the rows, "sum" or "none".

    Example:
        >>> anchors, positives = torch.randn(2, 8, 64)
        >>> loss = fastloss.paired.npair(anchors, positives)
    """
    _check_rows(anchors=anchors, positives=positives)
    rows = torch.arange(anchors.shape[0], device=anchors.device)
    options = {"scale": scale, "normalize": normalize, "reduction": reduction}
    return pairs.npair(anchors, rows, refs=positives, ref_labels=rows, **options)  # type: ignore[arg-type]
