"""Losses over the pairs and triplets of a batch.

All take x [B, D] and labels [B]. With `refs` [M, D] and `ref_labels` each row is compared with those
instead, and with `process_group` with every rank's; docs/pairs.md has the shared options.
"""

from typing import cast

from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import FINITE, NON_NEGATIVE, POSITIVE, Labels, Number, Rule
from fastloss.distributed.exchange import Group
from fastloss.formulas import pairs
from fastloss.formulas.tracing import Pool
from fastloss.losses.comparison import Pooled, Refs, TripletResult, Triplets, compare

MINING = ("all", "hard", "semihard", "batch_hard", "nearest_semihard")
DISTANCES = ("squared", "euclidean", "cosine")
TRIPLET_REDUCTIONS = (*checks.REDUCTIONS, "mean_active")
_SEMIHARD_MARGIN = Rule(
    "positive and finite, or mining='semihard' could mine nothing; for a soft margin of 0 use mining='batch_hard'",
    POSITIVE.holds,
)


def _pooled(x: Tensor, labels: Labels, loss: Pooled, reduction: str, ignore_index: int, refs: Refs) -> Tensor:
    checks.choice("reduction", reduction, checks.REDUCTIONS)
    return cast(Tensor, compare(x, labels, loss, reduction, ignore_index, refs))


def contrastive(
    x: Tensor,
    labels: Labels,
    *,
    margin: Number = 1.0,
    normalize: bool = True,
    reduction: str = "mean",
    ignore_index: int = -100,
    refs: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_index: Labels | None = None,
    process_group: "Group | None" = None,
) -> Tensor:
    """d^2 / 2 for a positive pair and max(margin - d, 0)^2 / 2 for a negative, averaged over ordered pairs."""
    checks.embeddings("x", x)
    loss = Pooled(
        positives=Pool(pairs.contrastive_positive, "sum"),
        negatives=Pool(pairs.contrastive_negative, "sum"),
        combine=pairs.over_all_pairs,
        numbers={"margin": checks.number("margin", margin, x, NON_NEGATIVE)},
        measure="euclidean",
        normalize=checks.flag("normalize", normalize),
        symmetric=True,
    )
    return _pooled(x, labels, loss, reduction, ignore_index, Refs(refs, ref_labels, self_index, process_group))


def triplet(
    x: Tensor,
    labels: Labels,
    *,
    margin: Number = 0.2,
    mining: str = "semihard",
    distance: str = "squared",
    soft: bool = False,
    normalize: bool = True,
    reduction: str = "mean",
    ignore_index: int = -100,
    return_stats: bool = False,
    refs: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_index: Labels | None = None,
    process_group: "Group | None" = None,
) -> TripletResult:
    """max(margin - gap, 0) with gap = dist(anchor, negative) - dist(anchor, positive), over the mined triplets."""
    checks.embeddings("x", x)
    checks.choice("mining", mining, MINING)
    checks.choice("distance", distance, DISTANCES)
    checks.choice("reduction", reduction, TRIPLET_REDUCTIONS)
    loss = Triplets(
        checks.number("margin", margin, x, _SEMIHARD_MARGIN if mining == "semihard" else FINITE),
        mining if mining in ("batch_hard", "nearest_semihard") else "window",
        distance,
        checks.flag("normalize", normalize),
        checks.flag("soft", soft),
        lower=0.0 if mining == "semihard" else -float("inf"),
        upper={"semihard": None, "hard": 0.0}.get(mining, float("inf")),
        stats=checks.flag("return_stats", return_stats),
    )
    return compare(x, labels, loss, reduction, ignore_index, Refs(refs, ref_labels, self_index, process_group))


def npair(
    x: Tensor,
    labels: Labels,
    *,
    scale: Number = 1.0,
    normalize: bool = False,
    reduction: str = "mean",
    ignore_index: int = -100,
    refs: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_index: Labels | None = None,
    process_group: "Group | None" = None,
) -> Tensor:
    """log(1 + sum_n exp(scale (s_an - s_ap))), averaged over ordered positive pairs."""
    checks.embeddings("x", x)
    loss = Pooled(
        positives=Pool(pairs.npair_positive, "sum"),
        negatives=Pool(pairs.npair_negative, "logsumexp"),
        combine=pairs.over_positives,
        numbers={"scale": checks.number("scale", scale, x, POSITIVE, learnable=True)},
        normalize=checks.flag("normalize", normalize),
    )
    return _pooled(x, labels, loss, reduction, ignore_index, Refs(refs, ref_labels, self_index, process_group))


def multi_similarity(
    x: Tensor,
    labels: Labels,
    *,
    alpha: Number = 2.0,
    beta: Number = 50.0,
    base: Number = 0.5,
    epsilon: Number | None = 0.1,
    reduction: str = "mean",
    ignore_index: int = -100,
    refs: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_index: Labels | None = None,
    process_group: "Group | None" = None,
) -> Tensor:
    """Multi-similarity, on the pairs within `epsilon` of the hardest of the other kind. None keeps all."""
    checks.embeddings("x", x)
    loss = multi_similarity_terms(x, alpha, beta, base, epsilon)
    return _pooled(x, labels, loss, reduction, ignore_index, Refs(refs, ref_labels, self_index, process_group))


def multi_similarity_terms(x: Tensor, alpha: Number, beta: Number, base: Number, epsilon: Number | None) -> Pooled:
    return Pooled(
        positives=Pool(pairs.multi_similarity_positive, "logsumexp"),
        negatives=Pool(pairs.multi_similarity_negative, "logsumexp"),
        combine=pairs.multi_similarity_anchor,
        numbers={
            "alpha": checks.number("alpha", alpha, x, POSITIVE),
            "beta": checks.number("beta", beta, x, POSITIVE),
            "base": checks.number("base", base, x, FINITE),
        },
        epsilon=None if epsilon is None else checks.number("epsilon", epsilon, x, FINITE),
    )


def circle(
    x: Tensor,
    labels: Labels,
    *,
    margin: Number = 0.4,
    gamma: Number = 80.0,
    reduction: str = "mean",
    ignore_index: int = -100,
    refs: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_index: Labels | None = None,
    process_group: "Group | None" = None,
) -> Tensor:
    """Circle loss, averaged over the anchors that have a positive and a negative."""
    checks.embeddings("x", x)
    loss = circle_terms(x, margin, gamma)
    return _pooled(x, labels, loss, reduction, ignore_index, Refs(refs, ref_labels, self_index, process_group))


def circle_terms(x: Tensor, margin: Number, gamma: Number) -> Pooled:
    return Pooled(
        positives=Pool(pairs.circle_positive, "logsumexp"),
        negatives=Pool(pairs.circle_negative, "logsumexp"),
        combine=pairs.circle_anchor,
        numbers={
            "margin": checks.number("margin", margin, x, FINITE),
            "gamma": checks.number("gamma", gamma, x, POSITIVE),
        },
    )
