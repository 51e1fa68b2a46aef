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
def curricular_other(
    c: Tensor, own_cos: Tensor, own_sin: Tensor, margin: Tensor, t: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """scale c (t + c) for a hard class, and scale c for the rest. On CPU, arithmetic is faster than selecting."""
    hard = (c > own_cos * margin.cos() - own_sin * margin.sin()).float() * scale
    gain = (c + (t - 1)) * hard + scale
    return gain * c, hard * c + gain


@formula
def circle_target(c: Tensor, margin: Tensor, gamma: Tensor) -> Tensor:
    return -circle_positive(c, margin, gamma)


def _binary_term(c: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    """weight softplus(scale g + shift) with g = 2 ((c + 1) / 2)^power - 1, and its slope."""
    base = (c * 0.5 + 0.5).clamp(min=1e-7)  # a rounded cosine may be below -1
    lower_power = (base.log() * (power - 1)).exp()
    logit = base * lower_power * (2 * scale) + (shift - scale)
    return softplus(logit) * weight, lower_power * (weight * scale * power) * logit.sigmoid()


@formula
def binary_target(
    c: Tensor, margin: Tensor, scale: Tensor, bias: Tensor, power: Tensor, share: Tensor
) -> tuple[Tensor, Tensor]:
    """SphereFace2's two terms."""
    return _binary_term(c, weight=share / scale, scale=-scale, shift=scale * margin - bias, power=power)


@formula
def binary_other(
    c: Tensor, margin: Tensor, scale: Tensor, bias: Tensor, power: Tensor, share: Tensor
) -> tuple[Tensor, Tensor]:
    return _binary_term(c, weight=(1 - share) / scale, scale=scale, shift=scale * margin + bias, power=power)
