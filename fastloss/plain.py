"""A margin head in plain PyTorch, written to be fast: what fastloss is measured against."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def cosines(x: Tensor, W: Tensor) -> Tensor:
    matrix = F.linear(F.normalize(x), F.normalize(W.flatten(0, -2)))
    return matrix if W.dim() == 2 else matrix.unflatten(1, W.shape[:2]).amax(2)


def with_target(matrix: Tensor, labels: Tensor, target: Tensor) -> Tensor:
    """The matrix with each row's target replaced. Inductor fuses a `where`, and eager mode prefers a scatter."""
    if torch.compiler.is_compiling():
        return torch.where(torch.arange(matrix.shape[1], device=matrix.device) == labels[:, None], target, matrix)
    return matrix.scatter_(1, labels[:, None], target.to(matrix.dtype))


def added_angle(cos: Tensor, margin: float) -> Tensor:
    sin = (1 - cos * cos).clamp(min=1e-12).sqrt()
    shifted = cos * math.cos(margin) - sin * math.sin(margin)
    return torch.where(cos > -math.cos(margin), shifted, cos - margin * math.sin(margin))


def arcface(x: Tensor, W: Tensor, labels: Tensor, margin: float = 0.5, scale: float = 64.0) -> Tensor:
    cos = cosines(x, W)
    target = added_angle(cos.gather(1, labels[:, None]).to(x.dtype), margin)
    return F.cross_entropy(with_target(scale * cos, labels, scale * target), labels)
