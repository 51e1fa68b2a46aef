"""The losses with class weights in plain PyTorch, at fastloss's defaults."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.plain import added_angle, arcface, cosines, with_target

__all__ = ["arcface"]


def _own(matrix: Tensor, labels: Tensor) -> Tensor:
    return matrix.gather(1, labels[:, None]).to(torch.promote_types(matrix.dtype, torch.float32))


def _psi(cos: Tensor, margin: float) -> Tensor:
    angle = margin * cos.clamp(-1 + 1e-7, 1 - 1e-7).acos()
    turns = (angle.detach() / math.pi).floor()
    return (angle - turns * math.pi).cos() - 2 * turns


def softmax(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, W), labels)


def lsoftmax(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    w = W[labels]
    gain = x.norm(dim=1, keepdim=True) * w.norm(dim=1, keepdim=True)
    cos = (x * w).sum(1, keepdim=True) / gain
    return F.cross_entropy(with_target(F.linear(x, W), labels, gain * (5 * cos + _psi(cos, 4)) / 6), labels)


def sphereface(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    cos, gain = cosines(x, W), x.norm(dim=1, keepdim=True)
    return F.cross_entropy(with_target(gain * cos, labels, gain * _psi(_own(cos, labels), 1.5)), labels)


def cosface(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    cos = cosines(x, W)
    return F.cross_entropy(with_target(64 * cos, labels, 64 * (_own(cos, labels) - 0.35)), labels)


def curricularface(x: Tensor, W: Tensor, labels: Tensor, t: float) -> Tensor:
    cos = cosines(x, W)
    own = _own(cos, labels)
    others = torch.where(cos > (own.detach().acos() + 0.5).cos(), cos * (t + cos), cos)
    return F.cross_entropy(with_target(64 * others, labels, 64 * added_angle(own, 0.5)), labels)


def circle_softmax(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    cos = cosines(x, W)
    own = _own(cos, labels)
    target = 256 * (1.25 - own.detach()).relu() * (own - 0.75)
    return F.cross_entropy(with_target(256 * (cos.detach() + 0.25).relu() * (cos - 0.25), labels, target), labels)


def sphereface2(x: Tensor, W: Tensor, labels: Tensor, bias: Tensor) -> Tensor:
    cos = cosines(x, W)
    target = 0.7 * F.softplus(-40 * ((_own(cos, labels) + 1) ** 3 / 4 - 1.4) - bias)
    others = 0.3 * F.softplus(40 * ((cos + 1) ** 3 / 4 - 0.6) + bias)
    return with_target(others, labels, target).sum() / (40 * len(x))


def inter_top_k(x: Tensor, W: Tensor, labels: Tensor, hard_k: int, hard_margin: float) -> Tensor:
    cos = cosines(x, W)
    hard = cos.detach().scatter(1, labels[:, None], -2.0).topk(hard_k).indices
    ids = torch.cat([labels[:, None], hard], 1)
    chosen = cos.gather(1, ids).to(x.dtype)
    changed = torch.cat([added_angle(chosen[:, :1], 0.5), (chosen[:, 1:].acos() - hard_margin).cos()], 1)
    return F.cross_entropy(64 * cos.scatter(1, ids, changed.to(cos.dtype)), labels)


def center(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    return F.mse_loss(x, F.embedding(labels, W), reduction="sum") / (2 * len(x))


def proxy_nca(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    cos = cosines(x, W)
    target = 2 * _own(cos, labels)
    return (with_target(2 * cos, labels, torch.full_like(target, -math.inf)).logsumexp(1) - target[:, 0]).mean()


def proxy_anchor(x: Tensor, W: Tensor, labels: Tensor) -> Tensor:
    cos = cosines(x, W).to(x.dtype)
    pulls = torch.zeros_like(cos[0]).index_add(0, labels, (-32 * (_own(cos, labels)[:, 0] - 0.1)).exp())
    pushes = with_target(32 * (cos + 0.1), labels, cos.new_full((len(x), 1), -math.inf)).exp().sum(0)
    return pulls.log1p().sum() / (pulls > 0).sum() + pushes.log1p().mean()
