"""Two ways to compare each of an anchor's positives with all of its negatives.

Both take a [T, M] block of distances, FAR where a ref is no negative, and [T, K] bounds. A negative
is between two bounds if low < distance <= high.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastloss.fallback.pair_measure import FAR
from fastloss.fallback.primitives import first_minimum, sorted_rows


class Scanned:
    """A pass over the block for each positive: the faster way in small groups."""

    def __init__(self, distances: Tensor, elements: int) -> None:
        self.distances, self.step = distances[:, None], max(elements // distances.numel(), 1)

    def _at_most(self, bounds: Tensor) -> Tensor:
        out = bounds.new_empty((*bounds.shape, self.distances.shape[2]))
        return torch.le(self.distances, bounds[..., None], out=out)

    def masks(self, low: Tensor | None, high: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A few places at a time, and their [T, k, M] ones at the negatives in between."""
        for start in range(0, high.shape[1], self.step):
            places = slice(start, start + self.step)
            mask = self._at_most(high[:, places])
            yield places, mask if low is None else mask.sub_(self._at_most(low[:, places]))

    def between(self, low: Tensor | None, high: Tensor, slopes: Tensor | None = None) -> Tensor:
        """Each positive's count of negatives. Fills `slopes` with minus each negative's count of positives."""
        counts = []
        for places, mask in self.masks(low, high):
            counts.append(mask.sum(2))
            if slopes is not None:
                covered = mask.sum(1) if mask.shape[1] > 1 else mask[:, 0]
                torch.sub(slopes, covered, out=slopes) if places.start else torch.neg(covered, out=slopes)
        return torch.cat(counts, 1)

    def first_above(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest negative past each bound, and whether there is one."""
        nearest = [
            first_minimum(torch.add(self.distances, mask, alpha=FAR, out=mask)) for _, mask in self.masks(None, bounds)
        ]
        index = torch.cat(nearest, 1)[..., 0]
        found = self.distances[:, 0].gather(1, index)
        return index, (found > bounds) & (found < FAR)


class Ranked:
    """One sort of the block, then a binary search for each positive."""

    def __init__(self, distances: Tensor) -> None:
        self.ordered, self.order = sorted_rows(distances)

    def between(self, low: Tensor | None, high: Tensor, slopes: Tensor | None = None) -> Tensor:
        stop = torch.searchsorted(self.ordered, high, right=True)
        start = torch.zeros_like(stop) if low is None else torch.searchsorted(self.ordered, low, right=True)
        if slopes is not None:
            steps, one = slopes.new_zeros((len(slopes), slopes.shape[1] + 1)), torch.ones_like(high)
            steps.scatter_add_(1, stop, one).scatter_add_(1, start, one.neg_())
            slopes.scatter_(1, self.order, steps.cumsum_(1))
        return (stop - start).to(high.dtype)

    def first_above(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        rank = torch.searchsorted(self.ordered, bounds, right=True).clamp_(max=self.order.shape[1] - 1)
        found = self.ordered.gather(1, rank)
        return self.order.gather(1, rank), (found > bounds) & (found < FAR)
