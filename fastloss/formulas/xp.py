"""What code for both back ends may call, on tensors. `kernels.common.xp` has the same names for Triton."""

import torch
from torch import Tensor, abs, acos, atan2, cos, exp, floor, log, log1p, pow, sigmoid, sin, sqrt, where, zeros_like

__all__ = [
    "above",
    "abs",
    "acos",
    "add_scaled",
    "atan2",
    "constant",
    "cos",
    "exp",
    "floor",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "pow",
    "row_dot",
    "row_norm",
    "sigmoid",
    "sin",
    "softplus",
    "sqrt",
    "where",
    "zeros_like",
]

_WORTH_MORE_PASSES = 2**13  # elements

maximum = torch.clamp_min  # these two take a number as well as a tensor
minimum = torch.clamp_max


def constant(value: float, like: Tensor) -> Tensor:
    return like.new_full((), value)


def above(a: Tensor, b: Tensor | float) -> Tensor:
    """1.0 where a > b, else 0.0."""
    if torch.compiler.is_compiling():  # it cannot resize an `out`, and fuses the two passes
        return (a > b).to(a.dtype)
    return torch.gt(a, b, out=a.new_empty(0))


def add_scaled(a: Tensor, b: Tensor, factor: Tensor | float) -> Tensor:
    """a + factor * b, in one pass."""
    return torch.addcmul(a, b, factor) if isinstance(factor, Tensor) else torch.add(a, b, alpha=factor)


def softplus(z: Tensor) -> Tensor:
    if not z.is_cpu or z.numel() < _WORTH_MORE_PASSES:
        return torch.nn.functional.softplus(z, threshold=40)  # exact in float64 too
    # PyTorch's log1p takes twenty times as long as its log. What the addition of 1 rounds away is added afterwards.
    power = z.clamp(max=40).exp_()
    whole = power + 1
    return power.sub_(whole - 1).div_(whole).add_(whole.log_()).clamp_min_(z)


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    """[N, D] and [N, D] to [N, 1]."""
    return (a * b).sum(-1, keepdim=True)


def row_norm(a: Tensor) -> Tensor:
    """[N, D] to [N, 1]."""
    return torch.linalg.vector_norm(a, dim=-1, keepdim=True)
