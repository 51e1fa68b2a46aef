"""A chunk of anchors with its similarities or distances, and what the row kernels all ask about it."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.access import strided
from fastloss.kernels.prepare import LIVE, Vectors
from fastloss.plans import PairPlan

# (anchors' labels, which are live, self_index or None, refs' labels, the values, their row length)
Table: TypeAlias = tl.tuple
# (upstream gradient, its stride, the divisors, the slopes to fill)
Backward: TypeAlias = tl.tuple


class Anchors(NamedTuple):
    rows: slice  # of the batch
    vectors: Vectors
    refs: Vectors
    self_index: Tensor | None
    values: Tensor  # [rows, refs, padded]

    @property
    def table(self) -> Table:
        own = None if self.self_index is None else strided(self.self_index[self.rows])
        live = self.vectors.scalars[LIVE.value]
        return self.vectors.labels, live, own, self.refs.labels, self.values, self.values.shape[1]

    def sizes(self, plan: PairPlan, batch: int) -> tuple[int, ...]:
        """The kernels' `batch, first, size, count, mirrored, ignore_index`."""
        sizes = (len(self.values), len(self.refs.labels))
        return batch, self.rows.start, *sizes, int(plan.mirrored), plan.ignore_index


SIZES = ["batch", "first", "size", "count", "mirrored", "ignore_index"]


def backward_arguments(upstream: Tensor, divisors: Tensor, slopes: Tensor) -> Backward:
    return upstream, upstream.stride(0) if upstream.dim() else 0, divisors, slopes


@triton.jit
def anchor(table: Table, rows: tl.tensor, first: tl.tensor, size: tl.tensor, mirrored: tl.tensor) -> tl.tuple:
    """Their labels, whether they are live, and their own places among the refs."""
    valid = rows < size
    own = tl.where(mirrored != 0, first + rows, -1)
    if table[2] is not None:
        own = tl.load(table[2][0] + rows * table[2][1], valid, 0).to(tl.int64)
    return tl.load(table[0] + rows, valid, 0), tl.load(table[1] + rows, valid, 0.0).to(tl.int32) != 0, own.to(tl.int32)


@triton.jit
def compared(
    table: Table, who: tl.tuple, rows: tl.tensor, columns: tl.tensor, count: tl.tensor, ignore_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The values at these columns (0 where either side is ignored), and the masks of positives and of negatives."""
    label, live, own = who
    ref_label = tl.load(table[3] + columns, columns < count, 0)
    values = tl.load(table[4] + rows * table[5] + columns, live & (columns < table[5]), 0.0)
    present = live & (columns < count) & (ref_label != ignore_index)
    other = present & (columns != own)
    return tl.where(present, values, 0.0), other & (ref_label == label), other & (ref_label != label)


@triton.jit
def weight(backward: Backward, rows: tl.tensor, live: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """The loss's gradient in one part of these anchors' terms."""
    return tl.load(backward[0] + rows * backward[1], live, 0.0) / tl.load(backward[2] + PART)


@triton.jit
def per_difference(slope: tl.tensor, distance: tl.tensor, EUCLIDEAN: tl.constexpr) -> tl.tensor:
    """Distance 0 has gradient 0."""
    return tl.where(distance > 0.0, slope / distance, 0.0) if EUCLIDEAN else slope
