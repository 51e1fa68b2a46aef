"""Miners whose work is left to the loss's kernels."""

import copy
from functools import partial
from typing import Any, ClassVar

import torch
from pytorch_metric_learning import miners as original
from pytorch_metric_learning.utils import common_functions
from torch import Tensor

from fastloss import _compat
from fastloss.core.capture import Capturable
from fastloss.dropin.pml.coverage import COSINE, Replaceable, measure_of, plain_numbers
from fastloss.dropin.pml.mined import UNKNOWN, Mined, MinedTuple, MiningRule, with_refs_settled

__all__ = ["BatchHardMiner", "MultiSimilarityMiner", "TripletMarginMiner"]


def __getattr__(name: str) -> Any:
    return getattr(original, name)


def _count(name: str, size: int, place: int) -> property:
    """One of the counts that a miner keeps of its last call. Reading it lists the indices."""

    def read(miner: "_LazyMiner") -> int:
        if miner._last is not None and len(miner._last) == size:
            return len(miner._last[place])
        if name not in vars(miner):
            raise AttributeError(name)
        return vars(miner)[name]

    return property(read, lambda miner, value: vars(miner).__setitem__(name, value))


class _LazyMiner(Replaceable, Capturable, original.BaseMiner):
    _size: ClassVar[int] = 3
    _settings: ClassVar[tuple[str, ...]] = ()
    _last: Mined | None = None
    num_triplets = _count("num_triplets", 3, 0)
    num_pos_pairs = _count("num_pos_pairs", 4, 0)
    num_neg_pairs = _count("num_neg_pairs", 4, 2)

    def _rule(self) -> MiningRule:
        raise NotImplementedError

    def rule(self) -> MiningRule:
        """What this miner does, as far as fastloss can do it."""
        covered = not (self.collect_stats or self.replaced_method) and measure_of(self.distance) is not None
        return self._rule() if covered else UNKNOWN

    def forward(
        self, embeddings: Tensor, labels: Tensor, ref_emb: Tensor | None = None, ref_labels: Tensor | None = None
    ) -> Any:
        self._note_capture()
        rule, self._last = self.rule(), None
        # Against itself under other labels, a batch is mined by rules of its own.
        if rule.kind == "unknown" or (ref_emb is embeddings and ref_labels is not labels):
            return super().forward(*with_refs_settled(embeddings, labels, ref_emb, ref_labels))
        common_functions.check_shapes(embeddings, labels)
        refs = (None, None) if ref_emb is None or ref_emb is embeddings else (ref_emb, ref_labels)
        settings = {name: getattr(self, name) for name in self._settings}
        self._last = Mined(
            rule, (embeddings, labels, refs[0], refs[1]), self._size, partial(_list_indices, self, settings)
        )
        return self._last if torch.compiler.is_compiling() else MinedTuple(self._last)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last": None}


@_compat.disable_compile
def _list_indices(miner: _LazyMiner, settings: dict[str, Any], *inputs: Tensor | None) -> tuple[Tensor, ...]:
    as_it_was = copy.copy(miner)
    as_it_was.captured = False
    for name, value in settings.items():
        setattr(as_it_was, name, value)
    return original.BaseMiner.forward(as_it_was, *inputs)


class TripletMarginMiner(_LazyMiner, original.TripletMarginMiner):
    """pytorch-metric-learning's class, with its arguments. A fused loss does its mining, and lists no indices.

    Example:
        >>> from fastloss.dropin.pml import losses, miners
        >>> losses.TripletMarginLoss().path(miners.TripletMarginMiner())
        'fused'
    """

    _settings = ("margin", "type_of_triplets")

    def _rule(self) -> MiningRule:
        if not plain_numbers(self.margin):
            return UNKNOWN
        return MiningRule("margin", measure_of(self.distance), self.margin, self.type_of_triplets)


class BatchHardMiner(_LazyMiner, original.BatchHardMiner):
    """pytorch-metric-learning's class, with its arguments. A fused loss does its mining, and lists no indices.

    Example:
        >>> from fastloss.dropin.pml import losses, miners
        >>> losses.TripletMarginLoss().path(miners.BatchHardMiner())
        'fused'
    """

    _settings = ("pos_strategy", "neg_strategy", "allowed_pos_range", "allowed_neg_range")

    def _rule(self) -> MiningRule:
        plain = [getattr(self, name) for name in self._settings] == ["hard", "hard", None, None]
        return MiningRule("batch_hard", measure_of(self.distance)) if plain else UNKNOWN


class MultiSimilarityMiner(_LazyMiner, original.MultiSimilarityMiner):
    """pytorch-metric-learning's class, with its arguments. A fused loss does its mining, and lists no indices.

    Example:
        >>> from fastloss.dropin.pml import losses, miners
        >>> losses.MultiSimilarityLoss().path(miners.MultiSimilarityMiner())
        'fused'
    """

    _size, _settings = 4, ("epsilon",)

    def _rule(self) -> MiningRule:
        covered = measure_of(self.distance) == COSINE and plain_numbers(self.epsilon)
        return MiningRule("multi_similarity", COSINE, self.epsilon) if covered else UNKNOWN


def rule_of(miner: Any) -> MiningRule:
    return MiningRule() if miner is None else miner.rule() if isinstance(miner, _LazyMiner) else UNKNOWN
