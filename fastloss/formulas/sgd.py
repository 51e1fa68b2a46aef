"""One step of SGD, as `torch.optim.SGD` takes it."""

from torch import Tensor


def sgd_step(
    weight: Tensor, velocity: Tensor, gradient: Tensor, rate: Tensor, momentum: Tensor, decay: Tensor, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """The new weight and velocity."""
    gradient = gradient + decay * weight
    velocity = momentum * velocity + gradient
    step = gradient + momentum * velocity if nesterov else velocity
    return weight - rate * step, velocity
