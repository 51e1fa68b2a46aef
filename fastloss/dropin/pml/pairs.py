"""The pair losses."""

import math
from typing import Any, ClassVar, cast

import torch
from pytorch_metric_learning import losses as original
from pytorch_metric_learning.utils import common_functions
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_triplets
from torch import Tensor

import fastloss
from fastloss._compat import replaced
from fastloss.core import checks
from fastloss.dropin import NO_LABEL
from fastloss.dropin.pml.base import FusedLoss
from fastloss.dropin.pml.coverage import COSINE, Measure, measure_of, reduction_of
from fastloss.dropin.pml.mined import MiningRule
from fastloss.formulas import pairs
from fastloss.formulas.tracing import Pool
from fastloss.losses.comparison import Pooled, Refs, Triplets, compare
from fastloss.losses.pairs import circle_terms, multi_similarity_terms, npair_terms, supcon_terms

_DISTANCES = (COSINE, *(Measure(name, normalize) for name in ("euclidean", "squared") for normalize in (True, False)))
_SIMILARITIES = (COSINE, Measure("dot", False))


class PairLoss(FusedLoss):
    _reductions: ClassVar[tuple[str, ...]] = ("mean", "sum", "mean_active")
    _takes_refs = True

    def _terms(self, x: Tensor, rule: MiningRule, measure: Measure) -> Pooled | Triplets:
        raise NotImplementedError

    def _fused(
        self, x: Tensor, labels: Tensor, rule: MiningRule, refs: Refs, measure: Measure, reduction: str
    ) -> Tensor:
        checks.embeddings("embeddings", x)
        return cast(Tensor, compare(x, labels, self._terms(x, rule, measure), reduction, NO_LABEL, refs))


