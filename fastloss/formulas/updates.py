"""The optimizers' rules, as `torch.optim` has them.

Each takes some rows of the weight and of its state, and their gradient, and returns the new rows.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastloss.formulas import xp

Rows = tuple[Tensor, ...]  # the weight's, then each state's


class Coefficients(NamedTuple):
    """Numbers or 0-d tensors. Those near 1 come with their complements, which float32 could not recover."""

    step: Any  # minus the learning rate; for AdamW, over the mean's bias correction
    decay: Any  # SGD adds this much of the weight to the gradient, and AdamW to the weight
    momentum: Any = 0.0  # what the velocity or the mean keeps...
    share: Any = 1.0  # ...and what it takes of the gradient
    square_momentum: Any = 0.0
    square_share: Any = 1.0
    root_correction: Any = 1.0  # 1 / sqrt(the mean square's bias correction)
    eps: Any = 0.0


def sgd(rows: Rows, gradient: Tensor, by: Coefficients) -> Rows:
    (weight,) = rows
    return (xp.add_scaled(weight, xp.add_scaled(gradient, weight, by.decay), by.step),)


def momentum_sgd(rows: Rows, gradient: Tensor, by: Coefficients) -> Rows:
    weight, velocity = rows
    velocity = xp.add_scaled(by.momentum * velocity, xp.add_scaled(gradient, weight, by.decay), by.share)
    return xp.add_scaled(weight, velocity, by.step), velocity


def nesterov_sgd(rows: Rows, gradient: Tensor, by: Coefficients) -> Rows:
    weight, velocity = rows
    gradient = xp.add_scaled(gradient, weight, by.decay)
    velocity = xp.add_scaled(gradient, velocity, by.momentum)
    return xp.add_scaled(weight, xp.add_scaled(gradient, velocity, by.momentum), by.step), velocity


def _moments(mean: Tensor, square: Tensor, gradient: Tensor, by: Coefficients) -> Rows:
    mean = xp.add_scaled(by.momentum * mean, gradient, by.share)
    return mean, xp.add_scaled(by.square_momentum * square, gradient * gradient, by.square_share)


def _adam_weight(weight: Tensor, mean: Tensor, square: Tensor, by: Coefficients) -> Tensor:
    direction = mean / (xp.sqrt(square) * by.root_correction + by.eps)
    return xp.add_scaled(xp.add_scaled(weight, weight, by.decay), direction, by.step)


def adamw(rows: Rows, gradient: Tensor, by: Coefficients) -> Rows:
    weight, mean, square = rows
    mean, square = _moments(mean, square, gradient, by)
    return _adam_weight(weight, mean, square, by), mean, square


def amsgrad_adamw(rows: Rows, gradient: Tensor, by: Coefficients) -> Rows:
    weight, mean, square, largest = rows
    mean, square = _moments(mean, square, gradient, by)
    largest = xp.maximum(largest, square)
    return _adam_weight(weight, mean, largest, by), mean, square, largest
