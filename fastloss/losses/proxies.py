"""Losses against one learned proxy a class."""

from typing import cast

from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import FINITE, POSITIVE, Labels, Number
from fastloss.formulas import objectives, pairs
from fastloss.formulas.tracing import Pool
from fastloss.losses.classification import checked_scale
from fastloss.losses.comparison import Pooled, run
from fastloss.losses.head import classify
from fastloss.losses.rows import Head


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
    """Proxy-NCA (Movshovitz-Attias et al., ICCV 2017): each row is drawn to its class's proxy, away from the others.

    With d = 2 - 2 cos the squared distance to a proxy, a row of class y has the loss

        scale d_y + log sum_{j != y} exp(-scale d_j)

    Args:
        x: [B, D] embeddings.
        proxies: [C, D], one for each class.
        labels: [B] classes.
        scale: What multiplies every distance. A 0-d tensor gets a gradient.
        include_positive: Whether the sum takes j = y too, which makes it a softmax. Without that it can be negative.
        reduction, ignore_index: As in `F.cross_entropy`.

    Example:
        >>> x, proxies, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.proxy_nca(x, proxies, labels, scale=8.0)
    """
    checks.embeddings("x", x)
    checks.vectors("proxies", proxies, x)
    if not checks.flag("include_positive", include_positive) and proxies.shape[0] == 1:
        raise ValueError("proxies must have at least 2 rows unless include_positive=True, got 1")
    # With d = 2 - 2c the constants cancel, which leaves a cosine head at twice the scale.
    objective = objectives.cross_entropy if include_positive else objectives.others_only
    head = Head(2 * checked_scale(scale, x), objective=objective)
    return cast(Tensor, classify(x, proxies, labels, head, reduction=reduction, ignore_index=ignore_index))


def proxy_anchor(
    x: Tensor, proxies: Tensor, labels: Labels, *, alpha: Number = 32.0, margin: Number = 0.1, ignore_index: int = -100
) -> Tensor:
    """Proxy-Anchor (Kim et al., CVPR 2020): each proxy pulls the batch's rows of its class, and pushes the rest.

    With c the cosine between a proxy and a row, the loss is the sum of two means:

        over the batch's proxies, of log(1 + sum_positives exp(-alpha (c - margin)))
        over all proxies, of log(1 + sum_negatives exp(alpha (c + margin)))

    Args:
        x: [B, D] embeddings.
        proxies: [C, D], one for each class.
        labels: [B] classes.
        alpha, margin: As in the formula.
        ignore_index: The label of rows that take no part.

    Example:
        >>> x, proxies, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.proxy_anchor(x, proxies, labels)
    """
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
