"""The heads that reshape the other classes, as modules. Their options are those of the functions."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastloss import _compat
from fastloss.core.checks import ANGLE, FINITE, FRACTION, POSITIVE, Checked, Labels
from fastloss.core.head import HeadResult
from fastloss.distributed.exchange import reduced
from fastloss.distributed.shards import local
from fastloss.losses import other_classes
from fastloss.losses.reductions import target_cosines
from fastloss.nn.head import ClassificationHead
from fastloss.nn.recomputation import Call

_RATE = 0.01  # at which CurricularFace's t follows the targets' cosines


class CurricularFace(ClassificationHead):
    """CurricularFace (Huang et al., CVPR 2020), as a head that holds its class weights and its t.

    `arcface`, in which another class with cosine c above the target's cos(theta + margin) gets scale * c * (t + c).
    The buffer `t` starts at 0, and before each training step's loss becomes 0.99 t + 0.01 (mean target cosine). That
    mean is over all ranks, so in a distributed run every rank must make each training call.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        sub_centers: K. Above 1, `weight` is [C, K, D], and a class's nearest sub-center counts.
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.curricularface`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.CurricularFace(1000, 64)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = other_classes.curricularface
    live_options = {"margin": ANGLE, "scale": POSITIVE}
    takes_sub_centers = True
    t: Tensor

    def __init__(self, num_classes: int, embedding_size: int, **options: Any) -> None:
        super().__init__(num_classes, embedding_size, **options)
        self.register_buffer("t", self.weight.new_zeros((), dtype=_at_least_float32(self.weight)))

    def _reset(self, name: str) -> None:
        if name == "t":
            self.t.zero_()
        else:
            super()._reset(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """In half precision t's small steps would be rounded away."""
        exact = self.t
        super()._apply(fn, recurse)
        if self.t.itemsize < exact.itemsize:
            self.t = exact.to(self.t.device, _at_least_float32(self.t))
        return self

    def _loss(self, call: Call, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        t = call.once("t", lambda: self._next_t(call, x, labels, options) if call.training else self.t.clone())
        result = super()._loss(call, x, labels, {"t": Checked(t, FINITE)} | options)
        if call.advances:
            self.t.copy_(t)
        return result

    def _next_t(self, call: Call, x: Tensor, labels: Labels, options: dict[str, Any]) -> Tensor:
        t, classes = call.read(self.t), options.get("classes")
        own = target_cosines(x, local(self.weight), labels, ignore_index=options["ignore_index"], classes=classes)
        sums = torch.stack([own.cos, own.counted.to(own.cos.dtype)]).sum(1)
        # A sharded head has the whole batch already.
        if self._group() is None and dist.is_initialized() and dist.get_world_size() > 1:
            sums = _over_all_ranks(sums)
        total, count = sums
        moved = t + _RATE * (total / count - t)
        return moved.where(moved.isfinite(), t)  # an empty or overflowing step must not ruin it


@_compat.disable_compile
def _over_all_ranks(sums: Tensor) -> Tensor:
    return reduced(sums, dist.group.WORLD)  # type: ignore[arg-type]


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class CircleSoftmax(ClassificationHead):
    """Circle loss on classes (Sun et al., CVPR 2020), as a head that holds its class weights.

    Cross-entropy over gamma * max(c + margin, 0) * (c - margin), with c the cosine to a class. The target's logit is
    gamma * max(1 + margin - c, 0) * (c - 1 + margin). `head.logits(x)` gives gamma * c.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        sub_centers: K. Above 1, `weight` is [C, K, D], and a class's nearest sub-center counts.
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.circle_softmax`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.CircleSoftmax(1000, 64, gamma=128.0)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = other_classes.circle_softmax
    live_options = {"margin": FINITE, "gamma": POSITIVE}
    takes_sub_centers = True
    scale_option = "gamma"


class SphereFace2(ClassificationHead):
    """SphereFace2 (Wen et al., ICLR 2022), as a head that holds its class weights and its bias.

    A binary classifier for each class, over scale * (g +- margin) + bias, with g = 2 ((c + 1) / 2)^power - 1 for the
    cosine c. `bias` is one learned number, of shape [1]. It starts at 0. `head.logits(x)` gives scale * c.
    The call is `head(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        sub_centers: K. Above 1, `weight` is [C, K, D], and a class's nearest sub-center counts.
        sample_rate: The share of the classes that a training step uses, the batch's own among them.
        sparse_grad: Whether the gradient holds only the classes in use.
        process_group: Splits the classes over its ranks.
        **options: Those of `fastloss.sphereface2`, which become attributes, and `device` and `dtype`.

    Example:
        >>> head = fastloss.nn.SphereFace2(1000, 64, margin=0.2)
        >>> loss = head(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = other_classes.sphereface2
    live_options = {"margin": FINITE, "scale": POSITIVE, "positive_weight": FRACTION, "power": POSITIVE}
    by_class = ("weight",)
    takes_sub_centers = True

    def __init__(self, num_classes: int, embedding_size: int, **options: Any) -> None:
        super().__init__(num_classes, embedding_size, **options)
        self.bias = nn.Parameter(self.weight.new_zeros(1))

    def _reset(self, name: str) -> None:
        if name == "bias":
            nn.init.zeros_(self.bias)
        else:
            super()._reset(name)

    def _loss(self, call: Call, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        return super()._loss(call, x, labels, {"bias": self.bias} | options)
