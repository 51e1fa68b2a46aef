"""What a formula may call, on PyTorch tensors. `kernels.xp` has the same names for Triton."""

import torch
from torch import Tensor, abs, atan2, cos, floor, log, sigmoid, sin, sqrt, where, zeros_like

__all__ = ["abs", "atan2", "cos", "floor", "log", "sigmoid", "sin", "sqrt", "where", "zeros_like"]

maximum = torch.clamp_min
minimum = torch.clamp_max


def softplus(z: Tensor) -> Tensor:
    return torch.nn.functional.softplus(z, threshold=40)


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    """[N, D] and [N, D] to [N, 1]."""
    return (a * b).sum(-1, keepdim=True)


def row_norm(a: Tensor) -> Tensor:
    if a.stride(-1) != 1 and not a.requires_grad:  # `vector_norm` is five times slower across memory
        return row_dot(a, a).sqrt_()
    return torch.linalg.vector_norm(a, dim=-1, keepdim=True)


def above(a: Tensor, b: Tensor | float) -> Tensor:
    """1.0 where a > b, else 0.0. On CPU, multiplying by this is ten times as fast as `where`."""
    return torch.gt(a, b, out=torch.empty_like(a))
