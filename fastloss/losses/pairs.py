"""Losses over the pairs and triplets of a batch."""

from typing import Never, cast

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
    """Contrastive loss (Hadsell et al., CVPR 2006), over every pair of the batch.

    At Euclidean distance d, a positive pair adds d^2 / 2 and a negative pair max(margin - d, 0)^2 / 2. For pairs that
    are already formed, use `fastloss.paired.contrastive`.

    Args:
        x: [B, D] embeddings. Each row is an anchor.
        labels: [B] ids. An anchor's positives are the other rows with its id, and its negatives are the rest.
        margin: The distance past which a negative pair adds nothing.
        normalize: Whether the rows are normalised first.
        reduction: "mean" over the ordered pairs, "sum", or "none" for each anchor's sum.
        ignore_index: The label of rows and refs that take no part.
        refs, ref_labels: [M, D] rows and their [M] ids, with which to compare the anchors instead of with each other.
        self_index: [B], each anchor's own place in `refs`, which is left out, or -1.
        process_group: Compares this rank's anchors with every rank's rows, and returns the whole batch's loss.

    Example:
        >>> x, labels = torch.randn(32, 64), torch.arange(32) // 4
        >>> loss = fastloss.contrastive(x, labels)
    """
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
    *_formed: Never,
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
    """Triplet loss (Schroff et al., FaceNet, CVPR 2015), over the triplets that it mines from the batch.

    A triplet adds max(margin - gap, 0), where gap = dist(anchor, negative) - dist(anchor, positive). For triplets
    that are already formed, use `fastloss.paired.triplet`.

    Args:
        x: [B, D] embeddings. Each row is an anchor.
        labels: [B] ids. An anchor's positives are the other rows with its id, and its negatives are the rest.
        margin: The gap past which a triplet adds nothing.
        mining: "all"; "hard" (gap <= 0); "semihard" (0 < gap < margin); "batch_hard" (each anchor's farthest
            positive and nearest negative); or "nearest_semihard" (for each positive, the nearest negative with
            gap > 0, or else the farthest).
        distance: "squared", "euclidean" or "cosine" (1 - cos).
        soft: Whether a triplet adds softplus(margin - gap) instead.
        normalize: Whether the rows are normalised first.
        reduction: "mean" over the mined triplets, "mean_active" over those above 0, "sum", or "none" for each
            anchor's sum.
        return_stats: Whether to return `(loss, TripletStats)`, which counts the mined triplets of each kind.
        ignore_index: The label of rows and refs that take no part.
        refs, ref_labels: [M, D] rows and their [M] ids, with which to compare the anchors instead of with each other.
        self_index: [B], each anchor's own place in `refs`, which is left out, or -1.
        process_group: Compares this rank's anchors with every rank's rows, and returns the whole batch's loss.

    Example:
        >>> x, labels = torch.randn(32, 64), torch.arange(32) // 4
        >>> loss = fastloss.triplet(x, labels, mining="batch_hard")
    """
    if _formed:
        raise TypeError(
            "fastloss.triplet takes (x, labels) and mines them, with its options by keyword; for triplets that are "
            "already formed, use fastloss.paired.triplet(anchor, positive, negative)"
        )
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
    """N-pair loss (Sohn, NeurIPS 2016): each positive competes with all of its anchor's negatives.

    With s the dot product, a positive pair adds log(1 + sum_n exp(scale (s_an - s_ap))). For anchors and positives
    that are already paired, use `fastloss.paired.npair`.

    Args:
        x: [B, D] embeddings. Each row is an anchor.
        labels: [B] ids. An anchor's positives are the other rows with its id, and its negatives are the rest.
        scale: What multiplies every dot product. A tensor gets a gradient.
        normalize: Whether the rows are normalised first.
        reduction: "mean" over the ordered positive pairs, "sum", or "none" for each anchor's sum.
        ignore_index: The label of rows and refs that take no part.
        refs, ref_labels: [M, D] rows and their [M] ids, with which to compare the anchors instead of with each other.
        self_index: [B], each anchor's own place in `refs`, which is left out, or -1.
        process_group: Compares this rank's anchors with every rank's rows, and returns the whole batch's loss.

    Example:
        >>> x, labels = torch.randn(32, 64), torch.arange(32) // 4
        >>> loss = fastloss.npair(x, labels, scale=10.0, normalize=True)
    """
    checks.embeddings("x", x)
    loss = npair_terms(x, scale, normalize)
    return _pooled(x, labels, loss, reduction, ignore_index, Refs(refs, ref_labels, self_index, process_group))


