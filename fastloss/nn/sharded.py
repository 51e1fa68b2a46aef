"""The base of the modules whose classes may be split over ranks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastloss.distributed import guards
from fastloss.distributed.exchange import Group, check_group
from fastloss.distributed.head import spread_overflow
from fastloss.distributed.shards import HOLDERS, Shard
from fastloss.nn.weighted import WeightedLoss


class ShardedLoss(WeightedLoss):
    """With a `process_group`, `weight` holds this rank's block of classes, which `shard` describes."""

    def __init__(self, num_classes: int, embedding_size: int, process_group: "Group | None") -> None:
        super().__init__(num_classes, embedding_size)
        self.process_group = process_group
        self.shard = Shard.of(self.num_classes, 0, 1)
        if process_group is not None:
            check_group(process_group)
            self.shard = Shard.of(self.num_classes, process_group.rank(), process_group.size())
        self._register()

    @property
    def _is_split(self) -> bool:
        return self.shard.size < self.num_classes

    def _register(self) -> None:
        if self._is_split:
            HOLDERS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def class_parameters(self) -> dict[str, Tensor]:
        """Those with a row for each class."""
        return {name: p for name in ("weight", "bias") if (p := self._parameters.get(name)) is not None}

    def _draw(self, parameter: Tensor) -> None:
        if not self._is_split or parameter.is_meta:
            return super()._draw(parameter)
        # Ranks are often seeded alike, and would then all start from the same rows.
        seed = int(torch.randint(2**62, (), device="cpu")) + self.shard.first
        self._initialize(parameter, torch.Generator(parameter.device).manual_seed(seed))

    def _share_overflows(self, group: Group) -> None:
        """Called at each step, as a parameter may have been replaced, copied or unfrozen since the last."""
        for parameter in self.class_parameters().values():
            hooks = parameter._post_accumulate_grad_hooks or {}
            if parameter.requires_grad and not any(getattr(h, "func", None) is spread_overflow for h in hooks.values()):
                parameter.register_post_accumulate_grad_hook(partial(spread_overflow, group=group))

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        if self._is_split and self.process_group is not None:
            names = (f"{prefix}.{name}".removeprefix(".") for name in self.class_parameters())
            guards.refuse_ddp(list(names), self.process_group)
        return super().named_modules(memo, prefix, remove_duplicate)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and hasattr(value, "device_mesh") and self._is_split:
            raise RuntimeError(f"FSDP cannot wrap a sharded head, which {guards.ADVICE}")
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_split:
            destination[f"{prefix}shard"] = torch.tensor(self.shard, device="cpu").as_subclass(guards.ShardNote)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.pop(f"{prefix}shard", None)
        if saved is not None and (shard := Shard(*saved.tolist())) != self.shard:
            raise ValueError(
                f"this head holds {self.shard}, and the state_dict {shard}; "
                "fastloss.distributed.save and load move a head to other ranks"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
