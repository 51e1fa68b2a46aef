"""A block's [T, M] similarities or distances."""

import torch
from torch import Tensor

from fastloss.core.plans import PairPlan
from fastloss.fallback.pairs.masks import PairMask
from fastloss.fallback.pairs.near import NearPairs, squared_distances
from fastloss.fallback.pairs.operands import Operands
from fastloss.fallback.products import operand_dtype, product


def scores(plan: PairPlan, anchors: Operands, refs: Operands, mask: PairMask, *, near: NearPairs) -> Tensor:
    """For distances, also fills `near`."""
    if plan.measure == "dot":
        dtype = operand_dtype(plan.product, refs.units, normalized=plan.normalize)
        return product(anchors.units.to(dtype), refs.units.to(dtype).T)
    squared = squared_distances(anchors, refs, mask, out=near)
    if plan.measure == "cosine":
        return torch.add(refs.deficits.T, squared, alpha=0.5, out=squared).add_(anchors.deficits)
    return squared.sqrt_() if plan.measure == "euclidean" else squared


def per_difference(plan: PairPlan, slopes: Tensor, distances: Tensor) -> Tensor:
    """In place, from slopes in the score to multiples of each pair's difference. Distance 0 has gradient 0."""
    return slopes.div_(distances).nan_to_num_(0.0, 0.0, 0.0) if plan.measure == "euclidean" else slopes
