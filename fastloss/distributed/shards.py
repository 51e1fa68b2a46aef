"""Which classes a rank holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor


class Shard(NamedTuple):
    """A contiguous block of classes."""

    first: int
    size: int
    num_classes: int

    @classmethod
    def of(cls, num_classes: int, rank: int, ranks: int) -> "Shard":
        """The first `num_classes % ranks` ranks hold one class more."""
        if num_classes < ranks:
            raise ValueError(f"num_classes must be at least the number of ranks, {ranks}, got {num_classes}")
        size, larger = divmod(num_classes, ranks)
        return cls(rank * size + min(rank, larger), size + (rank < larger), num_classes)

    def __str__(self) -> str:
        return f"classes {self.first} to {self.first + self.size - 1} of {self.num_classes}"


# Every module that holds a shard, so that a checkpoint can tell which of an optimizer's parameters are split.
HOLDERS: WeakSet[Any] = WeakSet()


def sharded_parameters() -> Iterator[tuple[Tensor, Shard]]:
    for holder in HOLDERS:
        yield from ((parameter, holder.shard) for parameter in holder.class_parameters().values())
