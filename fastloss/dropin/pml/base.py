"""The choice, at each call, between fastloss and pytorch-metric-learning's own code."""

from typing import Any, ClassVar

from pytorch_metric_learning.losses import BaseMetricLossFunction
from pytorch_metric_learning.utils import common_functions
from torch import Tensor

from fastloss.core.capture import Capturable
from fastloss.dropin.pml.coverage import COSINE, Measure, Replaceable, are_ids, measure_of, plain_numbers, reduction_of
from fastloss.dropin.pml.mined import UNKNOWN, Mined, MinedTuple, MiningRule, with_refs_settled
from fastloss.dropin.pml.miners import rule_of
from fastloss.losses.comparison import Refs

FUSED = "fused"


class FusedLoss(Replaceable, Capturable, BaseMetricLossFunction):
    _measures: ClassVar[tuple[Measure, ...]] = (COSINE,)
    _reductions: ClassVar[tuple[str, ...]] = ("mean", "sum")
    _numbers: ClassVar[tuple[str, ...]] = ()  # attributes that must be plain numbers...
    _positive: ClassVar[tuple[str, ...]] = ()  # ...and those that must be positive ones
    _takes_refs: ClassVar[bool] = False
    last_path: str | None = None  # what `path` would have said of the last call

    def path(self, miner: Any = None) -> str:
        """Either "fused", or why a call with this miner's result runs pytorch-metric-learning's code."""
        return self._path(rule_of(miner))

    def _path(self, rule: MiningRule) -> str:
        if self.replaced_method:
            reason = f"{self.replaced_method} is overridden"
        elif self.collect_stats:
            reason = "it collects statistics"
        elif self.embedding_regularizer is not None or getattr(self, "weight_regularizer", None) is not None:
            reason = "it has a regularizer"
        elif measure_of(self.distance) not in self._measures:
            reason = "its distance is not covered"
        elif reduction_of(self.reducer) not in self._reductions:
            reason = "its reducer is not covered"
        elif not self._covers_options():
            reason = "its options are not covered"
        elif rule.kind != "all" and not self._covers(rule):
            reason = "these indices or this miner are not covered"
        else:
            return FUSED
        return f"pytorch-metric-learning, as {reason}"

    def _covers_options(self) -> bool:
        values = [getattr(self, name) for name in self._positive + self._numbers]
        return plain_numbers(*values) and all(value > 0 for value in values[: len(self._positive)])

    def _covers(self, rule: MiningRule) -> bool:
        return False

    def _fused(
        self, x: Tensor, labels: Tensor, rule: MiningRule, refs: Refs, measure: Measure, reduction: str
    ) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: Any = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
    ) -> Tensor:
        self._note_capture()
        inputs = with_refs_settled(embeddings, labels, ref_emb, ref_labels)
        refs = inputs[2]
        mined = indices_tuple.mined if isinstance(indices_tuple, MinedTuple) else indices_tuple
        if isinstance(mined, Mined):
            rule = mined.rule_for((*inputs[:3], None if refs is None else ref_labels))
        else:
            rule = MiningRule() if mined is None else mined if isinstance(mined, MiningRule) else UNKNOWN
        path = self._path(rule)
        usable = are_ids(labels) and (refs is None or (self._takes_refs and are_ids(ref_labels)))
        self.last_path = (
            path if usable or path != FUSED else "pytorch-metric-learning, as these labels or refs are not covered"
        )
        if self.last_path != FUSED:
            return super().forward(*inputs[:2], mined.indices() if isinstance(mined, Mined) else mined, *inputs[2:])
        assert labels is not None
        common_functions.check_shapes(embeddings, labels)
        others = (
            Refs() if refs is None or ref_labels is None else Refs(refs, ref_labels.to(refs.device), rule.self_index)
        )
        measure, reduction = measure_of(self.distance), reduction_of(self.reducer)
        assert measure is not None
        assert reduction is not None
        return self._fused(embeddings, labels.to(embeddings.device), rule, others, measure, reduction)
