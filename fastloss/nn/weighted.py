"""The base of every module that holds one vector for each class."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.checks import Labels
from fastloss.distributed import guards
from fastloss.distributed.shards import Shard, local
from fastloss.nn.options import LossModule
from fastloss.nn.resettable import Resettable
from fastloss.nn.resizing import Move, replace_values, state_by_class


class WeightedLoss(LossModule, Resettable):
    """Its sizes are read from `weight`, which may be replaced."""

    weight: nn.Parameter
    sparse_grad = False
    by_class: ClassVar[tuple[str, ...]] = ("weight", "bias")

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
        return {name: p for name in self.by_class if (p := _compat.own_parameters(self).get(name)) is not None}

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

    def add_classes(self, rows: int | Tensor, optimizer: Optimizer | None = None) -> range:
        """Append classes, between steps. A gradient that has not been applied is dropped.

        Every rank of a sharded head makes the same call, and the classes are then split evenly again.

        Args:
            rows: How many, which then start as usual, or their initial weights: [N, D], or [N, K, D] with sub-centers.
            optimizer: The one that trains `weight`. Its state for the new classes starts empty.

        Returns:
            The new classes' ids.

        Example:
            >>> head = fastloss.nn.ArcFace(1000, 64)
            >>> optimizer = torch.optim.AdamW(head.parameters())
            >>> head.add_classes(24, optimizer)
            range(1000, 1024)
        """
        before = self.num_classes

        def checked() -> tuple[Tensor, int]:
            if not isinstance(rows, Tensor):
                return torch.arange(before, device="cpu"), before + checks.integer("rows", rows, at_least=0)
            checks.floats("rows", rows)
            if rows.shape[1:] != self.weight.shape[1:]:
                wanted = ", ".join(map(str, self.weight.shape[1:]))
                raise ValueError(f"rows must be a count or have shape [N, {wanted}], got {list(rows.shape)}")
            if not rows.isfinite().all():
                raise ValueError("rows must be finite, got NaN or inf")
            return torch.arange(before, device="cpu"), before + len(rows)

        self._resize(checked, rows if isinstance(rows, Tensor) else None, optimizer)
        return range(before, self.num_classes)

    def keep_classes(self, ids: Labels, optimizer: Optimizer | None = None) -> None:
        """Keep only these classes, between steps: class `ids[i]` becomes class i. Relabel your data likewise.

        A gradient that has not been applied is dropped. Every rank of a sharded head makes the same call.

        Args:
            ids: [N] distinct classes, in any order.
            optimizer: The one that trains `weight`. Its state moves with the classes.

        Example:
            >>> head = fastloss.nn.ArcFace(1000, 64)
            >>> head.keep_classes([7, 3, 500])
            >>> head.num_classes
            3
        """

        def checked() -> tuple[Tensor, int]:
            host = torch.empty(0, device="cpu")
            kept = checks.integers("ids", ids.cpu() if isinstance(ids, Tensor) else ids, host).long()
            if kept.dim() != 1 or not len(kept):
                raise ValueError(f"ids must have shape [N] with N >= 1, got {list(kept.shape)}")
            if len(outside := kept[(kept < 0) | (kept >= self.num_classes)]):
                raise ValueError(f"ids must be in [0, {self.num_classes}), got {int(outside[0])}")
            if (counts := kept.bincount()).max() > 1:
                raise ValueError(f"ids must be distinct, got {int(counts.argmax())} more than once")
            return kept.contiguous(), len(kept)

        self._resize(checked, None, optimizer)

    @torch.no_grad()
    def _resize(
        self, checked: Callable[[], tuple[Tensor, int]], initial: Tensor | None, optimizer: Optimizer | None
    ) -> None:
        """`checked` gives the old classes that stay, and the new number of classes."""
        parameters, states = self.class_parameters(), {}

        def planned() -> Move:
            if self.captured:
                raise RuntimeError("a CUDA graph holds these weights: set `captured = False`, resize and capture again")
            if optimizer is not None:
                if not isinstance(optimizer, Optimizer):
                    raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
                trained = {p for group in optimizer.param_groups for p in group["params"]}
                if self.weight.requires_grad and self.weight not in trained:
                    raise ValueError("optimizer must be the one that trains this module's weight")
                states.update(
                    {p: (optimizer.state.get(p, {}), state_by_class(optimizer, p)) for p in parameters.values()}
                )
            return self._plan_move(*checked())

        move, values, moved_states = self._agreed(planned), {}, []
        for name, parameter in parameters.items():
            fresh = local(parameter).new_zeros((len(move.fresh), *parameter.shape[1:]))
            if initial is None:
                self._draw(fresh, self._generator())
            elif name == "weight":
                fresh = initial[move.fresh.start : move.fresh.stop].to(fresh.device)
            values[parameter] = move.apply(parameter, fresh)
        for state, starts in states.values():
            moved_states.append((state, {field: move.apply(state[field], starts[field]) for field in sorted(starts)}))
        # Only now, so that running out of memory changes nothing.
        for parameter, value in values.items():
            replace_values(parameter, value)
        for state, fields in moved_states:
            state.update(fields)
        self._moved(move)

    def _plan_move(self, sources: Tensor, num_classes: int) -> Move:
        if checks.is_dtensor(self.weight):
            raise RuntimeError("FSDP2 has laid out these weights for good: resize the module before fully_shard")
        return Move(sources, [Shard.of(self.num_classes, 0, 1)], [Shard.of(num_classes, 0, 1)], None)

    def _agreed(self, planned: Callable[[], Move]) -> Move:
        return planned()

    def _moved(self, move: Move) -> None:
        """For what else a subclass keeps by class."""

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"{self.num_classes}, {self.embedding_size}", super().extra_repr()]))
