"""Partial FC with insightface's margins in plain PyTorch, for one rank."""

from collections.abc import Callable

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


class SampledRows(nn.Module):
    """The fastest plain form: the sampled rows and their optimizer state are copied out, stepped and copied back."""

    def __init__(self, classes: int, features: int, rate: float, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.loss, self.rate, self.all_states = loss, rate, {}
        self.all_rows = torch.empty(classes, features).normal_(std=0.01)
        self.weight = nn.Parameter(self.all_rows)  # the rows in use

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        if self.rate < 1:
            self.ids = sample(labels, len(self.all_rows), int(self.rate * len(self.all_rows)))
            self.weight.data, labels = self.all_rows.index_select(0, self.ids), torch.searchsorted(self.ids, labels)
        return self.loss(x, self.weight, labels)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        state = optimizer.state[self.weight]
        state |= {key: whole.index_select(0, self.ids) for key, whole in self.all_states.items()}
        optimizer.step()
        if self.rate < 1:
            self.all_rows.index_copy_(0, self.ids, self.weight.data)
            for key in state.keys() - {"step"}:
                if key not in self.all_states:
                    self.all_states[key] = torch.zeros_like(self.all_rows)
                self.all_states[key].index_copy_(0, self.ids, state[key])
                state[key] = state[key][:0].clone()
