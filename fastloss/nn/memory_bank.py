"""A queue of past embeddings for a pair loss."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.checks import Labels
from fastloss.distributed import guards
from fastloss.distributed.exchange import Group, check_group, whole_batch
from fastloss.losses.comparison import SharedRefs, TripletResult
from fastloss.nn.options import SharesGroup
from fastloss.nn.pairs import PairLoss
from fastloss.nn.recomputation import Call
from fastloss.nn.resettable import Resettable

_FIRST_KEY_ID = 2**62  # a key without a label is named after its place in the queue, counted from here


class MemoryBank(Resettable, SharesGroup):
    """A pair loss between each batch and a queue of past embeddings (Wang et al., Cross-Batch Memory, CVPR 2020).

    The call is `bank(x, labels)`, with [B, D] embeddings and [B] ids. The batch joins the queue, and each of its rows
    is compared with all the others there, which carry no gradient. In `eval()` the queue is left as it was.

    With `bank(x, keys=keys)`, the [B, D] keys join the queue in place of `x`, and each row's only positive is its own
    key (He et al., MoCo, CVPR 2020). With `labels` too, its positives are all the keys with its label.

    Args:
        loss: One of `fastloss.nn`'s pair losses.
        size: How many rows the queue holds. A batch must fit.
        embedding_size: D. By default it is the first batch's. The queue also follows the batches' device.
        process_group: Its ranks keep one queue of all their rows, and return the whole batch's loss. The loss's own
            group serves too. Without one, each rank keeps its own queue.

    Example:
        >>> bank = fastloss.nn.MemoryBank(fastloss.nn.MultiSimilarity(), size=1000)
        >>> loss = bank(torch.randn(8, 64), torch.arange(8) % 4)
    """

    embeddings: Tensor
    labels: Tensor
    filled: Tensor
    position: Tensor

    def __init__(
        self, loss: PairLoss, size: int, *, embedding_size: int | None = None, process_group: "Group | None" = None
    ) -> None:
        super().__init__()
        self.loss, self.process_group = loss, process_group
        size = checks.integer("size", size, at_least=1)
        width = 0 if embedding_size is None else checks.integer("embedding_size", embedding_size, at_least=1)
        self.register_buffer("embeddings", torch.zeros(size, width, dtype=torch.float32))
        self.register_buffer("labels", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("filled", torch.zeros(size, dtype=torch.bool))
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))
        self._note_meta()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss" and not isinstance(value, PairLoss):
            raise TypeError(f"loss must be one of fastloss.nn's pair losses, got {type(value).__name__}")
        if name == "process_group" and value is not None:
            check_group(value)
        super().__setattr__(name, value)

    @property
    def size(self) -> int:
        return self.embeddings.shape[0]

    def _reset(self, name: str) -> None:
        getattr(self, name).zero_()

    def reset(self) -> None:
        """Empty the queue."""
        self.reset_parameters()

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        guards.hide_buffers_from_ddp(_compat.own_buffers(self), prefix)
        return super().named_modules(memo, prefix, remove_duplicate)

    def forward(self, x: Tensor, labels: Labels | None = None, *, keys: Tensor | None = None) -> TripletResult:
        group: Any = self.process_group or self.loss.process_group
        return self._step(x, labels, keys, None) if group is None else self._step_together(x, labels, keys, group)

    @_compat.disable_compile
    def _step_together(self, x: Tensor, labels: Labels | None, keys: Tensor | None, group: Group) -> TripletResult:
        return self._step(x, labels, keys, group)

    def _step(self, x: Tensor, labels: Labels | None, keys: Tensor | None, group: "Group | None") -> TripletResult:
        def checked() -> list[Tensor]:
            checks.embeddings("x", x)
            if keys is not None:
                checks.rows_like("keys", keys, "x", x)
            elif labels is None:
                raise TypeError("a MemoryBank needs labels, keys= or both")
            joining = (x if keys is None else keys).detach()
            return [joining] if labels is None else [joining, checks.labels("labels", labels, x).long()]

        call = Call(self)
        (rows, *given), own = (checked(), slice(None)) if group is None else whole_batch(group, checked)
        refs, ref_labels, slots = call.once("queue", lambda: self._queue_with(call, rows, *given))
        row_labels = given[0] if given else ref_labels[slots]
        result = self.loss(
            x,
            row_labels[own],
            refs=refs,
            ref_labels=ref_labels,
            self_index=slots[own] if keys is None else None,
            process_group=None if group is None else SharedRefs(group),
        )
        if call.advances:  # only now, so that a call that raises changes nothing
            rows = rows.to(self.embeddings.dtype)
            usable = rows.isfinite().all(1) & (row_labels != self.loss.ignore_index)  # an overflow must not linger
            for old, new in ((self.embeddings, rows), (self.labels, row_labels), (self.filled, usable)):
                old.index_copy_(0, slots, new)
            self.position.add_(rows.shape[0]).remainder_(self.size)
        return result

    def _queue_with(self, call: Call, x: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """A copy of the queue's rows and labels with this batch written in, and where it went."""
        (batch, features), size = x.shape, self.size
        if batch > size:
            raise ValueError(f"x must have at most the bank's size, {size} rows, got {batch}")
        if not self.embeddings.shape[1] or self.embeddings.device != x.device:
            with torch.inference_mode(False):  # a first batch in validation must not freeze the buffers
                if not self.embeddings.shape[1]:
                    self.embeddings = x.new_zeros((size, features), dtype=torch.promote_types(x.dtype, torch.float32))
                for name in ("embeddings", "labels", "filled", "position"):
                    setattr(self, name, getattr(self, name).to(x.device))
        checks.vectors("the bank's queue", self.embeddings, x)
        slots = (call.read(self.position) + torch.arange(batch, device=x.device)) % size
        labels = slots + _FIRST_KEY_ID if labels is None else labels
        ref_labels = torch.where(self.filled, self.labels, self.loss.ignore_index).index_copy_(0, slots, labels)
        return self.embeddings.index_copy(0, slots, x.to(self.embeddings.dtype)), ref_labels, slots

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(f"{prefix}embeddings")
        if saved is not None and saved.shape != self.embeddings.shape and saved.shape[:-1] == (self.size,):
            self.embeddings = torch.zeros_like(saved, device=self.embeddings.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"size={self.size}"
