"""Two ways to compare each of an anchor's positives with all of its negatives.

Both take a [T, M] block of distances, FAR where a ref is no negative, and [T, P] bounds. A negative
is between two bounds if low < distance <= high, and `low` may be None.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastloss.fallback.common import argmin, sorted_rows
from fastloss.fallback.pairs.near import FAR


class ScannedNegatives:
    """A pass over the block for each positive: the faster way in small groups."""

    def __init__(self, distances: Tensor, *, most_elements: int) -> None:
        self.distances, self._step = distances[:, None], max(most_elements // distances.numel(), 1)

    def _at_most(self, bounds: Tensor) -> Tensor:
        # On CPU, multiplying by ones and zeros is ten times as fast as selecting by booleans.
        ones = bounds.new_empty((*bounds.shape, self.distances.shape[2]))
        return torch.le(self.distances, bounds[..., None], out=ones)

    def masks(self, low: Tensor | None, high: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A few places at a time, and their [T, places, M] ones at the negatives in between."""
        for start in range(0, high.shape[1], self._step):
            places = slice(start, start + self._step)
            mask = self._at_most(high[:, places])
            yield places, mask if low is None else mask.sub_(self._at_most(low[:, places]))

    def count_between(self, low: Tensor | None, high: Tensor, *, slopes: Tensor | None = None) -> Tensor:
        """Each positive's count of negatives. Fills `slopes` with minus each negative's count of positives."""
        counts = torch.empty_like(high)
        if slopes is not None:
            slopes.zero_()
        for places, mask in self.masks(low, high):
            counts[:, places] = mask.sum(2)
            if slopes is not None:
                slopes -= mask.sum(1) if mask.shape[1] > 1 else mask[:, 0]
        return counts

    def first_above(self, bounds: Tensor) -> Tensor:
        """The nearest negative past each bound, or any ref if there is none."""
        past = (torch.add(self.distances, mask, alpha=FAR, out=mask) for _, mask in self.masks(None, bounds))
        return torch.cat([argmin(distances)[..., 0] for distances in past], 1)


class SortedNegatives:
    """One sort of the block, then a binary search for each positive."""

    def __init__(self, distances: Tensor) -> None:
        self._ordered, self._order = sorted_rows(distances)

    def _rank(self, bounds: Tensor) -> Tensor:
        return torch.searchsorted(self._ordered, bounds, right=True)

    def count_between(self, low: Tensor | None, high: Tensor, *, slopes: Tensor | None = None) -> Tensor:
        stop = self._rank(high)
        start = torch.zeros_like(stop) if low is None else self._rank(low)
        if slopes is not None:
            steps, one = high.new_zeros((len(slopes), slopes.shape[1] + 1)), torch.ones_like(high)
            steps.scatter_add_(1, stop, one).scatter_add_(1, start, one.neg_())
            slopes.scatter_(1, self._order, steps.cumsum_(1))
        return (stop - start).to(high.dtype)

    def first_above(self, bounds: Tensor) -> Tensor:
        return self._order.gather(1, self._rank(bounds).clamp_(max=self._order.shape[1] - 1))
