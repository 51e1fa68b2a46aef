"""The base of the modules whose classes may be split over ranks."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastloss import _compat
from fastloss.core import callers, checks
from fastloss.core.checks import Labels
from fastloss.core.head import HeadResult, Subset
from fastloss.distributed import guards
from fastloss.distributed.exchange import Group, agree, check_group
from fastloss.distributed.head import sharded_loss, spread_overflow
from fastloss.distributed.shards import PlainShard, Shard, local, mesh_group, split_of
from fastloss.nn.resizing import Move
from fastloss.nn.weighted import WeightedLoss


class ShardedLoss(WeightedLoss):
    """`shard` describes this rank's block of classes. With a `process_group`, `weight` is that block as a plain
    tensor. Without one, `weight` has all the classes, and may be a DTensor."""

    process_group: "Group | None" = None
    _block: Shard | None = None  # of a plain shard, whose rows cannot say how many classes the other ranks hold
    _gathered_by_fsdp = False  # then `weight` is whole during the model's call, and a DTensor outside it

    def __init__(
        self,
        num_classes: int,
        sub_centers: tuple[int, ...],
        embedding_size: int,
        process_group: "Group | None",
        options: dict[str, Any],
    ) -> None:
        block = Shard.of(checks.integer("num_classes", num_classes, at_least=1), 0, 1)
        if process_group is not None:
            check_group(process_group)
            block = Shard.of(block.num_classes, process_group.rank(), process_group.size())
        super().__init__((block.size, *sub_centers), embedding_size, options)
        self.process_group = process_group
        self._block = block if block.size < block.num_classes else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "process_group" and vars(self).get(name, value) is not value:
            raise ValueError("process_group decides which classes a head holds, so it cannot change; build a new head")
        super().__setattr__(name, value)

    @property
    def shard(self) -> Shard:
        if self._block is not None:
            return self._block
        weight = self.weight
        return split_of(weight)[0] if checks.is_dtensor(weight) else Shard(0, weight.shape[0], weight.shape[0])

    @property
    def num_classes(self) -> int:
        return self.weight.shape[0] if self._block is None else self._block.num_classes

    def _group(self) -> "Group | None":
        """The ranks that hold its classes."""
        return mesh_group(self.weight) if checks.is_dtensor(self.weight) else self.process_group

    def _split(self) -> "tuple[Shard, Group] | None":
        group = self._group()
        return None if group is None else (self.shard, group)

    def class_parameters(self) -> dict[str, nn.Parameter]:
        """Marks a plain shard's each time, as moving or loading a module may have replaced them."""
        parameters = super().class_parameters()
        for parameter in parameters.values():
            if self._block is not None and type(parameter) is nn.Parameter:
                parameter.__class__ = PlainShard
                vars(parameter).update(shard=self._block, process_group=self.process_group)
        return parameters

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and self._block is not None and checks.is_dtensor(param):
            raise RuntimeError(f"FSDP cannot wrap a sharded head, which {guards.ADVICE}")
        super().register_parameter(name, param)
        if name == "weight" and checks.is_dtensor(param) and not self._gathered_by_fsdp:
            self._gathered_by_fsdp = any(callers.named(["fully_shard"]))

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        if self._block is not None or checks.is_dtensor(self.weight):
            guards.refuse_ddp(cast(Group, self._group()))
        if self._block is not None:
            guards.refuse_trainers()
            self.class_parameters()
        return super().named_modules(memo, prefix, remove_duplicate)

    def _generator(self) -> torch.Generator | None:
        """Ranks are often seeded alike, and would then all start from the same rows."""
        weight, group = self.weight, self._group()
        if weight.is_meta or group is None or group.size() == 1:
            return None
        place = group.rank() if self._block is None else self._block.first
        return torch.Generator(weight.device).manual_seed(int(torch.randint(2**62, (), device="cpu")) + place)

    @_compat.disable_compile
    def _across_ranks(
        self,
        loss: Callable[[Tensor, Tensor, dict[str, Any], Subset], HeadResult],
        x: Tensor,
        labels: Labels,
        options: dict[str, Any],
    ) -> HeadResult:
        group = cast(Group, self._group())
        self._refuse_sparse_dtensor(self.weight)
        for parameter in self.class_parameters().values():
            # A DTensor shares its overflows itself. A parameter may have been replaced or unfrozen since the last step.
            if parameter.requires_grad and not checks.is_dtensor(parameter):
                hooks = _compat.accumulation_hooks(parameter)
                if not any(getattr(hook, "func", None) is spread_overflow for hook in hooks):
                    parameter.register_post_accumulate_grad_hook(partial(spread_overflow, group=group))
        return sharded_loss(loss, x, local(self.weight), labels, options, self.shard, group)

    def _plan_move(self, sources: Tensor, num_classes: int) -> Move:
        if (group := self._group()) is None or self._gathered_by_fsdp:
            return super()._plan_move(sources, num_classes)
        split, ranks = Shard.of, group.size()
        if checks.is_dtensor(self.weight):
            split = Shard.chunk
            Shard.check_mesh(num_classes, cast(Any, self.weight).device_mesh)
        old, new = ([split(count, rank, ranks) for rank in range(ranks)] for count in (self.num_classes, num_classes))
        return Move(sources, old, new, group)

    def _agreed(self, planned: Callable[[], Move]) -> Move:
        if (group := self._group()) is None:
            return planned()
        moves = []

        def described() -> list[Tensor]:
            moves.append(move := planned())
            checksum = zlib.crc32(move.sources.numpy().data, move.new[0].num_classes)
            return [move.sources.new_empty((0, checksum))]  # ranks compare the widths

        agree(group, described)
        return moves[0]

    def _moved(self, move: Move) -> None:
        if self._block is not None:
            self._block = move.new[move.rank]
            for parameter in self.class_parameters().values():
                vars(parameter)["shard"] = self._block

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._block is not None:
            destination[f"{prefix}shard"] = torch.tensor(self._block, device="cpu").as_subclass(guards.ShardNote)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes this rank's block, or a whole tensor."""
        note = state_dict.pop(f"{prefix}shard", None)
        if note is not None and (saved := Shard(*note.tolist())) != self.shard:
            raise ValueError(
                f"this head holds {self.shard}, and the state_dict {saved}; "
                "fastloss.distributed.save and load move a head to other ranks"
            )
        for name, parameter in self.class_parameters().items():
            value = state_dict.get(prefix + name)
            sharded = self._block is not None or checks.is_dtensor(parameter)
            if sharded and isinstance(value, Tensor) and not checks.is_dtensor(value):
                state_dict[prefix + name] = self._own_part(value, parameter)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _own_part(self, value: Tensor, parameter: Any) -> Tensor:
        if value.shape[:1] == (self.num_classes,):
            value = value[self.shard.rows].clone()
        if not checks.is_dtensor(parameter) or value.shape != local(parameter).shape:
            return value
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        return type(parameter.data).from_local(value, parameter.device_mesh, parameter.placements, **layout)
