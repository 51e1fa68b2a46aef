"""A queue of past embeddings for a pair loss."""

from typing import Any

import torch
from torch import Tensor, nn

from fastloss import checks
from fastloss.checks import Labels
from fastloss.losses.comparison import TripletResult
from fastloss.nn.options import advances
from fastloss.nn.pairs import PairLoss


class MemoryBank(nn.Module):
    """Compares each batch with the last `size` embeddings, its own among them, which carry no gradient.

    In `eval()` the queue stays as it is. It takes its width from the first batch, and follows the batches' device.
    """

    embeddings: Tensor
    labels: Tensor
    filled: Tensor
    position: Tensor

    def __init__(self, loss: PairLoss, size: int) -> None:
        super().__init__()
        if not isinstance(loss, PairLoss):
            raise TypeError(f"loss must be one of fastloss.nn's pair losses, got {type(loss).__name__}")
        if loss.process_group is not None:
            raise ValueError("a MemoryBank keeps a queue on each rank, so its loss must have no process_group")
        self.loss, self.size = loss, checks.integer("size", size, at_least=1)
        self.register_buffer("embeddings", torch.zeros(size, 0))
        self.register_buffer("labels", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("filled", torch.zeros(size, dtype=torch.bool))
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))

    def reset(self) -> None:
        """Empty the queue."""
        self.filled.zero_()
        self.position.zero_()

    def forward(self, x: Tensor, labels: Labels) -> TripletResult:
        checks.embeddings("x", x)
        labels, (batch, features) = checks.labels("labels", labels, x).long(), x.shape
        if batch > self.size:
            raise ValueError(f"x must have at most the bank's size, {self.size} rows, got {batch}")
        if not self.embeddings.shape[1] or self.embeddings.device != x.device:
            with torch.inference_mode(False):  # a first batch in validation must not freeze the buffers
                if not self.embeddings.shape[1]:
                    self.embeddings = x.new_zeros(
                        (self.size, features), dtype=torch.promote_types(x.dtype, torch.float32)
                    )
                for name in ("embeddings", "labels", "filled", "position"):
                    setattr(self, name, getattr(self, name).to(x.device))
        checks.vectors("the bank's queue", self.embeddings, x)

        advance = advances(self)
        first = self.position - batch if self.training and not advance else self.position
        slots = (first + torch.arange(batch, device=x.device)) % self.size
        rows, ignore_index = x.detach().to(self.embeddings.dtype), self.loss.ignore_index
        usable = rows.isfinite().all(1) & (labels != ignore_index)  # one overflow must not spoil later steps
        refs = self.embeddings.index_copy(0, slots, rows)
        ref_labels = torch.where(self.filled, self.labels, ignore_index).index_copy_(0, slots, labels)
        result = self.loss(x, labels, refs=refs, ref_labels=ref_labels, self_index=slots)
        if advance:  # only now, so that a call that raises changes nothing
            for old, new in ((self.embeddings, rows), (self.labels, labels), (self.filled, usable)):
                old.index_copy_(0, slots, new)
            self.position.add_(batch).remainder_(self.size)
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(f"{prefix}embeddings")
        if saved is not None and saved.shape != self.embeddings.shape and saved.shape[:-1] == (self.size,):
            self.embeddings = torch.zeros_like(saved, device=self.embeddings.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"size={self.size}"
