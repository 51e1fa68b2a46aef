"""One call's anchors, block by block, with what the forward pass saves about the refs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fastloss.fallback import triplets
from fastloss.fallback.pair_masks import Pairs, pairs_by_block
from fastloss.fallback.pair_measure import Vectors, allocate_vectors, center, measure, normalize
from fastloss.fallback.pooled import pool
from fastloss.fallback.primitives import on_host, tile_elements
from fastloss.plans import PairPlan, accumulator

_TEMPORARIES = 32  # block-sized tensors alive at once, when one group holds nearly every ref
_MIN_ROWS = 128  # fewer make the products slow


def blocking(plan: PairPlan, x: Tensor, count: int) -> tuple[int, int]:
    """Anchors in a block, and how many anchors' slopes are kept for the backward pass."""
    width, exact = max(count, x.shape[1]), accumulator(plan.product).itemsize
    row_bytes = _TEMPORARIES * width * exact
    size = max(min(max(tile_elements(x) // width, _MIN_ROWS), plan.workspace // 2 // row_bytes), 1)
    if not plan.keeps or plan.mining == "batch_hard":
        return size, x.shape[0] if plan.keeps else 0
    blocks = max(plan.workspace - size * row_bytes, 0) // (size * max(count, 1) * exact)
    return size, min(blocks * size, x.shape[0])


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """Small batches are one block, where even a view's cost shows."""
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


class Anchors:
    def __init__(
        self, plan: PairPlan, x: Tensor, labels: Tensor | None, self_index: Tensor | None, saved: Sequence[Tensor]
    ) -> None:
        self.plan, self.x, self.self_index, self.count = plan, x, self_index, x.shape[0]
        self.numbers, self.kept, self.picks, self.ref_labels, self.pivot, *vectors = saved
        self.refs = Vectors(*vectors)
        self.size = blocking(plan, x, self.ref_labels.shape[0])[0]
        self.labels = None if labels is None else labels.long()
        self.ignored, self.ignored_refs = self._ignored()

    def _ignored(self) -> tuple[Tensor | None, Tensor | None]:
        """The anchors and the refs that take no part. One side takes none if the other does not."""
        ignore_index = self.plan.ignore_index
        given = [self.ref_labels] if self.labels is None or self.plan.mirrored else [self.ref_labels, self.labels]
        if on_host(self.x) and not any(ignore_index in labels.numpy() for labels in given):
            return None, None
        refs = self.ref_labels == ignore_index
        anchors = refs.new_zeros(self.count) if self.labels is None else self.labels == ignore_index
        return anchors | refs.all(), refs | anchors.all()

    def spans(self, kept_size: int = 0) -> Iterator[slice]:
        """Blocks of rows. Those whose slopes are kept may be longer."""
        kept = self.kept.shape[0]
        for start, stop, size in ((0, kept, max(self.size, kept_size)), (kept, self.count, self.size)):
            for first in range(start, stop, size):
                yield slice(first, min(first + size, stop))

    def kept_slopes(self, rows: slice) -> Tensor | None:
        return rows_of(self.kept, rows) if rows.start < self.kept.shape[0] else None

    def vectors(self, rows: slice) -> Vectors:
        if self.plan.mirrored:
            return Vectors(*[rows_of(part, rows) for part in self.refs])
        vectors = allocate_vectors(self.plan, self.x, rows.stop - rows.start)
        normalize(self.plan, rows_of(self.x, rows), None if self.ignored is None else self.ignored[rows], vectors)
        if self.plan.measure != "dot":
            center(vectors, self.pivot)
        return vectors

    @cached_property
    def pairs(self) -> Callable[[slice], Pairs]:
        places = torch.arange(self.count, device=self.x.device)
        own = places if self.plan.mirrored else None if self.self_index is None else self.self_index.long()
        labels = places if self.labels is None else self.labels
        return pairs_by_block(labels, self.ref_labels, own, self.plan.ignore_index, self.kept.dtype)

    def mine(self, rows: slice, vectors: Vectors, kinds: Tensor | None, slopes: Tensor | None) -> Sequence[Tensor]:
        """The block's four [T, 1] terms. Fills its [3, T] kinds of triplet and its slopes, if they are given."""
        plan, pairs = self.plan, self.pairs(rows)
        values = measure(plan, vectors, self.refs, pairs)
        numbers = self.numbers.tolist() if on_host(values) else self.numbers.unbind()
        if plan.mining == "pooled":
            return pool(plan, values, pairs, numbers, slopes)
        block = triplets.Block(plan, values, pairs, numbers, self.size * values.shape[1], kinds, slopes)
        if plan.mining == "batch_hard":
            loss, count = triplets.batch_hard(block, self.picks[rows])
        else:
            loss, count = triplets.window(block) if plan.mining == "window" else triplets.nearest_semihard(block)
        return loss, torch.zeros_like(loss), count, count

    def balance(self, rows: slice, slopes: Tensor | None, divisors: Tensor) -> None:
        """Where the positives have a divisor of their own, let the negatives' serve for both."""
        if self.plan.split and slopes is not None:
            self.pairs(rows).scale_positives(slopes, divisors[1] / divisors[0])