class ContrastiveLoss(PairLoss, original.ContrastiveLoss):
    """pytorch-metric-learning's class, with its arguments. Its terms are not `fastloss.contrastive`'s.

    At distance d, a positive pair adds max(d - pos_margin, 0) and a negative pair max(neg_margin - d, 0).

    Example:
        >>> loss = fastloss.dropin.pml.losses.ContrastiveLoss()
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _measures, _numbers = _DISTANCES, ("pos_margin", "neg_margin")

    def _terms(self, x: Tensor, rule: MiningRule, measure: Measure) -> Pooled:
        margins = {"near": self.pos_margin, "far": self.neg_margin}
        return Pooled(
            positives=Pool(pairs.hinge_positive, "sum"),
            negatives=Pool(pairs.hinge_negative, "sum"),
            combine=pairs.over_each_kind,
            numbers={name: 1 - margin for name, margin in margins.items()} if measure == COSINE else margins,
            measure=measure.name,
            normalize=measure.normalize,
            split=True,
            symmetric=True,
        )


class TripletMarginLoss(PairLoss, original.TripletMarginLoss):
    """pytorch-metric-learning's class, with its arguments. It runs as `fastloss.triplet` does.

    Example:
        >>> loss = fastloss.dropin.pml.losses.TripletMarginLoss(margin=0.2)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _measures, _numbers = _DISTANCES, ("margin",)

    def _covers_options(self) -> bool:
        return super()._covers_options() and not self.swap and self.triplets_per_anchor == "all"

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor, ref_labels: Any
    ) -> dict[str, Any]:
        """With `swap`, that library reads a positive's distance to a negative as if the positive were an anchor."""
        if not self.swap or ref_emb is embeddings:
            return super().compute_loss(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        common_functions.labels_or_indices_tuple_required(labels, indices_tuple)
        triplets = convert_to_triplets(indices_tuple, labels, ref_labels, t_per_anchor=self.triplets_per_anchor)
        # In one set of rows, the anchors and then the refs in use, it reads the right one.
        used, places = torch.stack(triplets[1:]).unique(return_inverse=True)
        rows = torch.cat([embeddings, ref_emb[used]])
        result = super().compute_loss(rows, None, (triplets[0], *(places + len(embeddings))), rows, None)
        if result["loss"]["indices"] is not None:
            result["loss"]["indices"] = triplets
        return result

    def _covers(self, rule: MiningRule) -> bool:
        own = measure_of(self.distance)
        assert own is not None
        if rule.kind == "multi_similarity":
            # It drops only triplets whose cosines differ by epsilon or more, which a small margin leaves inactive.
            widest = self.margin * {"euclidean": 2.0, "squared": 0.5, "cosine": 1.0}[own.name]
            zeros_count = self.smooth_loss or reduction_of(self.reducer) == "mean"
            return own.normalize and widest <= rule.margin and rule.margin > 0 and not zeros_count
        if rule.kind == "batch_hard":  # any of these distances orders the pairs alike
            return rule.measure in _DISTANCES and rule.measure.normalize == own.normalize  # type: ignore[union-attr]
        return rule.kind == "margin" and rule.measure == own

    def _terms(self, x: Tensor, rule: MiningRule, measure: Measure) -> Triplets:
        lower, upper = -math.inf, math.inf
        if rule.kind == "margin":
            windows = {
                "easy": (rule.margin, upper),
                "hard": (lower, min(rule.margin, 0.0)),
                "semihard": (0.0, rule.margin),
            }
            lower, upper = windows.get(rule.triplets, (lower, rule.margin))
        mining = "batch_hard" if rule.kind == "batch_hard" else "window"
        return Triplets(self.margin, mining, *measure, bool(self.smooth_loss), lower, upper)


class _FilteredLoss(PairLoss):
    def _covers(self, rule: MiningRule) -> bool:
        return rule.kind == "multi_similarity"

    def _filtered(self, terms: Pooled, rule: MiningRule) -> Pooled:
        if rule.kind == "all":
            return terms
        # In a memory each row meets its own copy, which that library drops only after mining.
        return replaced(terms, epsilon=rule.margin, least_positive=math.inf if rule.self_index is None else 1.0)


class MultiSimilarityLoss(_FilteredLoss, original.MultiSimilarityLoss):
    """pytorch-metric-learning's class, with its arguments. It runs as `fastloss.multi_similarity` does.

    Example:
        >>> loss = fastloss.dropin.pml.losses.MultiSimilarityLoss()
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _numbers, _positive = ("base",), ("alpha", "beta")

    def _terms(self, x: Tensor, rule: MiningRule, measure: Measure) -> Pooled:
        return self._filtered(multi_similarity_terms(x, self.alpha, self.beta, self.base, None), rule)


class CircleLoss(_FilteredLoss, original.CircleLoss):
    """pytorch-metric-learning's class, with its arguments. It runs as `fastloss.circle` does.

    Example:
        >>> loss = fastloss.dropin.pml.losses.CircleLoss()
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _reductions, _numbers, _positive = ("mean_active", "sum"), ("m",), ("gamma",)

    def _covers_options(self) -> bool:
        derived = (self.op, self.on, self.delta_p, self.delta_n)
        return super()._covers_options() and derived == (1 + self.m, -self.m, 1 - self.m, self.m)

    def _terms(self, x: Tensor, rule: MiningRule, measure: Measure) -> Pooled:
        return self._filtered(circle_terms(x, self.m, self.gamma), rule)


class NTXentLoss(PairLoss, original.NTXentLoss):
    """pytorch-metric-learning's class, with its arguments. It runs as `fastloss.npair` does, at scale 1 / temperature.

    Example:
        >>> loss = fastloss.dropin.pml.losses.NTXentLoss(temperature=0.1)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _measures, _reductions, _positive = _SIMILARITIES, ("mean", "sum"), ("temperature",)

    def _terms(self, x: Tensor, rule: MiningRule, measure: Measure) -> Pooled:
        return npair_terms(x, 1 / self.temperature, measure.normalize)


class SupConLoss(PairLoss, original.SupConLoss):
    """pytorch-metric-learning's class, with its arguments. It runs as `fastloss.supcon` does, at scale 1 / temperature.

    Example:
        >>> loss = fastloss.dropin.pml.losses.SupConLoss()
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _measures, _positive = _SIMILARITIES, ("temperature",)

    def _terms(self, x: Tensor, rule: MiningRule, measure: Measure) -> Pooled:
        terms = supcon_terms(x, 1 / self.temperature)
        return replaced(terms, normalize=measure.normalize, combine=pairs.supcon_active_anchor)

    def _fused(
        self, x: Tensor, labels: Tensor, rule: MiningRule, refs: Refs, measure: Measure, reduction: str
    ) -> Tensor:
        # Its formula counts the anchors above 0, so "mean" is the mean over those.
        loss = super()._fused(x, labels, rule, refs, measure, "mean" if reduction == "mean_active" else "sum")
        ids = labels if refs.labels is None else torch.cat([labels, cast(Tensor, refs.labels)])
        has_negatives = (ids != ids[:1]).any()  # without any, that library gives 0
        return loss * has_negatives / (max(x.shape[0], 1) if reduction == "mean" else 1)


class NPairsLoss(FusedLoss, original.NPairsLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.npair` on each class's first two rows.

    Example:
        >>> loss = fastloss.dropin.pml.losses.NPairsLoss()
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _measures = _SIMILARITIES
    _counted: Tensor | int = 0

    @property
    def num_pairs(self) -> int:
        return int(self._counted)

    @num_pairs.setter
    def num_pairs(self, count: int) -> None:
        self._counted = count

    def _fused(
        self, x: Tensor, labels: Tensor, rule: MiningRule, refs: Refs, measure: Measure, reduction: str
    ) -> Tensor:
        ordered, order = labels.sort(stable=True)
        repeats = ordered[1:] == ordered[:-1]
        starts = repeats & ~torch.nn.functional.pad(repeats, (1, 0))[:-1]
        self._counted = starts.sum()
        if x.is_cpu and not torch.compiler.is_compiling():
            places = ids = starts.nonzero()[:, 0]
        else:  # a fixed length, so that the host does not wait
            places = (~starts).argsort(stable=True)[: x.shape[0] // 2]
            ids = torch.where(starts[places], places, NO_LABEL)
        anchors, positives = x[torch.stack([order[places], order[places + 1]])]
        options = {"normalize": measure.normalize, "reduction": reduction, "ignore_index": NO_LABEL}
        return fastloss.npair(anchors, ids, refs=positives, ref_labels=ids, **options)  # type: ignore[arg-type]
