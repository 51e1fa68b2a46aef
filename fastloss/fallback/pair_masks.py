"""Which refs are a block of anchors' positives, and which are not its negatives."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fastloss.fallback.primitives import on_host


class Pairs(Protocol):
    """For T anchors against M refs. Each anchor has K places for positives."""

    index: Tensor  # [T, K], the ref in each place
    absent: Tensor  # [T, K], where a place holds no positive
    positive_count: Tensor  # [T, 1]
    negative_count: Tensor

    def exclude(self, matrix: Tensor, fill: float) -> Tensor:
        """Overwrite all of a [T, M] matrix but the negatives."""

    def exclude_self(self, matrix: Tensor, fill: float) -> None:
        """Overwrite, where that saves work, each anchor's own entry and the ignored refs."""

    def scale_positives(self, matrix: Tensor, factor: Tensor) -> None: ...


class _Masked:
    """A place for every ref, so that no size depends on the labels and the host never waits."""

    def __init__(self, same: Tensor, present: Tensor, columns: Tensor, dtype: torch.dtype) -> None:
        self.index, self.absent, self.excluded = columns.expand_as(same), ~(same & present), same | ~present
        self.positive_count = (~self.absent).sum(1, keepdim=True, dtype=dtype)
        self.negative_count = (~self.excluded).sum(1, keepdim=True, dtype=dtype)

    def exclude(self, matrix: Tensor, fill: float) -> Tensor:
        return matrix.masked_fill_(self.excluded, fill)

    def exclude_self(self, matrix: Tensor, fill: float) -> None:
        pass

    def scale_positives(self, matrix: Tensor, factor: Tensor) -> None:
        matrix.mul_(torch.where(self.absent, 1.0, factor))


class _Groups:
    """Each anchor's positives as a run in the refs' order by label. In NumPy, whose calls cost less."""

    def __init__(
        self, labels: np.ndarray, ref_labels: np.ndarray, own: np.ndarray | None, ignore_index: int, dtype: torch.dtype
    ) -> None:
        self.order, self.own = ref_labels.argsort(kind="stable"), own
        ordered, ignored = ref_labels[self.order], ref_labels == ignore_index
        self.start = ordered.searchsorted(labels)
        self.sizes = ordered.searchsorted(labels, "right") - self.start
        self.sizes[labels == ignore_index] = 0
        self.ignored = torch.from_numpy(ignored.nonzero()[0]) if ignored.any() else None
        negatives = len(ordered) - np.count_nonzero(ignored) - self.sizes
        if own is not None:
            present = (own >= 0) & ~ignored[own]
            self.member = present & (ref_labels[own] == labels)
            self.sizes -= self.member
            negatives -= present & ~self.member
        counts = np.array([self.sizes, negatives], np.float32 if dtype == torch.float32 else np.float64)
        self.counts = counts[..., None]


class _Listed:
    """As many places as the block's largest group needs, so masking costs what the positives cost."""

    def __init__(self, groups: _Groups, rows: slice) -> None:
        order, sizes = groups.order, groups.sizes[rows, None]
        lanes, starts = np.arange(max(sizes.max(), 1)), np.arange(0, len(sizes) * len(order), len(order))
        places = groups.start[rows, None] + lanes
        index, absent = order.take(places, mode="clip"), lanes >= sizes
        self.own = None
        if groups.own is not None:
            own = groups.own[rows]
            past_own = index >= np.where(groups.member[rows], own, len(order))[:, None]
            index = order.take(places + past_own, mode="clip")
            self.own = (starts + own)[own >= 0]
        self.positives = (starts[:, None] + index)[~absent]
        self.index, self.absent, self.ignored = torch.from_numpy(index), torch.from_numpy(absent), groups.ignored
        self.positive_count, self.negative_count = map(torch.from_numpy, groups.counts[:, rows])

    def exclude(self, matrix: Tensor, fill: float) -> Tensor:
        matrix.numpy().reshape(-1)[self.positives] = fill
        self.exclude_self(matrix, fill)
        return matrix

    def exclude_self(self, matrix: Tensor, fill: float) -> None:
        if self.own is not None:
            matrix.numpy().reshape(-1)[self.own] = fill
        if self.ignored is not None:
            matrix.index_fill_(1, self.ignored, fill)

    def scale_positives(self, matrix: Tensor, factor: Tensor) -> None:
        matrix.numpy().reshape(-1)[self.positives] *= factor.numpy()


def pairs_by_block(
    labels: Tensor, ref_labels: Tensor, own: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Callable[[slice], Pairs]:
    """`own` is each anchor's place among the refs, or -1."""
    if on_host(labels):
        groups = _Groups(labels.numpy(), ref_labels.numpy(), None if own is None else own.numpy(), ignore_index, dtype)
        return lambda rows: _Listed(groups, rows)
    columns, live = torch.arange(len(ref_labels), device=labels.device), ref_labels != ignore_index

    def block(rows: slice) -> Pairs:
        present = live if own is None else live & (columns != own[rows, None])
        return _Masked(labels[rows, None] == ref_labels, present, columns, dtype)

    return block
