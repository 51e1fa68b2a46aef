"""Losses against one learned proxy a class. Both take x [B, D], proxies [C, D] and labels [B]."""

from typing import cast

from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import FINITE, POSITIVE, Labels, Number
from fastloss.formulas import objectives, pairs
from fastloss.formulas.tracing import Pool
from fastloss.losses.classification import checked_scale
from fastloss.losses.comparison import Pooled, run
from fastloss.losses.head import Head, classify


def proxy_nca(
    x: Tensor,
    proxies: Tensor,
    labels: Labels,
    *,
    scale: Number = 1.0,
    include_positive: bool = False,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """scale d_y + log sum_{j != y} exp(-scale d_j), with d the squared distance of normalised vectors."""
    checks.embeddings("x", x)
    checks.vectors("proxies", proxies, x)
    if not checks.flag("include_positive", include_positive) and proxies.shape[0] == 1:
        raise ValueError("proxies must have at least 2 rows unless include_positive=True, got 1")
    # With d = 2 - 2c the constants cancel, which leaves a cosine head at twice the scale.
    objective = objectives.cross_entropy if include_positive else objectives.others_only
    head = Head(2 * checked_scale(scale, x), objective=objective)
    return cast(Tensor, classify(x, proxies, labels, head, reduction, ignore_index))


def proxy_anchor(
    x: Tensor, proxies: Tensor, labels: Labels, *, alpha: Number = 32.0, margin: Number = 0.1, ignore_index: int = -100
) -> Tensor:
    """Each proxy is an anchor, which pulls the batch's rows of its class and pushes away the rest."""
    checks.embeddings("x", x)
    checks.vectors("proxies", proxies, x)
    loss = Pooled(
        positives=Pool(pairs.proxy_positive, "logsumexp"),
        negatives=Pool(pairs.proxy_negative, "logsumexp"),
        combine=pairs.proxy_as_anchor,
        numbers={
            "alpha": checks.number("alpha", alpha, x, POSITIVE),
            "margin": checks.number("margin", margin, x, FINITE),
        },
        split=True,
    )
    ignore_index = checks.integer("ignore_index", ignore_index)
    return run(proxies, None, loss, "mean", ignore_index, x, checks.labels("labels", labels, x))[0]
