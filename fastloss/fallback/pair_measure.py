"""Similarities and distances between two sets of vectors.

A squared distance comes from a product, after a common pivot is taken from all vectors. The few
pairs that are too near for that are measured again.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastloss.fallback.pair_masks import Pairs
from fastloss.fallback.primitives import length_of, on_host, product
from fastloss.formulas import xp
from fastloss.formulas.geometry import NEAR, deficit
from fastloss.plans import PairPlan, accumulator

FAR = 1e37  # the distance to a ref that is no negative
_NEAR_IN_FLOAT64 = 1e-8
_DIRECT_SHARE = 64  # a pair measured directly costs as much as this many by a float64 product


class Vectors(NamedTuple):
    units: Tensor  # [N, D], normalised if the loss normalises; 0 in an ignored row
    lengths: Tensor  # [N, 1], what they were divided by; NaN if the row is not finite
    centered: Tensor  # for distances: the units less the pivot...
    squares: Tensor  # ...their [N, 1] squared norms...
    deficits: Tensor  # ...and for the cosine distance, `deficit`

    @property
    def operand(self) -> Tensor:
        return self.centered if self.centered.shape[1] else self.units


def allocate_vectors(plan: PairPlan, like: Tensor, count: int) -> Vectors:
    features, distance, exact = like.shape[1], plan.measure != "dot", accumulator(plan.product)
    widths = (features, 1, features if distance else 0, int(distance), int(plan.measure == "cosine"))
    return Vectors(*(like.new_empty((count, width), dtype=exact) for width in widths))


def normalize(plan: PairPlan, x: Tensor, ignored: Tensor | None, out: Vectors) -> None:
    x = x.to(out.units.dtype)
    x = x if ignored is None else x.masked_fill(ignored[:, None], 0.0)
    norm = xp.row_norm(x)
    out.lengths.copy_(length_of(norm, plan.normalize))
    torch.div(x, out.lengths, out=out.units)
    if plan.measure == "cosine":
        out.deficits.copy_(deficit(norm))


def find_pivot(plan: PairPlan, units: Tensor, ignored: Tensor | None, out: Tensor) -> None:
    """The mean, or where an outlier or a row of padding could move that far, the median of three rows."""
    if plan.normalize and ignored is None:
        torch.mean(units, 0, out=out)
        return
    three = units[:: -(-len(units) // 3)] if ignored is None else units[ignored.argsort(stable=True)[:3]]
    first, second, third = (three[row % len(three)] for row in range(3))
    torch.clamp(third, torch.minimum(first, second), torch.maximum(first, second), out=out)


def center(vectors: Vectors, pivot: Tensor) -> None:
    torch.sub(vectors.units, pivot, out=vectors.centered)
    torch.sum(vectors.centered.square(), 1, keepdim=True, out=vectors.squares)


def measure(plan: PairPlan, anchors: Vectors, refs: Vectors, pairs: Pairs) -> Tensor:
    if plan.measure == "dot":
        return product(anchors.units, refs.units.T)
    if on_host(anchors.units):
        squared = _squared_distances(anchors, refs, pairs)
    else:
        squared = torch.cdist(anchors.units, refs.units, compute_mode="donot_use_mm_for_euclid_dist").square_()
    if plan.measure == "cosine":
        return torch.add(refs.deficits.T, squared, alpha=0.5, out=squared).add_(anchors.deficits)
    return squared.sqrt_() if plan.measure == "euclidean" else squared


def _squared_distances(anchors: Vectors, refs: Vectors, pairs: Pairs) -> Tensor:
    squared = product(anchors.centered * -2.0, refs.centered.T, refs.squares[:, 0]).add_(anchors.squares)
    near = _near_pairs(squared, anchors.squares.numpy() * NEAR, pairs)
    if len(near) * _DIRECT_SHARE > squared.numel() > 2**14 and squared.dtype == torch.float32:
        origin = refs.units[0].double() - refs.centered[0]
        a, b = anchors.units - origin, refs.units - origin
        squares = xp.row_dot(a, a)
        exact = torch.addmm(xp.row_dot(b, b).T, a, b.T, alpha=-2.0).add_(squares)
        near = _near_pairs(squared.copy_(exact), squares.numpy() * _NEAR_IN_FLOAT64, pairs)
    step = max(squared.numel() // refs.units.shape[1], 64)
    for start in range(0, len(near), step):
        flat = near[start : start + step]
        rows, columns = map(torch.from_numpy, np.divmod(flat, squared.shape[1]))
        difference = anchors.units.index_select(0, rows).sub_(refs.units.index_select(0, columns))
        squared.numpy().put(flat, difference.square_().sum(1).numpy())
    return squared


def _near_pairs(squared: Tensor, limits: np.ndarray, pairs: Pairs) -> np.ndarray:
    pairs.exclude_self(squared, FAR)
    if not (squared.amin(1).numpy() < limits[:, 0]).any():
        return np.empty(0, np.int64)
    return np.flatnonzero(squared.numpy() < limits)


def per_difference(plan: PairPlan, slopes: Tensor, distances: Tensor) -> Tensor:
    """In place, from slopes in the measure to multiples of each pair's difference. Distance 0 has gradient 0."""
    return slopes.div_(distances).nan_to_num_(0.0, 0.0, 0.0) if plan.measure == "euclidean" else slopes
