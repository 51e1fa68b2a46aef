"""Similarities and distances between two sets of vectors.

A squared distance comes from a product, after a common pivot is taken from all vectors. The few
pairs that are too near for that are measured again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.pair_masks import Pairs
from fastloss.fallback.primitives import length_of, product, symmetric_product, without
from fastloss.formulas.geometry import NEAR, deficit
from fastloss.plans import PairPlan

FAR = 1e37  # the distance to a ref that is no negative
_NEAR_IN_FLOAT64 = 1e-8
_DIRECT_SHARE = 64  # a pair measured directly costs as much as this many by a float64 product


class Vectors(NamedTuple):
    units: Array  # [N, D], normalised if the loss normalises; 0 in an ignored row
    lengths: Array  # [N, 1], what they were divided by; NaN if the row is not finite
    centered: Array = None  # for distances: the units less the pivot...
    squares: Array = None  # ...their [N, 1] squared norms...
    deficits: Array = None  # ...and for the cosine distance, `deficit`

    @property
    def operand(self) -> Array:
        return self.units if self.centered is None else self.centered


def allocate_vectors(plan: PairPlan, like: Array, count: int, dtype: torch.dtype) -> list[Array]:
    """The fields that this measure uses."""
    widths = (like.shape[1], 1, like.shape[1], 1, 1)[: {"dot": 2, "cosine": 5}.get(plan.measure, 4)]
    return [xp.empty(like, (count, width), dtype) for width in widths]


def normalize(plan: PairPlan, x: Array, ignored: Array, out: Vectors) -> None:
    x = without(x, ignored)
    out.lengths[:] = length_of(x, plan.normalize)
    xp.divide(x, out.lengths, out=out.units)
    if plan.measure == "cosine":
        out.deficits[:] = deficit(xp.row_norm(x))


def find_pivot(plan: PairPlan, units: Array, ignored: Array) -> Array:
    """The mean, or where an outlier or a row of padding could move that far, the median of three rows."""
    if plan.normalize and ignored is None:
        return xp.sum(units, 0) / units.shape[0]
    three = units[:: -(-units.shape[0] // 3)] if ignored is None else units[xp.stable_order(ignored)[:3]]
    first, second, third = (three[row % three.shape[0]] for row in range(3))
    return xp.minimum(xp.maximum(third, xp.minimum(first, second)), xp.maximum(first, second))


def center(vectors: Vectors, pivot: Array) -> None:
    xp.subtract(vectors.units, pivot, out=vectors.centered)
    vectors.squares[:] = xp.row_dot(vectors.centered, vectors.centered)


def measure(plan: PairPlan, anchors: Vectors, refs: Vectors, pairs: Pairs) -> Array:
    # Strips may round equal pairs differently, and the triplets' ties depend on them.
    multiply = symmetric_product if anchors is refs and plan.mining == "pooled" else product
    if plan.measure == "dot":
        return multiply(anchors.units, refs.units.T)
    if xp.on_host(anchors.units):
        squared = _squared_distances(multiply, anchors, refs, pairs)
    else:
        squared = torch.cdist(anchors.units, refs.units, compute_mode="donot_use_mm_for_euclid_dist").square_()
    if plan.measure == "cosine":
        return xp.add(xp.add_product(refs.deficits.T, squared, 0.5, out=squared), anchors.deficits, out=squared)
    return xp.sqrt(squared, out=squared) if plan.measure == "euclidean" else squared


def _squared_distances(multiply: Callable[..., Array], anchors: Vectors, refs: Vectors, pairs: Pairs) -> Array:
    squared = multiply(anchors.centered * -2.0, refs.centered.T, refs.squares[:, 0])
    squared += anchors.squares
    near, view = _near_pairs(squared, anchors.squares * NEAR, pairs), xp.shared(squared, numpy=True)
    if len(near) * _DIRECT_SHARE > view.size > 2**14 and view.dtype == np.float32:
        units, ref_units, ref_centered = (xp.shared(t, numpy=False) for t in (anchors.units, refs.units, refs.centered))
        origin = ref_units[0].double() - ref_centered[0]
        a, b = units - origin, ref_units - origin
        squares = xp.row_dot(a, a)
        torch.from_numpy(view).copy_(torch.addmm(xp.row_dot(b, b).T, a, b.T, alpha=-2.0).add_(squares))
        near = _near_pairs(squared, squares * _NEAR_IN_FLOAT64, pairs)
    step = max(view.size // refs.units.shape[1], 64)
    for start in range(0, len(near), step):
        flat = near[start : start + step]
        rows, columns = np.divmod(flat, view.shape[1])
        difference = xp.take(anchors.units, xp.beside(rows, squared))
        difference -= xp.take(refs.units, xp.beside(columns, squared))
        view.put(flat, xp.shared(xp.row_dot(difference, difference), numpy=True))
    return squared


def _near_pairs(squared: Array, limits: Array, pairs: Pairs) -> np.ndarray:
    pairs.exclude_self(squared, FAR)
    limits = xp.shared(limits, numpy=True)
    if isinstance(squared, torch.Tensor) and not (xp.amin(squared, 1).numpy() < limits).any():  # on every thread
        return np.empty(0, np.int64)
    return (xp.shared(squared, numpy=True) < limits).ravel().nonzero()[0]


def per_difference(plan: PairPlan, slopes: Array, distances: Array) -> Array:
    """In place, from slopes in the measure to multiples of each pair's difference. Distance 0 has gradient 0."""
    return xp.finite_or_zero(xp.divide(slopes, distances, out=slopes)) if plan.measure == "euclidean" else slopes
