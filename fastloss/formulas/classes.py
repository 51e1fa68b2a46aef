"""The heads that reshape the other classes: what each makes of a cosine c."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastloss.formulas.pairs import circle_positive
from fastloss.formulas.tracing import formula


@formula
def scaled(c: Tensor, scale: Tensor) -> Tensor:
    return scale * c


@formula
def nearer(c: Tensor, scale: Tensor, hard_margin: Tensor) -> Tensor:
    """scale cos(theta - hard_margin). The floor bounds the slope at theta = 0 and pi, where it has no direction."""
    sin_squared = (1 - c) * (1 + c)
    sin = torch.where(sin_squared > 1e-6, sin_squared.clamp(min=1e-6), sin_squared.relu().detach() + 1e-30).sqrt()
    return scale * (c * hard_margin.cos() + sin * hard_margin.sin())


@formula
def curricular_target(c: Tensor, own_sin: Tensor, margin: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """ArcFace's, as `margins.linear` has it. The sine is given, since 1 - c^2 has no digits left at small angles."""
    cos_m, sin_m = margin.cos(), margin.sin()
    past_pi, below_0 = (margin > 0) & (c < -cos_m), (margin < 0) & (c > cos_m)
    value, slope = c * cos_m - own_sin * sin_m, (own_sin * cos_m + c * sin_m) / own_sin.clamp(min=1e-6)
    value = torch.where(past_pi, c - margin * sin_m, torch.where(below_0, 1.0, value))
    return scale * value, scale * torch.where(past_pi, 1.0, torch.where(below_0, 0.0, slope))


@formula
def curricular_other(c: Tensor, own_cos: Tensor, own_sin: Tensor, margin: Tensor, t: Tensor, scale: Tensor) -> Tensor:
    hard = c > own_cos * margin.cos() - own_sin * margin.sin()
    return scale * torch.where(hard, c * (t + c), c)


@formula
def circle_target(c: Tensor, margin: Tensor, gamma: Tensor) -> Tensor:
    return -circle_positive(c, margin, gamma)


def binary_logit(
    c: Tensor, margin: Tensor | float, scale: Tensor | float, bias: Tensor | float, power: Tensor | float
) -> Tensor:
    """SphereFace2's. The floor keeps a rounded cosine below -1 out of the power."""
    return scale * (2 * ((c + 1) / 2).clamp(min=1e-7) ** power - 1 + margin) + bias


@formula
def binary_target(c: Tensor, margin: Tensor, scale: Tensor, bias: Tensor, power: Tensor, share: Tensor) -> Tensor:
    return share / scale * softplus(-binary_logit(c, -margin, scale, bias, power))


@formula
def binary_other(c: Tensor, margin: Tensor, scale: Tensor, bias: Tensor, power: Tensor, share: Tensor) -> Tensor:
    return (1 - share) / scale * softplus(binary_logit(c, margin, scale, bias, power))
