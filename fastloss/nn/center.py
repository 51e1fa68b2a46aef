"""Center loss as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from fastloss import checks
from fastloss.checks import Labels
from fastloss.engine.center import center_loss, moved_centers
from fastloss.losses.center import center, plan_center
from fastloss.nn.options import advances
from fastloss.nn.weighted import WeightedLoss


class Center(WeightedLoss):
    """`fastloss.center`. An optimizer trains the centers, unless `alpha` is given.

    With `alpha`, they take no gradient, and each training call moves them by the paper's rule:
    c += alpha * sum(x - c) / (1 + n), over the n rows of the class.
    """

    function = center

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        alpha: float | None = None,
        sparse_grad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_classes, embedding_size)
        self.alpha = None if alpha is None else checks.constant("alpha", alpha, checks.FRACTION)
        self.sparse_grad = checks.flag("sparse_grad", sparse_grad)
        self._create_weight((num_classes,), options)
        self.weight.requires_grad_(alpha is None)
        self.reset_parameters()

    def _initialize(self, parameter: Tensor, generator: torch.Generator | None) -> None:
        nn.init.zeros_(parameter)

    def forward(self, x: Tensor, labels: Labels, **overrides: Any) -> Tensor:
        centers = self.weight if self.alpha is None else self.weight.detach()
        labels, plan = plan_center(x, centers, labels, **self._options(overrides))
        if self.alpha is not None and self.training and not advances(self):
            raise RuntimeError("Center(alpha=...) moves its centers, so call it outside activation checkpointing")
        loss = center_loss(x, centers, labels, plan, self.sparse_grad)
        if self.alpha is not None and self.training:
            with torch.no_grad():
                classes, moved = moved_centers(x, centers, labels, plan, self.alpha)
                self.weight[classes] = moved
        return loss
