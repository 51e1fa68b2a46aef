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
_MOST_BINS = 2**14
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
        single = self.lows.nextafter(self.highs) == self.highs
        if not all(single[max(place - 1, 0) : place + 1].all() for place in (*places, last)):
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
        """The bins on both sides of every point. Each is a window of its own, so that every pass narrows it."""
        places = [place for crossing in self._crossings(fars, 1.0) for place in (crossing, max(crossing - 1, 0))]
        lows, highs = self.lows.clamp(*EVERY_COSINE), self.highs.clamp(*EVERY_COSINE)
        return _merged([(float(lows[place]), float(highs[place])) for place in places])

    def likely_windows(self, fars: list[float], sample: int) -> list[tuple[float, float]]:
        """Where all pairs would put the points, if this is the curve of so many random pairs of each kind."""

        def doubt(rate: float, kinds: int = 1) -> float:
            return (
                _SIGMAS * math.sqrt(kinds * rate * (1 - rate) / sample) + _SIGMAS**2 / sample + _NOT_WORTH_A_WINDOW / 2
            )

        eer_doubt = doubt(self._rates_above(self._crossings([], 1.0)[0])[1], kinds=2)
        firsts, lasts = (
            self._crossings([far + sign * doubt(far) for far in fars], 1 + sign * eer_doubt) for sign in (-1, 1)
        )
        lows = [float(self.lows[last]) if last < len(self.lows) else EVERY_COSINE[0] for last in lasts]
        highs = [float(self.highs[first - 1]) if first else EVERY_COSINE[1] for first in firsts]
        return _merged([(low - _ROUNDING, high + _ROUNDING) for low, high in zip(lows, highs, strict=True)])


def _merged(windows: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Ascending, with no overlap."""
    merged: list[tuple[float, float]] = []
    for low, high in sorted(windows):
        if merged and low < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return merged


class Tally:
    """Keeps the scores within the windows. If more than `capacity` come, it keeps only a histogram of them."""

    def __init__(self, windows: Tensor, capacity: int) -> None:
        self.windows, self.capacity = windows, capacity
        self._above = windows.new_zeros((2, len(windows)), dtype=torch.int64)
        self._kept: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._kept_count = 0
        self._edges: Tensor | None = None  # of the histogram, once there is one
        self._dropped: Tensor | int = 0  # of each kind, how many that are no longer kept were at or above each edge

    def add(self, kind: int, inside: Tensor, above: Tensor | int = 0) -> None:
        """Scores within the windows, and how many others were at or above each window's high."""
        self._above[kind] += above
        for part in inside.split(self.capacity):
            if self._kept_count + len(part) > self.capacity:
                scores = self._take_sorted()
                self._edges = self._coarse_edges(scores) if self._edges is None else self._edges
                self._dropped += _at_or_above(scores, self._edges)
                del scores
            self._kept[kind].append(part)
            self._kept_count += len(part)

    def curve(self, totals: tuple[int, int], fars: list[float]) -> Curve:
        """Once all scores are in. `totals` counts each kind. If all were kept, the bins at the points are single."""
        scores = self._take_sorted()
        if self._edges is not None:
            return self._curve(self._edges, self._dropped + _at_or_above(scores, self._edges), totals)
        edges = self._coarse_edges(scores)
        deciding = self.windows.new_tensor(
            self._curve(edges, _at_or_above(scores, edges), totals).deciding_windows(fars)
        )
        near = [
            kind[a:b].unique_consecutive() for kind in scores for a, b in torch.searchsorted(kind, deciding).tolist()
        ]
        edges = torch.cat([edges, _with_neighbours(near)]).unique()
        return self._curve(edges, _at_or_above(scores, edges), totals)

    def _take_sorted(self) -> list[Tensor]:
        kept, self._kept, self._kept_count = self._kept, ([], []), 0
        return [sorted_values(torch.cat([self.windows.new_empty(0), *parts])) for parts in kept]

    def _coarse_edges(self, scores: list[Tensor]) -> Tensor:
        """Quantiles of the scores so far. Even steps too, so that a window with none yet still narrows."""
        bins = min(self.capacity // 256 + 1, _MOST_BINS)
        lows, highs = self.windows.T[..., None]
        steps = torch.lerp(lows, highs, torch.linspace(0, 1, 17).to(self.windows))
        quantiles = [kind[:: len(kind) // bins + 1] for kind in scores]
        return _with_neighbours([*quantiles, steps.flatten(), steps.new_tensor([-math.inf, math.inf])]).unique()

    def _curve(self, edges: Tensor, kept_above: Tensor, totals: tuple[int, int]) -> Curve:
        # What was only counted lies in the gaps between the windows, and makes one bin of each gap.
        all_scores, windows = torch.tensor(totals, device="cpu")[:, None], self.windows.cpu()
        starts, stops = torch.cat([edges[:1], windows[:, 1]]), torch.cat([windows[:, 0], edges[-1:]])
        used = torch.searchsorted(starts, edges) <= torch.searchsorted(stops, edges, right=True)
        edges, kept_above = edges[used], kept_above[:, used]
        counted_above = torch.cat([all_scores, self._above.cpu()], 1) - kept_above[:, torch.searchsorted(edges, starts)]
        accepted = kept_above + torch.nn.functional.pad(counted_above, (0, 1))[:, torch.searchsorted(starts, edges)]
        bins = accepted.sum(0).diff().nonzero()[:, 0].flip(0)
        tar, far = accepted[:, bins].double() / all_scores
        return Curve(lows=edges[bins], highs=edges[bins + 1], tar=tar, far=far)


def _with_neighbours(values: list[Tensor]) -> Tensor:
    """On the host, with the floats on both sides of each, so that it can have a bin to itself."""
    joined = torch.cat(values).cpu()
    return torch.cat([joined, joined.nextafter(joined + 1), joined.nextafter(joined - 1)])


def _at_or_above(scores: list[Tensor], edges: Tensor) -> Tensor:
    return torch.stack([len(kind) - torch.searchsorted(kind, edges.to(kind.device)) for kind in scores]).cpu()
