"""Which refs are the positives of a block of T anchors, and which are their negatives."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from fastloss.fallback.common import on_host


class PairMask(Protocol):
    """For T anchors against M refs. Each anchor has P places for positives."""

    index: Tensor  # [T, P], the ref in each place
    vacant: Tensor  # [T, P], where a place holds no positive
    positive_count: Tensor  # [T, 1]
    negative_count: Tensor

    def keep_negatives(self, matrix: Tensor, fill: float) -> Tensor:
        """Overwrite all else in a [T, M] matrix."""

    def drop_unpaired(self, matrix: Tensor, fill: float) -> Tensor:
        """Overwrite each anchor's own entry and the ignored refs."""

    def scale_positives(self, matrix: Tensor, factor: Tensor) -> None: ...


class _Dense:
    """A place for every ref, so that no size depends on the labels and the host never waits."""

    def __init__(self, same: Tensor, unpaired: Tensor, dtype: torch.dtype) -> None:
        self.index = torch.arange(same.shape[1], device=same.device).expand_as(same)
        self.vacant, self._not_negative, self._unpaired = ~same | unpaired, same | unpaired, unpaired
        self.positive_count = same.shape[1] - self.vacant.sum(1, keepdim=True, dtype=dtype)
        self.negative_count = same.shape[1] - self._not_negative.sum(1, keepdim=True, dtype=dtype)

    def keep_negatives(self, matrix: Tensor, fill: float) -> Tensor:
        return matrix.masked_fill_(self._not_negative, fill)

    def drop_unpaired(self, matrix: Tensor, fill: float) -> Tensor:
        return matrix.masked_fill_(self._unpaired, fill)

    def scale_positives(self, matrix: Tensor, factor: Tensor) -> None:
        matrix.mul_(torch.where(self.vacant, 1.0, factor))


class _Groups:
    """Each anchor's positives as a run in the refs' order by label."""

    def __init__(self, labels: Tensor, ref_labels: Tensor, own: Tensor | None, ignore_index: int) -> None:
        ordered, self.order = ref_labels.sort(stable=True)
        ignored, self.own = ref_labels == ignore_index, own
        self.start, (self.ignored,) = torch.searchsorted(ordered, labels), ignored.nonzero(as_tuple=True)
        self.sizes = torch.searchsorted(ordered, labels, right=True) - self.start
        self.sizes.masked_fill_(labels == ignore_index, 0)
        self.negatives = (len(ordered) - len(self.ignored)) - self.sizes
        if own is not None:
            present = (own >= 0) & ~ignored[own]
            member = present & (ref_labels[own] == labels)
            self.sizes -= member.long()
            self.negatives -= (present ^ member).long()
            self.skipped = torch.where(member, own, len(ordered))  # the run has the anchor itself here


class _Listed:
    """As many places as the block's largest group needs, so masking costs what the positives cost."""

    def __init__(self, groups: _Groups, rows: slice, dtype: torch.dtype) -> None:
        order, sizes, refs = groups.order, groups.sizes[rows, None], len(groups.order)
        lanes = torch.arange(max(int(sizes.max()), 1), device=order.device)
        row_starts = torch.arange(0, len(sizes) * refs, refs, device=order.device)
        places = groups.start[rows, None] + lanes
        self.index, self.vacant = order.take(places.clamp_(max=refs - 1)), lanes >= sizes
        self._own, self._ignored = None, groups.ignored
        if groups.own is not None:
            own = groups.own[rows]
            self.index = order.take(places.add_(self.index >= groups.skipped[rows, None]).clamp_(max=refs - 1))
            self._own = (row_starts + own)[own >= 0]
        self._positives = (row_starts[:, None] + self.index).masked_select(~self.vacant)
        self.positive_count, self.negative_count = sizes.to(dtype), groups.negatives[rows, None].to(dtype)

    def keep_negatives(self, matrix: Tensor, fill: float) -> Tensor:
        matrix.view(-1).index_fill_(0, self._positives, fill)
        return self.drop_unpaired(matrix, fill)

    def drop_unpaired(self, matrix: Tensor, fill: float) -> Tensor:
        if self._own is not None:
            matrix.view(-1).index_fill_(0, self._own, fill)
        return matrix.index_fill_(1, self._ignored, fill)

    def scale_positives(self, matrix: Tensor, factor: Tensor) -> None:
        matrix.view(-1)[self._positives] *= factor


def masks_by_block(
    labels: Tensor, ref_labels: Tensor, *, own: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Callable[[slice], PairMask]:
    """`own` is each anchor's place among the refs, or -1. The counts have the given dtype."""
    if on_host(labels):
        groups = _Groups(labels.contiguous(), ref_labels, own, ignore_index)
        return lambda rows: _Listed(groups, rows, dtype)
    columns, ignored = torch.arange(len(ref_labels), device=labels.device), ref_labels == ignore_index

    def block(rows: slice) -> PairMask:
        unpaired = ignored if own is None else ignored | (columns == own[rows, None])
        return _Dense(labels[rows, None] == ref_labels, unpaired, dtype)

    return block
