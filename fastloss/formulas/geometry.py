"""Normalisation and the target's cosine, with their derivatives. Rows are [N, D], scalars [N, 1]."""

from torch import Tensor

from fastloss.formulas import xp

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453


def divisor(norm: Tensor) -> Tensor:
    """What a vector is divided by: 1 if it is nearly zero, and NaN if it is not finite."""
    return xp.where(norm < 1e-12, 1.0, norm) + norm * 0.0


def tangent(gradient: Tensor, unit: Tensor, radial: Tensor, inverse: Tensor) -> Tensor:
    """From the gradient of a / |a| to that of a, where radial = gradient . unit and inverse = 1 / |a|."""
    return (gradient - radial * unit) * inverse


def cosine_and_sine(x_unit: Tensor, w_unit: Tensor) -> tuple[Tensor, Tensor]:
    cos = xp.row_dot(x_unit, w_unit)
    # 1 - cos^2 has no digits left at small angles; the perpendicular part does.
    from_cos = xp.sqrt(xp.maximum(1.0 - cos * cos, 0.0))
    return cos, xp.where(xp.abs(cos) < 0.5, from_cos, xp.row_norm(w_unit - cos * x_unit))


def target_gain(
    x_norm: Tensor, w_norm: Tensor, scale: Tensor, normalize_x: bool, normalize_weight: bool, true_norms: bool
) -> tuple[Tensor, Tensor]:
    """The two factors, from x and from w, that turn the target's cosine into its logit."""
    x_gain = x_norm if true_norms else divisor(x_norm)
    w_gain = w_norm if true_norms else divisor(w_norm)
    if normalize_x:
        x_gain = scale
    if normalize_weight:
        w_gain = xp.zeros_like(w_norm) + 1.0
    return x_gain, w_gain


def row_gradients(
    x: Tensor,
    w: Tensor,
    d_scaled: Tensor,
    x_gain: Tensor,
    w_gain: Tensor,
    scale: Tensor,
    d_cos: Tensor,
    d_gain: Tensor,
    normalize_x: bool,
    normalize_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of each embedding, of its target's weight and of the scale.

    `d_scaled` is the other classes' gradient of x as the logits see it.
    """
    x_inverse, w_inverse = 1.0 / divisor(xp.row_norm(x)), 1.0 / divisor(xp.row_norm(w))
    x_unit, w_unit = x * x_inverse, w * w_inverse
    cos = xp.row_dot(x_unit, w_unit)
    radial = xp.row_dot(d_scaled, x_unit)
    dx = d_cos * tangent(w_unit, x_unit, cos, x_inverse)
    dw = d_cos * tangent(x_unit, w_unit, cos, w_inverse)
    if normalize_x:
        dx = dx + scale * tangent(d_scaled, x_unit, radial, x_inverse)
    else:
        dx = dx + d_scaled + d_gain * w_gain * x_unit
    if not normalize_weight:
        dw = dw + d_gain * x_gain * w_unit
    return dx, dw, radial + d_gain * w_gain


# Below this share of a vector's squared length, a squared distance from a product has lost too many digits.
NEAR = 2.0**-6


def deficit(norm: Tensor) -> Tensor:
    """What a vector adds to 1 - cos beyond half the squared distance: 1/2 if it is too short to normalise."""
    return xp.where(norm < 1e-12, 0.5, 0.0)
