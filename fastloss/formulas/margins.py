"""Margins: each maps the target's angle to the value that replaces its cosine.

A margin takes (cos, sin, m1, m2) and returns that value, its slope in cos and its slope in m2.
"""

from torch import Tensor

from fastloss.formulas import xp

PI = 3.141592653589793

Margined = tuple[Tensor, Tensor, Tensor]


def no_margin(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Margined:
    zero = xp.zeros_like(cos)
    return cos, zero + 1.0, zero


def margined_angle(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Tensor:
    return m1 * xp.atan2(sin, cos) + m2


def cosine_of(angle: Tensor, sin: Tensor, m1: Tensor) -> Margined:
    """cos(m1 theta + m2). The floor bounds the slope at theta = 0 and pi, where it has no direction."""
    fall = xp.sin(angle)
    return xp.cos(angle), m1 * fall / xp.maximum(sin, 1e-6), -fall


def until_pi(angle: Tensor, sin: Tensor, m1: Tensor, value: Tensor, d_cos: Tensor, d_m2: Tensor) -> Margined:
    """The angle's cosine from 0 to pi, 1 below 0, and the given value and slopes past pi."""
    within, within_d_cos, within_d_m2 = cosine_of(xp.maximum(angle, 0.0), sin, m1)
    past = angle > PI
    return xp.where(past, value, within), xp.where(past, d_cos, within_d_cos), xp.where(past, d_m2, within_d_m2)


def wrap(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Margined:
    return cosine_of(margined_angle(cos, sin, m1, m2), sin, m1)


def clip(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Margined:
    zero = xp.zeros_like(cos)
    return until_pi(margined_angle(cos, sin, m1, m2), sin, m1, zero - 1.0, zero, zero)


def linear(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Margined:
    """ArcFace: cos(theta + m), and cos(theta) - m sin(m) past pi."""
    lift = xp.sin(m2)
    angle = margined_angle(cos, sin, m1, m2)
    return until_pi(angle, sin, m1, cos - m2 * lift, xp.zeros_like(cos) + 1.0, -lift - m2 * xp.cos(m2))


def continuous(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Margined:
    angle = margined_angle(cos, sin, m1, m2)
    return until_pi(angle, sin, m1, cos - 1.0 + xp.cos(m2), xp.zeros_like(cos) + 1.0, -xp.sin(m2))


def unfold(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Margined:
    """L-Softmax's psi, (-1)^k cos(angle) - 2k, which is cos(angle - k pi) - 2k."""
    angle = xp.maximum(margined_angle(cos, sin, m1, m2), 0.0)
    half_turns = xp.floor(angle / PI)
    value, d_cos, d_m2 = cosine_of(angle - half_turns * PI, sin, m1)
    return value - 2.0 * half_turns, d_cos, d_m2


def linear_or_unfold(cos: Tensor, sin: Tensor, m1: Tensor, m2: Tensor) -> Margined:
    """The default rule past pi, for an m1 whose value only the device knows."""
    value, d_cos, d_m2 = linear(cos, sin, m1, m2)
    other, other_d_cos, other_d_m2 = unfold(cos, sin, m1, m2)
    one = m1 == 1.0
    return xp.where(one, value, other), xp.where(one, d_cos, other_d_cos), xp.where(one, d_m2, other_d_m2)