def npair_terms(x: Tensor, scale: Number, normalize: bool) -> Pooled:
    return Pooled(
        positives=Pool(pairs.npair_positive, "sum"),
        negatives=Pool(pairs.npair_negative, "logsumexp"),
        combine=pairs.over_positives,
        numbers={"scale": checks.number("scale", scale, x, POSITIVE, learnable=True)},
        normalize=checks.flag("normalize", normalize),
    )


def supcon(
    x: Tensor,
    labels: Labels,
    *,
    scale: Number = 10.0,
    reduction: str = "mean",
    ignore_index: int = -100,
    refs: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_index: Labels | None = None,
    process_group: "Group | None" = None,
) -> Tensor:
    """Supervised contrastive loss (Khosla et al., NeurIPS 2020): each positive competes with all the other rows.

    With s the cosine, an anchor's loss is the mean over its positives of log sum_k exp(scale s_ak) - scale s_ap, where
    k runs over its positives and its negatives.

    Args:
        x: [B, D] embeddings. Each row is an anchor.
        labels: [B] ids. An anchor's positives are the other rows with its id, and its negatives are the rest.
        scale: The inverse of the temperature. A tensor gets a gradient.
        reduction: "mean" over the anchors with a positive, "sum", or "none" for each anchor's loss.
        ignore_index: The label of rows and refs that take no part.
        refs, ref_labels: [M, D] rows and their [M] ids, with which to compare the anchors instead of with each other.
        self_index: [B], each anchor's own place in `refs`, which is left out, or -1.
        process_group: Compares this rank's anchors with every rank's rows, and returns the whole batch's loss.

    Example:
        >>> x, labels = torch.randn(32, 64), torch.arange(32) // 4
        >>> loss = fastloss.supcon(x, labels)
    """
    checks.embeddings("x", x)
    loss = supcon_terms(x, scale)
    return _pooled(x, labels, loss, reduction, ignore_index, Refs(refs, ref_labels, self_index, process_group))


def supcon_terms(x: Tensor, scale: Number) -> Pooled:
    return Pooled(
        positives=Pool(pairs.supcon_logit, "sum"),
        negatives=Pool(pairs.supcon_logit, "logsumexp"),
        combine=pairs.supcon_anchor,
        numbers={"scale": checks.number("scale", scale, x, POSITIVE, learnable=True)},
        overlap=True,
    )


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
    """Multi-similarity loss (Wang et al., CVPR 2019), with its mining.

    With s the cosine, an anchor's loss is

        log(1 + sum_p exp(-alpha (s - base))) / alpha + log(1 + sum_n exp(beta (s - base))) / beta

    Args:
        x: [B, D] embeddings. Each row is an anchor.
        labels: [B] ids. An anchor's positives are the other rows with its id, and its negatives are the rest.
        alpha, beta, base: As in the formula.
        epsilon: A positive is kept if s < max_n s + epsilon, and a negative if s > min_p s - epsilon. None keeps all.
        reduction: "mean" over the anchors, "sum", or "none" for each anchor's sum.
        ignore_index: The label of rows and refs that take no part.
        refs, ref_labels: [M, D] rows and their [M] ids, with which to compare the anchors instead of with each other.
        self_index: [B], each anchor's own place in `refs`, which is left out, or -1.
        process_group: Compares this rank's anchors with every rank's rows, and returns the whole batch's loss.

    Example:
        >>> x, labels = torch.randn(32, 64), torch.arange(32) // 4
        >>> loss = fastloss.multi_similarity(x, labels)
    """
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
    """Circle loss (Sun et al., CVPR 2020): each pair is weighed by how far it is from its optimum.

    With s the cosine, an anchor's loss is

        log(1 + sum_n exp(gamma a_n (s - margin)) * sum_p exp(-gamma a_p (s - 1 + margin)))

    The weights a_n = max(s + margin, 0) and a_p = max(1 + margin - s, 0) carry no gradient.

    Args:
        x: [B, D] embeddings. Each row is an anchor.
        labels: [B] ids. An anchor's positives are the other rows with its id, and its negatives are the rest.
        margin, gamma: As in the formula.
        reduction: "mean" over the anchors with a positive and a negative, "sum", or "none" for each anchor's sum.
        ignore_index: The label of rows and refs that take no part.
        refs, ref_labels: [M, D] rows and their [M] ids, with which to compare the anchors instead of with each other.
        self_index: [B], each anchor's own place in `refs`, which is left out, or -1.
        process_group: Compares this rank's anchors with every rank's rows, and returns the whole batch's loss.

    Example:
        >>> x, labels = torch.randn(32, 64), torch.arange(32) // 4
        >>> loss = fastloss.circle(x, labels, margin=0.25, gamma=256.0)
    """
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
