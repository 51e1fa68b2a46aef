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
from fastloss.losses.rows import Head
from fastloss.nn.head import ClassificationHead
from fastloss.nn.recomputation import Call

_ANGULAR_CHOICES = {**ClassificationHead.choices, "past_pi": classification.PAST_PI}


def _as_linear(parameter: Tensor, embedding_size: int, generator: torch.Generator | None) -> None:
    bound = 1 / math.sqrt(embedding_size)
    nn.init.uniform_(parameter, -bound, bound, generator=generator)


class Softmax(ClassificationHead):
    """Plain softmax, as a head that holds its class weights.

    Cross-entropy over x @ weight.T + bias.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        bias: Whether there is a [C] bias.
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.softmax`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.Softmax(1000, 64, bias=True)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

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
    """L-Softmax (Liu et al., ICML 2016), as a head that holds its class weights.

    Cross-entropy over |x| |w| cos(theta), with the target's angle theta multiplied by `margin`.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        blend_start, blend_decay: Training step t takes the blend max(blend, blend_start / (1 + blend_decay * t)).
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.lsoftmax`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.LSoftmax(1000, 64, blend_start=1000.0)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = classification.lsoftmax
    normalizes_weight = False

    def _draw(self, rows: Tensor, generator: torch.Generator | None) -> None:
        _as_linear(rows, self.embedding_size, generator)

    def _plain_head(self, x: Tensor) -> Head:
        return Head(None, normalize_weight=False)


class SphereFace(_AnnealedHead):
    """A-Softmax (Liu et al., SphereFace, CVPR 2017), as a head that holds its class weights.

    Cross-entropy over |x| cos(theta), with the target's angle theta multiplied by `margin`.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        blend_start, blend_decay: Training step t takes the blend max(blend, blend_start / (1 + blend_decay * t)).
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.sphereface`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.SphereFace(1000, 64, margin=4, blend=5.0, blend_start=1000.0)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = classification.sphereface
    live_options = {**_AnnealedHead.live_options, "scale": POSITIVE}


class CosFace(ClassificationHead):
    """CosFace (Wang et al., CVPR 2018), as a head that holds its class weights.

    Cross-entropy over scale * cos(theta), with scale * (cos(theta) - margin) for the target.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        sub_centers: K. Above 1, `weight` is [C, K, D], and a class's nearest sub-center counts.
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.cosface`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.CosFace(1000, 64, margin=0.4)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = classification.cosface
    live_options = {"margin": FINITE, "scale": POSITIVE}
    takes_sub_centers = True


class ArcFace(ClassificationHead):
    """ArcFace (Deng et al., CVPR 2019), as a head that holds its class weights.

    Cross-entropy over scale * cos(theta), with scale * cos(theta + margin) for the target.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        sub_centers: K. Above 1, `weight` is [C, K, D], and a class's nearest sub-center counts.
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.arcface`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.ArcFace(1000, 64, margin=0.3, sample_rate=0.1)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = classification.arcface
    live_options = {"margin": ANGLE, "scale": POSITIVE, "hard_margin": ANGLE}
    choices = _ANGULAR_CHOICES
    takes_sub_centers = True


class MarginSoftmax(ClassificationHead):
    """The three margins together (Deng et al., ArcFace, CVPR 2019), as a head that holds its class weights.

    Cross-entropy over scale * cos(theta), with scale * (cos(m1 theta + m2) - m3) for the target.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        sub_centers: K. Above 1, `weight` is [C, K, D], and a class's nearest sub-center counts.
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.margin_softmax`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.MarginSoftmax(1000, 64, m2=0.3, m3=0.2)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = classification.margin_softmax
    optional = ("past_pi",)
    live_options = {"m1": POSITIVE, "m2": ANGLE, "m3": FINITE, "scale": POSITIVE}
    choices = _ANGULAR_CHOICES
    takes_sub_centers = True
