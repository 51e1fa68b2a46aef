"""The base of every module that holds one vector for each class."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastloss import _compat
from fastloss.core import checks
from fastloss.distributed import guards
from fastloss.distributed.shards import local
from fastloss.nn.options import LossModule
from fastloss.nn.resettable import Resettable


class WeightedLoss(LossModule, Resettable):
    """Its sizes are read from `weight`, which may be replaced."""

    weight: nn.Parameter
    sparse_grad = False

    def __init__(self, leading: tuple[int, ...], embedding_size: int, options: dict[str, Any]) -> None:
        """Takes `device` and `dtype` from the options, as `nn.Linear` does, and sets the rest."""
        super().__init__()
        placement = {name: options.pop(name, None) for name in ("device", "dtype")}
        embedding_size = checks.integer("embedding_size", embedding_size, at_least=1)
        self.weight = nn.Parameter(torch.empty(*leading, embedding_size, **placement))
        self._set_options(options)

    @property
    def num_classes(self) -> int:
        return self.weight.shape[0]

    @property
    def embedding_size(self) -> int:
        return self.weight.shape[-1]

    def class_parameters(self) -> dict[str, nn.Parameter]:
        """Those with a row for each class."""
        return {name: p for name in ("weight", "bias") if (p := _compat.own_parameters(self).get(name)) is not None}

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            self._refuse_sparse_dtensor(param)
            self._place_options(param)
        super().register_parameter(name, param)

    def _refuse_sparse_dtensor(self, weight: Tensor | None) -> None:
        if self.sparse_grad and checks.is_dtensor(weight):
            raise ValueError("DTensor and FSDP2 take no sparse gradients: leave sparse_grad off, or use process_group")

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        if self.sparse_grad:
            yield from guards.declare_sparse_to_ddp(self.class_parameters(), prefix)
        yield from super().named_modules(memo, prefix, remove_duplicate)

    def _reset(self, name: str) -> None:
        if (parameter := self.class_parameters().get(name)) is not None:
            self._draw(local(parameter.detach()), self._generator())

    def _generator(self) -> torch.Generator | None:
        return None

    def _draw(self, rows: Tensor, generator: torch.Generator | None) -> None:
        # A normalised vector turns at a rate of 1 / norm^2, so at N(0, 1) it would hardly move.
        nn.init.normal_(rows, std=0.01, generator=generator)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"{self.num_classes}, {self.embedding_size}", super().extra_repr()]))
