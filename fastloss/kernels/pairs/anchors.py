"""A chunk of anchors with its scores (similarities or distances), and what the row kernels all ask about it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import PairPlan
from fastloss.kernels.common.arguments import Vector
from fastloss.kernels.common.labels import read_labels
from fastloss.kernels.pairs.distances import NEAR
from fastloss.kernels.pairs.operands import Embeddings


class Pairs(NamedTuple):
    """A chunk, for a kernel."""

    scores: Any  # [anchors, width]
    width: int
    labels: Any
    live: Any
    squares: Any  # None for similarities
    self_index: Any
    self_index_stride: Any
    ref_labels: Any


class Backward(NamedTuple):
    upstream: Any  # [2, B]
    part_stride: int
    row_stride: int
    divisors: Any
    slopes: Any  # to fill; shaped as the scores


class Anchor(NamedTuple):
    label: Any
    live: Any
    own: Any  # its place among the refs


SIZES = ["batch", "first", "size", "count", "mirrored", "ignore_index"]


class AnchorChunk(NamedTuple):
    rows: slice  # of the batch
    batch: int
    anchors: Embeddings
    refs: Embeddings
    self_index: Tensor | None
    scores: Tensor  # [rows, padded refs]

    def arguments(self, plan: PairPlan) -> dict[str, Any]:
        """A kernel's `pairs` and its `SIZES`."""
        pairs = Pairs(
            scores=self.scores,
            width=self.scores.shape[1],
            labels=self.anchors.labels,
            live=self.anchors.live,
            squares=None if plan.measure == "dot" else self.anchors.squares,
            self_index=None if self.self_index is None else self.self_index[self.rows],
            self_index_stride=None if self.self_index is None else self.self_index.stride(0),
            ref_labels=self.refs.labels,
        )
        return {
            "pairs": pairs,
            "batch": self.batch,
            "first": self.rows.start,
            "size": self.scores.shape[0],
            "count": self.refs.labels.shape[0],
            "mirrored": int(plan.mirrored),
            "ignore_index": plan.ignore_index,
        }


@triton.jit
def read_anchor(pairs: Pairs, rows: tl.tensor, first: tl.tensor, size: tl.tensor, mirrored: tl.tensor) -> Anchor:
    valid = rows < size
    own = tl.where(mirrored != 0, first + rows, -1)
    if pairs.self_index is not None:
        own = read_labels(Vector(pairs.self_index, pairs.self_index_stride), rows, valid)
    return Anchor(tl.load(pairs.labels + rows, valid, 0), tl.load(pairs.live + rows, valid, 0) != 0, own.to(tl.int32))


@triton.jit
def compare(
    pairs: Pairs, anchor: Anchor, rows: tl.tensor, columns: tl.tensor, count: tl.tensor, ignore_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores at these columns (0 where either side is ignored), and the masks of positives and of negatives."""
    ref_label = tl.load(pairs.ref_labels + columns, columns < count, 0)
    scores = tl.load(pairs.scores + rows * pairs.width + columns, anchor.live & (columns < pairs.width), 0.0)
    present = anchor.live & (columns < count) & (ref_label != ignore_index)
    other = present & (columns != anchor.own)
    return tl.where(present, scores, 0.0), other & (ref_label == anchor.label), other & (ref_label != anchor.label)


@triton.jit
def term_gradient(backward: Backward, rows: tl.tensor, live: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """The loss's gradient in one part of these anchors' terms."""
    upstream = tl.load(backward.upstream + PART * backward.part_stride + rows * backward.row_stride, live, 0.0)
    return upstream / tl.load(backward.divisors + PART)


@triton.jit
def per_difference(slope: tl.tensor, distance: tl.tensor, EUCLIDEAN: tl.constexpr) -> tl.tensor:
    """Distance 0 has gradient 0."""
    return tl.where(distance > 0.0, slope / distance, 0.0) if EUCLIDEAN else slope


@triton.jit
def near_limit(pairs: Pairs, rows: tl.tensor, live: tl.tensor, EUCLIDEAN: tl.constexpr) -> tl.tensor:
    limit = tl.load(pairs.squares + rows, live, 0.0) * NEAR
    return tl.sqrt(limit) if EUCLIDEAN else limit


@triton.jit
def mark_near(slope: tl.tensor, distance: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A near pair's gradient cancels in a product, so it is taken from the difference. Its slope's last bit says so."""
    near = (distance < limit) & (slope != 0.0)
    return (slope.to(tl.int32, bitcast=True) & -2 | near.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def is_near(slope: tl.tensor) -> tl.tensor:
    return slope.to(tl.int32, bitcast=True) & 1 != 0
