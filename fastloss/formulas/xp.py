"""What a formula may call, on tensors. `kernels.xp` has the same names for Triton."""

import torch
from torch import Tensor, abs, atan2, cos, exp, floor, log, sigmoid, sin, sqrt, where, zeros_like

__all__ = [
    "above",
    "abs",
    "atan2",
    "cos",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "row_dot",
    "row_norm",
    "sigmoid",
    "sin",
    "softplus",
    "sqrt",
    "where",
    "zeros_like",
]

maximum = torch.clamp_min  # these two take a number as well as a tensor
minimum = torch.clamp_max


def above(a: Tensor, b: Tensor | float) -> Tensor:
    """1.0 where a > b, else 0.0."""
    return torch.gt(a, b, out=torch.empty_like(a))


def softplus(z: Tensor) -> Tensor:
    return torch.nn.functional.softplus(z, threshold=40)  # exact in float64 too


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    """[N, D] and [N, D] to [N, 1]."""
    return (a * b).sum(-1, keepdim=True)


def row_norm(a: Tensor) -> Tensor:
    """[N, D] to [N, 1]."""
    return torch.linalg.vector_norm(a, dim=-1, keepdim=True)
