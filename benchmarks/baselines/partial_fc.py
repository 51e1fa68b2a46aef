"""Partial FC with insightface's margins in plain PyTorch, for one rank."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastloss.plain import cosines, with_target


def sample(labels: Tensor, classes: int, wanted: int) -> Tensor:
    scores = torch.rand(classes, device=labels.device).index_fill_(0, labels, 2.0)
    return scores.topk(wanted, sorted=False).indices.sort().values


class PartialFC(nn.Module):
    def __init__(
        self,
        classes: int,
        features: int,
        rate: float = 1.0,
        angle: float = 0.0,
        margin: float = 0.4,
        threshold: float = 0.0,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(classes, features).normal_(std=0.01))
        self.rate, self.angle, self.margin, self.threshold = rate, angle, margin, threshold

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        weight = self.weight
        if self.rate < 1:
            ids = sample(labels, len(weight), int(self.rate * len(weight)))
            weight, labels = weight.index_select(0, ids), torch.searchsorted(ids, labels)
        cos = cosines(x, weight)
        own = cos.gather(1, labels[:, None])
        if self.angle:  # straight through
            own = own + ((own.clamp(-1, 1).acos() + self.angle).cos() - own).detach()
        if self.threshold:
            cos = cos * (cos <= self.threshold)
        return F.cross_entropy(with_target(64 * cos, labels, 64 * (own - self.margin)), labels)
