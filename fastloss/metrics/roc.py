"""Points of a ROC, from scores that are too many to keep.

A point is decided by the scores next to its threshold, and by how many of each kind lie above those. So a `Tally`
keeps the scores within a few windows, and only counts the rest. A genuine pair has one label, and an impostor pair two.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.fallback.common import sorted_values

GENUINE, IMPOSTOR = 0, 1
EVERY_COSINE = (-2.0, 2.0)
_SIGMAS = 4.0  # a guess from a sample misses once in about 15,000 times, which costs further passes
_ROUNDING = 1e-5  # between a sampled cosine and the same one from a product
_NOT_WORTH_A_WINDOW = 2e-4  # a share of the impostors that is cheaper to keep than to count apart


class Verification(NamedTuple):
    """What `verification` returns. A pair is accepted if its cosine is at least the threshold.

    Attributes:
        tar: For each FAR, the largest share of the genuine pairs that can be accepted with at most that share of the
            impostor pairs.
        thresholds: For each FAR, the lowest cosine that is then accepted, or inf if none is.
        eer: The rate at which false accepts equal false rejects, interpolated between the two nearest thresholds.
        eer_threshold: The lower of those two thresholds.
    """

    tar: dict[float, float]
    thresholds: dict[float, float]
    eer: float
    eer_threshold: float


class Curve(NamedTuple):
    """Bins that hold every score, from the highest down, and the rates if a bin and those above it are accepted."""

    lows: Tensor
    highs: Tensor
    single: Tensor  # whether all of a bin's scores are known to equal its low
    tar: Tensor
    far: Tensor

    def _crossings(self, fars: list[float], eer_level: float) -> list[int]:
        """The first bin past each FAR, and the first where FAR + TAR passes a level, which at the EER is 1."""
        places = torch.searchsorted(self.far, self.far.new_tensor(fars), right=True).tolist()
        return [*places, int(torch.searchsorted(self.far + self.tar, eer_level, right=True))]

    def _rates_above(self, place: int) -> tuple[float, float]:
        return (float(self.tar[place - 1]), float(self.far[place - 1])) if place else (0.0, 0.0)

    def result(self, fars: list[float]) -> Verification | None:
        """None unless the bins on both sides of every point are single scores."""
        *places, last = self._crossings(fars, 1.0)
        if not all(self.single[max(place - 1, 0) : place + 1].all() for place in (*places, last)):
            return None
        tar, far = self._rates_above(last)
        more_tar, more_far = float(self.tar[last]) - tar, float(self.far[last]) - far
        points = dict(zip(fars, places, strict=True))
        return Verification(
            tar={rate: self._rates_above(place)[0] for rate, place in points.items()},
            thresholds={rate: float(self.lows[place - 1]) if place else math.inf for rate, place in points.items()},
            eer=far + more_far * (1 - far - tar) / (more_far + more_tar),
            eer_threshold=float(self.lows[last]),
        )

    def deciding_windows(self, fars: list[float]) -> list[tuple[float, float]]:
        """The bins on both sides of every point."""
        places = self._crossings(fars, 1.0)
        return _merged([(float(self.lows[place]), float(self.highs[max(place - 1, 0)])) for place in places])

    def likely_windows(self, fars: list[float], sample: int) -> list[tuple[float, float]]:
        """Where all pairs would put the points, if this is the curve of so many random pairs of each kind."""

        def doubt(rate: float) -> float:
            return _SIGMAS * math.sqrt(rate / sample) + _SIGMAS**2 / sample + _NOT_WORTH_A_WINDOW / 2

        eer_doubt = doubt(2 * self._rates_above(self._crossings([], 1.0)[0])[1])
        firsts, lasts = (
            self._crossings([far + sign * doubt(far) for far in fars], 1 + sign * eer_doubt) for sign in (-1, 1)
        )
        lows = [float(self.lows[last]) if last < len(self.lows) else EVERY_COSINE[0] for last in lasts]
        highs = [float(self.highs[max(first - 1, 0)]) for first in firsts]
        return _merged([(low - _ROUNDING, high + _ROUNDING) for low, high in zip(lows, highs, strict=True)])


def _merged(windows: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Ascending and apart."""
    merged: list[tuple[float, float]] = []
    for low, high in sorted(windows):
        if merged and low <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return merged


class Tally:
    """A histogram with a bin for each distinct score within the windows, until it has `capacity` bins."""

    def __init__(self, windows: Tensor, capacity: float = math.inf) -> None:
        self.windows, self.capacity, self.overflowed = windows, capacity, False
        self.above = windows.new_zeros((2, len(windows)), dtype=torch.int64)
        self.edges = torch.cat([windows.new_tensor([-math.inf, math.inf]), windows.flatten()]).unique()
        self.counts = self.above.new_zeros((2, len(self.edges)))  # of each kind, from an edge up to the next
        self._waiting: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._waiting_count = 0

    def add(self, kind: int, inside: Tensor, above: Tensor | int = 0) -> None:
        """Scores within the windows, and how many others were at or above each window's high."""
        self.above[kind] += above
        for part in inside.split(int(min(self.capacity, len(inside) + 1))):
            self._waiting[kind].append(part)
            self._waiting_count += len(part)
            if self._waiting_count >= self.capacity:
                self._bin_waiting()

    def _bin_waiting(self) -> None:
        batches = [sorted_values(torch.cat([self.edges[:0], *parts])) for parts in self._waiting]
        self._waiting, self._waiting_count = ([], []), 0
        self.overflowed = len(self.edges) > self.capacity
        distinct = [scores.unique_consecutive(return_counts=True) for scores in batches]
        if not self.overflowed:
            edges = sorted_values(torch.cat([self.edges, *(scores for scores, _ in distinct)])).unique_consecutive()
            counts = self.counts.new_zeros((2, len(edges)))
            self.edges, self.counts = edges, counts.index_copy_(1, torch.searchsorted(edges, self.edges), self.counts)
        for counts, (scores, repeats) in zip(self.counts, distinct, strict=True):
            counts.index_add_(0, torch.searchsorted(self.edges, scores, right=True) - 1, repeats)

    def curve(self, totals: tuple[int, int]) -> Curve:
        """Once all scores are in. `totals` counts each kind."""
        self._bin_waiting()
        edges, counts, all_scores = self.edges.cpu(), self.counts.cpu(), torch.tensor(totals, device="cpu")[:, None]
        # What was only counted goes in the bins between the windows: the lowest, and those that start at a high.
        gaps = torch.searchsorted(edges, torch.cat([edges[:1], self.windows[:, 1].cpu()]))
        kept_above = counts.sum(1, keepdim=True) - counts.cumsum(1)[:, gaps] + counts[:, gaps]
        counted_above = torch.cat([all_scores, self.above.cpu()], 1) - kept_above
        single = torch.full(edges.shape, not self.overflowed, device="cpu")
        between = -counted_above.diff(dim=1, append=torch.zeros_like(all_scores))
        counts[:, gaps] += between
        single[gaps] &= ~between.any(0)
        bins = (counts[GENUINE] + counts[IMPOSTOR]).nonzero()[:, 0].flip(0)
        tar, far = counts[:, bins].cumsum(1).double() / all_scores
        return Curve(lows=edges[bins], highs=edges[bins + 1], single=single[bins], tar=tar, far=far)
