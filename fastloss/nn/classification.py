"""The classification losses as modules. Their options are those of the functions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastloss import checks
from fastloss.checks import ANGLE, AT_LEAST_ONE, FINITE, NON_NEGATIVE, POSITIVE, Checked, Labels
from fastloss.losses import classification
from fastloss.losses.head import Head, HeadResult
from fastloss.nn.head import ClassificationHead
from fastloss.nn.options import advances

_ANGULAR_CHOICES = {**ClassificationHead.choices, "past_pi": classification.PAST_PI}


def _as_linear(parameter: Tensor, embedding_size: int, generator: torch.Generator | None) -> None:
    bound = 1 / math.sqrt(embedding_size)
    nn.init.uniform_(parameter, -bound, bound, generator=generator)


class Softmax(ClassificationHead):
    """`fastloss.softmax`, with a bias if `bias=True`."""

    function = classification.softmax
    bias: nn.Parameter | None

    def __init__(self, num_classes: int, embedding_size: int, *, bias: bool = False, **options: Any) -> None:
        checks.flag("bias", bias)
        super().__init__(num_classes, embedding_size, **options)
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(len(self.weight))) if bias else None)
        if self.bias is not None:
            self._draw(self.bias)

    def _initialize(self, parameter: Tensor, generator: torch.Generator | None) -> None:
        _as_linear(parameter, self.embedding_size, generator)

    def _loss(self, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        return classification.softmax(x, self.weight, labels, self.bias, **options)

    def _plain_head(self, x: Tensor) -> Head:
        return Head(None, normalize_weight=False, bias=self.bias)


class _AnnealedHead(ClassificationHead):
    """With `blend_start`, training step t uses max(blend, blend_start / (1 + blend_decay * t))."""

    live_options = {
        "margin": AT_LEAST_ONE,
        "blend": NON_NEGATIVE,
        "blend_start": NON_NEGATIVE,
        "blend_decay": NON_NEGATIVE,
    }
    step: Tensor

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        blend_start: float | None = None,
        blend_decay: float = 0.12,
        **options: Any,
    ) -> None:
        super().__init__(num_classes, embedding_size, **options)
        self.blend_start, self.blend_decay = blend_start, blend_decay
        self.register_buffer("step", self.weight.new_zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if "step" in self._buffers:
            self.step.zero_()

    def _loss(self, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        if self._option("blend_start") is None:
            return super()._loss(x, labels, options)
        start, decay, floor = (
            checks.number(name, value, x, NON_NEGATIVE)
            for name, value in (
                ("blend_start", self._option("blend_start")),
                ("blend_decay", self._option("blend_decay")),
                ("blend", options["blend"]),
            )
        )
        advance = advances(self)
        step = self.step - 1 if self.training and not advance else self.step
        options["blend"] = Checked((start / (1 + decay * step)).clamp(min=floor))
        result = super()._loss(x, labels, options)
        if advance:
            self.step.add_(1)
        return result


class LSoftmax(_AnnealedHead):
    """`fastloss.lsoftmax`. `blend_start` and `blend_decay` anneal the blend."""

    function = classification.lsoftmax

    def _initialize(self, parameter: Tensor, generator: torch.Generator | None) -> None:
        _as_linear(parameter, self.embedding_size, generator)

    def _plain_head(self, x: Tensor) -> Head:
        return Head(None, normalize_weight=False)


class SphereFace(_AnnealedHead):
    """`fastloss.sphereface`. `blend_start` and `blend_decay` anneal the blend."""

    function = classification.sphereface
    live_options = {**_AnnealedHead.live_options, "scale": POSITIVE}


class CosFace(ClassificationHead):
    """`fastloss.cosface`."""

    function = classification.cosface
    live_options = {"margin": FINITE, "scale": POSITIVE}
    takes_sub_centers = True


class ArcFace(ClassificationHead):
    """`fastloss.arcface`."""

    function = classification.arcface
    live_options = {"margin": ANGLE, "scale": POSITIVE}
    choices = _ANGULAR_CHOICES
    takes_sub_centers = True


class MarginSoftmax(ClassificationHead):
    """`fastloss.margin_softmax`."""

    function = classification.margin_softmax
    live_options = {"m1": POSITIVE, "m2": ANGLE, "m3": FINITE, "scale": POSITIVE}
    choices = _ANGULAR_CHOICES
    takes_sub_centers = True
