"""The memory that wraps a pair loss."""

import copy
from collections.abc import Iterator
from typing import Any

from pytorch_metric_learning import losses as original
from torch import Tensor

from fastloss import _compat
from fastloss._compat import replaced
from fastloss.core import capture, checks
from fastloss.distributed import guards
from fastloss.distributed.exchange import Group, check_group, whole_batch
from fastloss.dropin.pml.base import FUSED
from fastloss.dropin.pml.coverage import are_ids
from fastloss.dropin.pml.miners import rule_of
from fastloss.dropin.pml.pairs import PairLoss
from fastloss.nn.options import SharesGroup
from fastloss.nn.recomputation import Call


class CrossBatchMemory(SharesGroup, original.CrossBatchMemory):
    """pytorch-metric-learning's class, with its arguments: a pair loss against a queue of past embeddings.

    Each rank keeps its own queue. With `process_group`, all keep one queue of every rank's rows, and return the
    whole batch's loss.

    Example:
        >>> losses = fastloss.dropin.pml.losses
        >>> loss = losses.CrossBatchMemory(losses.ContrastiveLoss(), embedding_size=64)
        >>> value = loss(torch.randn(8, 64), torch.arange(8) // 2)
    """

    curr_batch_idx: Tensor

    def __init__(
        self,
        loss: Any,
        embedding_size: int,
        memory_size: int = 1024,
        miner: Any = None,
        *,
        process_group: "Group | None" = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(loss, embedding_size, memory_size, miner, **kwargs)
        if process_group is not None:
            check_group(process_group)
        self.process_group = process_group

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        guards.hide_buffers_from_ddp(_compat.own_buffers(self), prefix)
        return super().named_modules(memo, prefix, remove_duplicate)

    def forward(
        self, embeddings: Tensor, labels: Tensor, indices_tuple: Any = None, enqueue_mask: Tensor | None = None
    ) -> Tensor:
        if capture.capturing():
            raise RuntimeError("a CUDA graph would freeze CrossBatchMemory's place in its queue; use nn.MemoryBank")
        if self.process_group is not None:
            if indices_tuple is not None:
                raise ValueError("indices_tuple counts one rank's rows, so it needs a memory without process_group")
            embeddings, labels, enqueue_mask = _from_all_ranks(self.process_group, embeddings, labels, enqueue_mask)
        call = Call(self)
        call.training = True  # this queue moves on in eval() too
        before = call.once("queue", self._snapshot) if call.checkpointed else self
        memory, labels = (before._snapshot(), labels) if call.repeats else (self, call.read(labels))
        return original.CrossBatchMemory.forward(memory, embeddings, labels, indices_tuple, enqueue_mask)

    def _snapshot(self) -> "CrossBatchMemory":
        """The same loss and miner, with a copy of the queue."""
        memory = copy.copy(self)
        _compat.replace_buffers(memory, {name: buffer.clone() for name, buffer in self.named_buffers(recurse=False)})
        return memory

    def path(self) -> str:
        """Either "fused", or why a call without indices runs pytorch-metric-learning's code."""
        if not isinstance(self.loss, PairLoss):
            return "pytorch-metric-learning, as its loss is that library's"
        return self.loss.path(self.miner)

    @property
    def last_path(self) -> str | None:
        return self.loss.last_path if isinstance(self.loss, PairLoss) else self.path()

    def create_indices_tuple(
        self,
        embeddings: Tensor,
        labels: Tensor,
        E_mem: Tensor,
        L_mem: Tensor,
        input_indices_tuple: Any,
        do_remove_self_comparisons: bool,
    ) -> Any:
        if input_indices_tuple is None and self.path() == FUSED and are_ids(labels):
            return replaced(rule_of(self.miner), self_index=self.curr_batch_idx if do_remove_self_comparisons else None)
        return super().create_indices_tuple(
            embeddings, labels, E_mem, L_mem, input_indices_tuple, do_remove_self_comparisons
        )


@_compat.disable_compile
def _from_all_ranks(
    group: Group, x: Tensor, labels: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    def checked() -> list[Tensor]:
        checks.embeddings("embeddings", x)
        columns = {"labels": labels} if mask is None else {"labels": labels, "enqueue_mask": mask.long()}
        return [x, *(checks.labels(name, column.to(x.device), x).long() for name, column in columns.items())]

    rows, row_labels, *masks = whole_batch(group, checked)[0]
    return rows, row_labels, masks[0].bool() if masks else None
