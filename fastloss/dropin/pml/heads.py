"""The losses that hold class weights. That library stores a head's as [D, C]."""

import math
from typing import Any

import torch
from pytorch_metric_learning import losses as original
from torch import Tensor, nn

import fastloss
from fastloss import _compat
from fastloss.dropin import NO_LABEL
from fastloss.dropin.pml.base import FusedLoss
from fastloss.dropin.pml.coverage import COSINE, Measure
from fastloss.dropin.pml.mined import MiningRule
from fastloss.losses.comparison import Refs
from fastloss.nn.resettable import Resettable


class _WeightedLoss(FusedLoss, Resettable):
    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if not self._awaits_values:
            self._note_meta()

    def _reset(self, name: str) -> None:
        if name in ("W", "proxies"):
            self.weight_init_func(getattr(self, name))

    def get_logits(self, embeddings: Tensor) -> Tensor:
        """That library counts on its last call having narrowed the weights to the embeddings' dtype."""
        stored = self.proxies if hasattr(self, "proxies") else self.W
        return super().get_logits(embeddings.to(torch.promote_types(embeddings.dtype, stored.dtype)))

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        raise NotImplementedError

    def _fused(
        self, x: Tensor, labels: Tensor, rule: MiningRule, refs: Refs, measure: Measure, reduction: str
    ) -> Tensor:
        holds_proxies = "proxies" in _compat.own_parameters(self)
        stored = self.proxies if holds_proxies else self.W
        wider = torch.promote_types(stored.dtype, x.dtype)
        if stored.device != x.device or stored.dtype != wider:  # as that library does, though it also narrows
            stored.data = stored.data.to(x.device, wider)
        return self._loss(x, stored if holds_proxies else stored.T, labels, reduction=reduction, ignore_index=NO_LABEL)


class ArcFaceLoss(_WeightedLoss, original.ArcFaceLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.arcface`, with `margin` in degrees.

    Example:
        >>> loss = fastloss.dropin.pml.losses.ArcFaceLoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _numbers, _positive = ("margin",), ("scale",)

    def _covers_options(self) -> bool:
        return super()._covers_options() and abs(self.margin) < math.pi

    def init_margin(self) -> None:
        super().init_margin()
        self.margin: float = float(self.margin)  # torch.compile would take NumPy's float for a tensor

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        past_pi = "linear" if self.margin >= 0 else "wrap"
        return fastloss.arcface(x, weight, labels, margin=self.margin, scale=self.scale, past_pi=past_pi, **common)


class SubCenterArcFaceLoss(ArcFaceLoss, original.SubCenterArcFaceLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.arcface` with sub-centers.

    Example:
        >>> loss = fastloss.dropin.pml.losses.SubCenterArcFaceLoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        return super()._loss(x, weight.unflatten(0, (-1, self.sub_centers)), labels, **common)


class CosFaceLoss(_WeightedLoss, original.CosFaceLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.cosface`.

    Example:
        >>> loss = fastloss.dropin.pml.losses.CosFaceLoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _numbers, _positive = ("margin",), ("scale",)

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        return fastloss.cosface(x, weight, labels, margin=self.margin, scale=self.scale, **common)


class NormalizedSoftmaxLoss(_WeightedLoss, original.NormalizedSoftmaxLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.cosface` with no margin.

    Example:
        >>> loss = fastloss.dropin.pml.losses.NormalizedSoftmaxLoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _positive = ("temperature",)

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        return fastloss.cosface(x, weight, labels, margin=0.0, scale=1 / self.temperature, **common)


class _MultipleOfAngle(_WeightedLoss):
    _positive = ("margin", "scale")

    def init_margin(self) -> None:
        with torch.device("cpu"):  # it reads its own tensors, which it cannot under `from_pretrained`
            super().init_margin()

    def _covers_options(self) -> bool:
        return super()._covers_options() and isinstance(self.margin, int)

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.scale == 1 else x * self.scale


class LargeMarginSoftmaxLoss(_MultipleOfAngle, original.LargeMarginSoftmaxLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.lsoftmax` with no blend.

    Example:
        >>> loss = fastloss.dropin.pml.losses.LargeMarginSoftmaxLoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        return fastloss.lsoftmax(self._scaled(x), weight, labels, margin=self.margin, blend=0.0, **common)


class SphereFaceLoss(_MultipleOfAngle, original.SphereFaceLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.sphereface`.

    Example:
        >>> loss = fastloss.dropin.pml.losses.SphereFaceLoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        return fastloss.sphereface(self._scaled(x), weight, labels, margin=self.margin, **common)


class ProxyNCALoss(_WeightedLoss, original.ProxyNCALoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.proxy_nca` with `include_positive`.

    Example:
        >>> loss = fastloss.dropin.pml.losses.ProxyNCALoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _measures, _positive = (Measure("squared", True), COSINE), ("softmax_scale",)

    def __init__(self, num_classes: int, embedding_size: int, **kwargs: Any) -> None:
        super().__init__(num_classes, embedding_size, **kwargs)
        self.proxy_labels = self._one_proxy_a_class = torch.arange(num_classes, device="cpu")  # never on meta

    def _covers_options(self) -> bool:
        return super()._covers_options() and self.proxy_labels is self._one_proxy_a_class

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        scale = self.softmax_scale / 2 if self.distance.is_inverted else self.softmax_scale
        return fastloss.proxy_nca(x, weight, labels, scale=scale, include_positive=True, **common)


class ProxyAnchorLoss(_WeightedLoss, original.ProxyAnchorLoss):
    """pytorch-metric-learning's class, with its arguments. It runs `fastloss.proxy_anchor`.

    Example:
        >>> loss = fastloss.dropin.pml.losses.ProxyAnchorLoss(num_classes=1000, embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    _reductions, _numbers, _positive = ("divisor",), ("margin",), ("alpha",)

    def _loss(self, x: Tensor, weight: Tensor, labels: Tensor, **common: Any) -> Any:
        return fastloss.proxy_anchor(x, weight, labels, alpha=self.alpha, margin=self.margin, ignore_index=NO_LABEL)
