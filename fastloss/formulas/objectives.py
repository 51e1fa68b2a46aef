"""From a row's statistics to its loss.

The target is kept out of the log-sum-exp, so cross-entropy is a softplus and its gradient a
sigmoid: nothing cancels on a confident row. An objective takes (others, target) and returns the
loss and its slope in each.
"""

from collections.abc import Callable

from torch import Tensor

from fastloss.formulas import xp


def cross_entropy(others: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wrong = xp.sigmoid(others - target)
    return xp.softplus(others - target), wrong, -wrong


def others_only(others: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Proxy-NCA as published: the target is not in the denominator."""
    one = xp.zeros_like(target) + 1.0
    return others - target, one, -one


def summed(others: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With no softmax, the terms are losses already."""
    one = xp.zeros_like(target) + 1.0
    return others + target, one, one


def target_logit(others: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    zero = xp.zeros_like(target)
    return target, zero, zero + 1.0


def row_loss(
    others: Tensor,
    total: Tensor,
    cos: Tensor,
    gain: Tensor,
    bias: Tensor,
    sin: Tensor,
    count: Tensor,
    m1: Tensor,
    m2: Tensor,
    m3: Tensor,
    blend: Tensor,
    smoothing: Tensor,
    margin: Callable,
    objective: Callable,
    easy_margin: bool,
    straight_through: bool,
    smooth: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The loss, then its slopes in others, total, cos, gain, bias, m2 and m3."""
    value, d_cos, d_m2 = margin(cos, sin, m1, m2)
    share = 1.0 / (1.0 + blend)  # of the margined value, against the plain cosine
    if easy_margin:
        share = xp.where(cos > 0.0, share, 0.0)
    value = share * (value - m3) + (1.0 - share) * cos
    slope = 1.0 if straight_through else share * d_cos + (1.0 - share)
    target = gain * value + bias
    loss, d_others, d_target = objective(others, target)
    d_total = xp.zeros_like(total)
    if smooth:
        loss = loss + smoothing * (target - (total + target) / count)
        d_total = -smoothing / count
        d_target = d_target + smoothing + d_total
    d_value = d_target * gain
    return (
        loss,
        d_others,
        d_total,
        d_value * slope,
        d_target * value,
        d_target,
        d_value * share * d_m2,
        -d_value * share,
    )
