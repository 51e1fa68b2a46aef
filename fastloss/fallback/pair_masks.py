"""Which refs are a block of anchors' positives, and which are not its negatives."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array


class Pairs(Protocol):
    """For T anchors against M refs. Each anchor has K places for positives."""

    index: Array  # [T, K], the ref in each place
    absent: Array  # [T, K], where a place holds no positive
    positive_count: Array  # [T, 1]
    negative_count: Array

    def exclude(self, matrix: Array, fill: float) -> Array:
        """Overwrite all of a [T, M] matrix but the negatives."""

    def exclude_self(self, matrix: Array, fill: float) -> None:
        """Overwrite, where that saves work, each anchor's own entry and the ignored refs."""

    def scale_positives(self, matrix: Array, factor: Array) -> None: ...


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
    """Each anchor's positives as a run in the refs' order by label."""

    def __init__(self, labels: np.ndarray, ref_labels: np.ndarray, own: np.ndarray | None, ignore_index: int) -> None:
        self.order, self.own = ref_labels.argsort(kind="stable"), own
        ordered, ignored = ref_labels[self.order], ref_labels == ignore_index
        self.start, (self.ignored,) = ordered.searchsorted(labels), ignored.nonzero()
        self.sizes = ordered.searchsorted(labels, "right") - self.start
        if len(self.ignored):
            self.sizes[labels == ignore_index] = 0
        self.negatives = (len(ordered) - len(self.ignored)) - self.sizes
        if own is not None:
            present = (own >= 0) & ~ignored[own]
            member = present & (ref_labels[own] == labels)
            self.sizes -= member
            self.negatives -= present ^ member
            self.skipped = np.where(member, own, len(ordered))  # the run has the anchor itself here


class _Listed:
    """As many places as the block's largest group needs, so masking costs what the positives cost."""

    def __init__(self, groups: _Groups, rows: slice, like: Array) -> None:
        order, sizes = groups.order, groups.sizes[rows, None]
        lanes, starts = np.arange(max(sizes.max(), 1)), np.arange(0, len(sizes) * len(order), len(order))
        places = groups.start[rows, None] + lanes
        index, absent = order.take(places, mode="clip"), lanes >= sizes
        self.own, self.ignored = None, groups.ignored
        if groups.own is not None:
            own = groups.own[rows]
            index = order.take(places + (index >= groups.skipped[rows, None]), mode="clip")
            self.own = (starts + own)[own >= 0]
        self.positives = (starts[:, None] + index)[~absent]
        self.index, self.absent = xp.beside(index, like), xp.beside(absent, like)
        self.positive_count = xp.cast(xp.beside(sizes, like), like)
        self.negative_count = xp.cast(xp.beside(groups.negatives[rows, None], like), like)

    def exclude(self, matrix: Array, fill: float) -> Array:
        xp.shared(matrix, numpy=True).put(self.positives, fill)
        self.exclude_self(matrix, fill)
        return matrix

    def exclude_self(self, matrix: Array, fill: float) -> None:
        if self.own is not None:
            xp.shared(matrix, numpy=True).put(self.own, fill)
        if len(self.ignored):
            xp.shared(matrix, numpy=False).index_fill_(1, torch.from_numpy(self.ignored), fill)

    def scale_positives(self, matrix: Array, factor: Array) -> None:
        xp.shared(matrix, numpy=True).reshape(-1)[self.positives] *= xp.shared(factor, numpy=True)


def pairs_by_block(
    labels: Array, ref_labels: Array, own: Array, ignore_index: int, like: Array
) -> Callable[[slice], Pairs]:
    """`own` is None, or each anchor's place among the refs or -1. The counts have the library and dtype of `like`."""
    if not isinstance(labels, Tensor):
        groups = _Groups(labels, ref_labels, own, ignore_index)
        return lambda rows: _Listed(groups, rows, like)
    columns, live = torch.arange(len(ref_labels), device=labels.device), ref_labels != ignore_index

    def block(rows: slice) -> Pairs:
        present = live if own is None else live & (columns != own[rows, None])
        return _Masked(labels[rows, None] == ref_labels, present, columns, like.dtype)

    return block
