"""One call's anchors, block by block, with what the forward pass saves about the refs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fastloss.fallback import arrays as xp
from fastloss.fallback import triplets
from fastloss.fallback.arrays import Array
from fastloss.fallback.pair_masks import Pairs, pairs_by_block
from fastloss.fallback.pair_measure import Vectors, allocate_vectors, center, find_pivot, measure, normalize
from fastloss.fallback.pooled import pool
from fastloss.fallback.primitives import marked, tile_elements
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


class Anchors:
    def __init__(
        self,
        plan: PairPlan,
        x: Tensor,
        labels: Tensor | None,
        self_index: Tensor | None,
        numbers: Array,
        kept: Array,
        integers: Array,
        *vectors: Array,
    ) -> None:
        self.plan, self.x, self.count, self.exact = plan, x, x.shape[0], accumulator(plan.product)
        self.numbers, self.kept, self.refs, self.self_index = numbers, kept, Vectors(*vectors), self_index
        refs = vectors[0].shape[0]
        self.host = xp.on_host(x)  # there the labels are NumPy's at any size
        self.ref_labels, self.picks = xp.shared(integers[:refs], self.host), integers[refs:].reshape(-1, 2)
        self.labels = self.ref_labels if plan.mirrored else xp.given(labels, torch.int64, self.host)
        self.size = blocking(plan, x, refs)[0]
        self.ignored, self.ignored_refs = self._ignored()

    def _ignored(self) -> tuple[Array, Array]:
        """The anchors and the refs that take no part, or None. One side takes none if the other does not."""
        refs = anchors = self.ref_labels == self.plan.ignore_index
        if self.labels is None:
            anchors = xp.arange(refs, self.count) < 0
        elif not self.plan.mirrored:
            anchors = self.labels == self.plan.ignore_index
        if marked(refs) is None and (anchors is refs or marked(anchors) is None):
            return None, None
        return xp.beside(anchors | refs.all(), self.x), xp.beside(refs | anchors.all(), self.x)

    @cached_property
    def pivot(self) -> Array:
        return find_pivot(self.plan, self.refs.units, self.ignored_refs)

    def spans(self, kept_size: int = 0) -> Iterator[slice]:
        """Blocks of rows. Those whose slopes are kept may be longer."""
        kept = self.kept.shape[0]
        for start, stop, size in ((0, kept, max(self.size, kept_size)), (kept, self.count, self.size)):
            for first in range(start, stop, size):
                yield slice(first, min(first + size, stop))

    def ignored_in(self, rows: slice) -> Array:
        return None if self.ignored is None else self.ignored[rows]

    def kept_slopes(self, rows: slice) -> Array:
        return self.kept[rows] if rows.start < self.kept.shape[0] else None

    def vectors(self, rows: slice) -> Vectors:
        if self.plan.mirrored:
            whole = rows.stop - rows.start >= self.count
            return self.refs if whole else Vectors(*[part[rows] for part in self.refs if part is not None])
        x = xp.given(self.x[rows], self.exact)
        vectors = Vectors(*allocate_vectors(self.plan, x, x.shape[0], self.exact))
        normalize(self.plan, x, self.ignored_in(rows), vectors)
        if self.plan.measure != "dot":
            center(vectors, self.pivot)
        return vectors

    @cached_property
    def pairs(self) -> Callable[[slice], Pairs]:
        places = xp.arange(self.ref_labels, self.count)
        own = places if self.plan.mirrored else xp.given(self.self_index, torch.int64, self.host)
        labels = places if self.labels is None else self.labels
        return pairs_by_block(labels, self.ref_labels, own, self.plan.ignore_index, self.kept)

    def mine(self, rows: slice, vectors: Vectors, kinds: Array, slopes: Array) -> Sequence[Array]:
        """The block's four [T, 1] terms. Fills its [3, T] kinds of triplet and its slopes, if they are given."""
        plan, pairs = self.plan, self.pairs(rows)
        values = measure(plan, vectors, self.refs, pairs)
        numbers = self.numbers.tolist() if xp.on_host(values) else self.numbers.unbind()
        if plan.mining == "pooled":
            return pool(plan, values, pairs, numbers, slopes)
        block = triplets.Block(plan, values, pairs, numbers, self.size * values.shape[1], kinds, slopes)
        if plan.mining == "batch_hard":
            loss, count = triplets.batch_hard(block, self.picks[rows])
        else:
            loss, count = triplets.window(block) if plan.mining == "window" else triplets.nearest_semihard(block)
        return loss, 0.0, count, count

    def balance(self, rows: slice, slopes: Array, divisors: Array) -> None:
        """Where the positives have a divisor of their own, let the negatives' serve for both."""
        if self.plan.split and slopes is not None:
            self.pairs(rows).scale_positives(slopes, divisors[1] / divisors[0])
