"""The classification losses as modules. Their options are those of the functions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastloss.core import checks
from fastloss.core.checks import ANGLE, AT_LEAST_ONE, FINITE, NON_NEGATIVE, POSITIVE, Checked, Labels, Number
from fastloss.core.head import HeadResult
from fastloss.distributed.shards import local
from fastloss.losses import classification
from fastloss.losses.head import Head
from fastloss.nn.head import ClassificationHead
from fastloss.nn.recomputation import Call

_ANGULAR_CHOICES = {**ClassificationHead.choices, "past_pi": classification.PAST_PI}


def _as_linear(parameter: Tensor, embedding_size: int, generator: torch.Generator | None) -> None:
    bound = 1 / math.sqrt(embedding_size)
    nn.init.uniform_(parameter, -bound, bound, generator=generator)


class Softmax(ClassificationHead):
    """`fastloss.softmax`, with a bias if `bias=True`."""

    function = classification.softmax
    normalizes_weight = False
    bias: nn.Parameter | None

    def __init__(self, num_classes: int, embedding_size: int, *, bias: bool = False, **options: Any) -> None:
        checks.flag("bias", bias)
        super().__init__(num_classes, embedding_size, **options)
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(len(self.weight))) if bias else None)
        if self.bias is not None:
            self._reset("bias")

    def _draw(self, rows: Tensor, generator: torch.Generator | None) -> None:
        _as_linear(rows, self.embedding_size, generator)

    def _loss(self, call: Call, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        return classification.softmax(x, local(self.weight), labels, local(self.bias), **options)

    def _plain_head(self, x: Tensor) -> Head:
        return Head(None, normalize_weight=False, bias=local(self.bias))


class _AnnealedHead(ClassificationHead):
    """With `blend_start`, training step t uses max(blend, blend_start / (1 + blend_decay * t))."""

    live_options = {
        "margin": AT_LEAST_ONE,
        "blend": NON_NEGATIVE,
        "blend_start": NON_NEGATIVE,
        "blend_decay": NON_NEGATIVE,
    }
    optional = ("blend_start", "scale")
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
        self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=self.weight.device))

    def _reset(self, name: str) -> None:
        if name == "step":
            self.step.zero_()
        else:
            super()._reset(name)

    def _loss(self, call: Call, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        blend = call.once("blend", lambda: self._annealed(call, x, options["blend"]))
        if blend is None:
            return super()._loss(call, x, labels, options)
        result = super()._loss(call, x, labels, options | {"blend": Checked(blend, NON_NEGATIVE)})
        if call.advances:
            self.step.add_(1)
        return result

    def _annealed(self, call: Call, x: Tensor, floor: Number) -> Tensor | None:
        if self._option("blend_start") is None:
            return None
        start = checks.number("blend_start", self._option("blend_start"), x, NON_NEGATIVE)
        decay = checks.number("blend_decay", self._option("blend_decay"), x, NON_NEGATIVE)
        step = call.read(self.step).to(torch.promote_types(x.dtype, torch.float32))
        return (start / (1 + decay * step)).clamp(min=checks.number("blend", floor, x, NON_NEGATIVE))


class LSoftmax(_AnnealedHead):
    """`fastloss.lsoftmax`. `blend_start` and `blend_decay` anneal the blend."""

    function = classification.lsoftmax
    normalizes_weight = False

    def _draw(self, rows: Tensor, generator: torch.Generator | None) -> None:
        _as_linear(rows, self.embedding_size, generator)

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
    optional = ("past_pi",)
    live_options = {"m1": POSITIVE, "m2": ANGLE, "m3": FINITE, "scale": POSITIVE}
    choices = _ANGULAR_CHOICES
    takes_sub_centers = True
