"""A miner's result that lists its indices only if someone looks at them.

A drop-in loss looks at the rule instead, and mines inside its kernels.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastloss import _compat
from fastloss.dropin.pml.coverage import Measure

Inputs = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # embeddings, labels, ref_emb, ref_labels


class MiningRule(NamedTuple):
    """Which pairs or triplets a loss is to use."""

    kind: str = "all"  # or "margin", "batch_hard", "multi_similarity", or "unknown"
    measure: Measure | None = None
    margin: float = 0.0  # multi-similarity's epsilon too
    triplets: str = "all"  # the margin miner's `type_of_triplets`
    self_index: Tensor | None = None  # each row's own place in a memory


UNKNOWN = MiningRule("unknown")


def with_refs_settled(embeddings: Tensor, labels: Any, ref_emb: Tensor | None, ref_labels: Any) -> Inputs:
    """That library takes the same label tensor, passed twice, to mean that each row is its own ref."""
    if ref_emb is None or (ref_emb is embeddings and ref_labels is labels):
        return embeddings, labels, None, None
    return embeddings, labels, ref_emb, labels.clone() if ref_labels is labels and labels is not None else ref_labels


def _identity(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    version = None if tensor.is_inference() else _compat.version(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, version


class Mined:
    def __init__(self, rule: MiningRule, inputs: Inputs, size: int, mine: Callable[..., tuple[Tensor, ...]]) -> None:
        self.rule, self.size, self.mine = rule, size, mine
        self.listed: tuple[Tensor, ...] | None = None
        self.copies = [None if t is None else t.detach().clone() for t in inputs]  # the originals may be changed
        if torch.compiler.is_compiling():
            self.inputs, self.identities = list(inputs), None
        else:  # held, so that no other tensor can take their addresses
            self.inputs = [None if t is None else t.detach() for t in inputs]
            self.identities = [_identity(t) for t in inputs]

    def rule_for(self, inputs: Inputs) -> MiningRule:
        """Indices that have been handed out may have been edited."""
        if self.identities is None or torch.compiler.is_compiling():
            same = all(given is held for given, held in zip(inputs, self.inputs, strict=True))
        else:
            same = self.identities == [_identity(t) for t in inputs]
        return self.rule if same and self.listed is None else UNKNOWN

    def indices(self) -> tuple[Tensor, ...]:
        if self.listed is None:
            self.listed = tuple(self.mine(*with_refs_settled(*self.copies)))  # type: ignore[arg-type]
        return self.listed

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.indices())

    def __getitem__(self, place: Any) -> Any:
        return self.indices()[place]


class _LazyIndex(Tensor):
    """For `torch.cat(indices_tuple)`, which reads a tuple's items without calling its methods."""

    mined: Mined
    place: int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [list(a) if isinstance(a, MinedTuple) else a for a in args]
        args, kwargs = _compat.map_leaves_of_type(cls, lambda lazy: lazy.mined[lazy.place], (args, kwargs or {}))
        return function(*args, **kwargs)


class MinedTuple(tuple):
    """`Mined` as the real tuple that other code checks for."""

    mined: Mined

    def __new__(cls, mined: Mined) -> "MinedTuple":
        items = [_compat.make_subclass(_LazyIndex, mined.copies[1]) for _ in range(mined.size)]
        for place, item in enumerate(items):
            item.mined, item.place = mined, place
        result = super().__new__(cls, items)
        result.mined = mined
        return result

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.mined)

    def __getitem__(self, place: Any) -> Any:
        return self.mined[place]

    def __reduce__(self) -> Any:
        return tuple, (self.mined.indices(),)
