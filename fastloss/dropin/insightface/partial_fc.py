"""`PartialFC_V2`, with that class's arguments, attributes and `state_dict`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fastloss
from fastloss import sampling
from fastloss._compat import replaced
from fastloss.core import checks
from fastloss.core.head import HeadResult, Subset
from fastloss.core.plans import COS, FIELDS, GAIN, HAS_TARGET, LOWEST, OTHERS
from fastloss.distributed.shards import local
from fastloss.dropin import NO_LABEL
from fastloss.dropin.insightface.margins import Margin
from fastloss.losses.head import Head, finish
from fastloss.nn.sharded import ShardedLoss


class PartialFC_V2(ShardedLoss):
    """insightface's head (An et al., Partial FC, CVPR 2022): cross-entropy over sampled classes, split over all ranks.

    The call takes this rank's [B, D] embeddings and [B] classes, and returns the whole batch's loss.

    Args:
        margin_loss: One of this package's margins, which run fused. Any other gets the whole matrix of cosines.
        embedding_size, num_classes: D and C.
        sample_rate: The share of each rank's classes that a call uses.
        fp16: Whether the products run in float16 on CUDA.

    Example:
        >>> from fastloss.dropin.insightface import CosFace, PartialFC_V2
        >>> head = PartialFC_V2(CosFace(), 64, 1000, sample_rate=0.2)
        >>> loss = head(torch.randn(8, 64), torch.arange(8))
    """

    _version = 2
    _sampled: Tensor

    def __init__(
        self,
        margin_loss: Callable[[Tensor, Tensor], Tensor],
        embedding_size: int,
        num_classes: int,
        sample_rate: float = 1.0,
        fp16: bool = False,
    ) -> None:
        if not callable(margin_loss):
            raise TypeError(f"margin_loss must be callable, got {type(margin_loss).__name__}")
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        super().__init__(num_classes, (), embedding_size, dist.group.WORLD if self.world_size > 1 else None, {})
        self.sample_rate, self.fp16, self.margin_softmax = sample_rate, fp16, margin_loss
        self.reset_parameters()

    def _set_options(self, options: dict[str, Any]) -> None:
        """Its options are its margin's."""

    def _generator(self) -> None:
        """insightface draws from the global generator, which its script seeds for each rank."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_sample":
            name, value = "sample_rate", (checks.integer(name, value, at_least=0) + 0.5) / self.num_local
        if name == "sample_rate":
            checks.constant(name, value, checks.POSITIVE)
        super().__setattr__(name, value)

    @property
    def class_start(self) -> int:
        return self.shard.first

    @property
    def num_local(self) -> int:
        return self.shard.size

    @property
    def num_sample(self) -> int:
        return int(self.sample_rate * self.num_local)

    @property
    def weight_index(self) -> Tensor:
        """The rows of `weight` that the last call sampled, ascending."""
        return self._sampled[self._sampled >= 0]

    _save_to_state_dict = nn.Module._save_to_state_dict  # the weight alone, so that insightface can load it

    def extra_repr(self) -> str:
        return f"{self.shard}, embedding_size={self.embedding_size}, sample_rate={self.sample_rate}"

    def forward(self, local_embeddings: Tensor, local_labels: Tensor) -> HeadResult:
        self._note_capture()
        x, labels = local_embeddings, local_labels.reshape(-1).long()
        # There the head ignores the caller's autocast, and `fp16` acts on CUDA alone.
        half = self.fp16 and x.is_cuda
        with torch.autocast(x.device.type, torch.float16, enabled=half):
            x = x if half else x.to(torch.promote_types(x.dtype, self.weight.dtype))
            if self._group() is None:
                return self._loss(x, checks.labels("labels", labels, x), {}, Subset())
            return self._across_ranks(self._loss, x, labels, {})

    def _loss(self, x: Tensor, labels: Tensor, _: dict[str, Any], subset: Subset) -> HeadResult:
        if self.sample_rate < 1:
            state = torch.randint(2**62, (2,), device=x.device)
            ids = sampling.sample_classes(labels, state, NO_LABEL, *self.shard[:2], max(self.num_sample, 1))
            self._sampled, subset = ids, replaced(subset, ids=ids)
        margin = self.margin_softmax
        if isinstance(margin, Margin) and type(margin).forward is Margin.forward:
            margin._note_capture()
            return fastloss.margin_softmax(
                x, local(self.weight), labels, ignore_index=NO_LABEL, classes=subset, **margin.options()
            )
        return self._with_whole_matrix(x, labels, subset)

    def _with_whole_matrix(self, x: Tensor, labels: Tensor, subset: Subset) -> Tensor:
        checks.label_range(labels, self.num_classes, NO_LABEL)
        columns, weight = labels - self.class_start, local(self.weight)[:]
        own = (columns >= 0) & (columns < self.num_local)
        if subset.ids is not None:
            ids = subset.ids[subset.ids >= 0]
            columns, weight = torch.searchsorted(ids, columns), weight[ids]
        columns = torch.where(own, columns, -1)[:, None]
        logits = self.margin_softmax(fastloss.similarity(x, weight).clamp(-1, 1), columns)
        is_target = torch.arange(len(weight), device=x.device) == columns
        rows = logits.new_zeros((FIELDS, len(x)))
        rows[OTHERS], rows[COS] = logits.masked_fill(is_target, LOWEST).logsumexp(1), (logits * is_target).sum(1)
        rows[GAIN] = rows[HAS_TARGET] = own
        if subset.merge is not None:
            rows = subset.merge(rows, labels[:0])[0]
        return finish(rows, Head(None), "torch", "mean")
