"""Two ways to compare each of an anchor's positives with all of its negatives.

Both take a [T, M] block of distances, FAR where a ref is no negative, and [T, K] bounds. A negative
is between two bounds if low < distance <= high, and `low` may be None.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.pair_measure import FAR
from fastloss.fallback.primitives import first_minimum, sorted_rows


class Scanned:
    """A pass over the block for each positive: the faster way in small groups."""

    def __init__(self, distances: Array, elements: int) -> None:
        self.distances, self.step = distances[:, None], max(elements // (distances.shape[0] * distances.shape[1]), 1)

    def _at_most(self, bounds: Array) -> Array:
        out = xp.empty(bounds, (*bounds.shape, self.distances.shape[2]))
        return xp.at_most(self.distances, bounds[..., None], out=out)

    def masks(self, low: Array, high: Array) -> Iterator[tuple[slice, Array]]:
        """A few places at a time, and their [T, k, M] ones at the negatives in between."""
        for start in range(0, high.shape[1], self.step):
            places = slice(start, start + self.step)
            mask = self._at_most(high[:, places])
            yield places, mask if low is None else xp.subtract(mask, self._at_most(low[:, places]), out=mask)

    def between(self, low: Array, high: Array, slopes: Array = None) -> Array:
        """Each positive's count of negatives. Fills `slopes` with minus each negative's count of positives."""
        counts = xp.empty_like(high)
        for places, mask in self.masks(low, high):
            counts[:, places] = xp.sum(mask, 2)[..., 0]
            if slopes is not None:
                covered = (xp.sum(mask, 1) if mask.shape[1] > 1 else mask)[:, 0]
                xp.subtract(slopes, covered, out=slopes) if places.start else xp.negative(covered, out=slopes)
        return counts

    def first_above(self, bounds: Array) -> tuple[Array, Array]:
        """The nearest negative past each bound, and whether there is one."""
        nearest = [
            first_minimum(xp.add_product(self.distances, mask, FAR, out=mask)) for _, mask in self.masks(None, bounds)
        ]
        index = xp.concatenate(nearest, 1)[..., 0]
        found = xp.gather(self.distances[:, 0], index)
        return index, (found > bounds) & (found < FAR)


class Ranked:
    """One sort of the block, then a binary search for each positive. Only PyTorch searches many rows at once."""

    def __init__(self, distances: Array) -> None:
        self.ordered, self.order = sorted_rows(xp.shared(distances, numpy=False))

    def _rank(self, bounds: Array) -> Tensor:
        return torch.searchsorted(self.ordered, xp.shared(bounds, numpy=False), right=True)

    def between(self, low: Array, high: Array, slopes: Array = None) -> Array:
        stop = self._rank(high)
        start = torch.zeros_like(stop) if low is None else self._rank(low)
        if slopes is not None:
            rows, refs = self.ordered.shape
            steps, one = self.ordered.new_zeros((rows, refs + 1)), self.ordered.new_ones(stop.shape)
            steps.scatter_add_(1, stop, one).scatter_add_(1, start, one.neg_())
            xp.shared(slopes, numpy=False).scatter_(1, self.order, steps.cumsum_(1))
        return xp.beside((stop - start).to(self.ordered.dtype), high)

    def first_above(self, bounds: Array) -> tuple[Array, Array]:
        rank = self._rank(bounds).clamp_(max=self.order.shape[1] - 1)
        found = xp.beside(self.ordered.gather(1, rank), bounds)
        return xp.beside(self.order.gather(1, rank), bounds), (found > bounds) & (found < FAR)
