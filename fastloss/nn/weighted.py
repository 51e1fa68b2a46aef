"""The base of every module that holds one vector for each class."""

from typing import Any

import torch
from torch import Tensor, nn

from fastloss import checks
from fastloss.nn.options import LossModule


class WeightedLoss(LossModule):
    def __init__(self, num_classes: int, embedding_size: int) -> None:
        super().__init__()
        self.num_classes = checks.integer("num_classes", num_classes, at_least=1)
        self.embedding_size = checks.integer("embedding_size", embedding_size, at_least=1)

    def _create_weight(self, leading: tuple[int, ...], options: dict[str, Any]) -> None:
        """Takes `device` and `dtype` from the options, as `nn.Linear` does, and sets the rest."""
        placement = {name: options.pop(name, None) for name in ("device", "dtype")}
        self.weight = nn.Parameter(torch.empty(*leading, self.embedding_size, **placement))
        self._set_options(options)

    def reset_parameters(self) -> None:
        self._draw(self.weight)
        if (bias := self._parameters.get("bias")) is not None:
            self._draw(bias)

    def _draw(self, parameter: Tensor) -> None:
        self._initialize(parameter, None)

    def _initialize(self, parameter: Tensor, generator: torch.Generator | None) -> None:
        # A normalised vector turns at a rate of 1 / norm^2, so at N(0, 1) it would hardly move.
        nn.init.normal_(parameter, std=0.01, generator=generator)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"{self.num_classes}, {self.embedding_size}", super().extra_repr()]))
