"""A chunk of classes, with the buffers that the kernels share for it.

When every class fits the workspace there is one chunk, and the forward pass keeps its buffers.
Otherwise one set of buffers serves chunk after chunk, and the backward pass fills them again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.kernels.access import ceil_div, padded
from fastloss.kernels.tiles import CLASS_TILE, converts_in_pipeline
from fastloss.outputs import class_count, sub_centers, with_centers
from fastloss.plans import HeadPlan

# Past this many rows, too many programs would each round and measure the same weights.
_MAX_FUSED_BATCH = 512
_TILE_TABLES = 6  # [tiles, B] float32 tables alive at once, at most


class Buffers(NamedTuple):
    exponentials: Tensor  # [K, B, width]
    offsets: Tensor  # [tiles, B]
    copy: Tensor  # [width, K, D], the weights in the product's dtype; empty if they serve as they are
    norms: Tensor  # [2, K, width]: the factor that normalises the operand, and the weight's own length


class Chunk(NamedTuple):
    first: int
    size: int
    weight: Tensor  # [rows, K, D]: the chunk's own rows, or all of them if there is a list of classes
    classes: Tensor | None
    buffers: Buffers

    def rows_of(self, parameter: Tensor) -> Tensor:
        """The part of a tensor indexed by class that goes with `weight`."""
        return parameter[self.first : self.first + self.size] if self.classes is None else parameter

    @property
    def copy(self) -> Tensor | None:
        return self.buffers.copy if len(self.buffers.copy) else None

    @property
    def operand(self) -> tuple[Tensor, Tensor | None]:
        """The weights to multiply once they are staged, and the list that indexes them."""
        return (self.weight, self.classes) if self.copy is None else (self.copy[: self.size], None)


def needs_copy(plan: HeadPlan, weight: Tensor) -> bool:
    if plan.product == torch.float32:
        return False
    return weight.dtype != plan.product or (plan.product == torch.float16 and plan.normalize_weight)


def stages_in_sweep(plan: HeadPlan, x: Tensor, centers: int) -> bool:
    """Whether the sweep takes the norms itself, which saves a pass over the weights.

    float16 must know a norm before it rounds.
    """
    if plan.product == torch.float16 or centers > 1 or len(x) > _MAX_FUSED_BATCH or plan.matrix:
        return False
    return plan.product == torch.float32 or converts_in_pipeline(x)


def partial_budget(workspace: int) -> int:
    """The bytes set aside for the partial sums of dx."""
    return min(workspace // 8, 2**26)


def chunk_width(plan: HeadPlan, x: Tensor, weight: Tensor) -> int:
    batch, centers, features = padded(x.shape[0]), sub_centers(weight), x.shape[1]
    elements = (0 if plan.matrix else batch) + (features if needs_copy(plan, weight) else 0)
    tile_bytes = CLASS_TILE * centers * (elements * plan.product.itemsize + 8) + _TILE_TABLES * 4 * batch
    return max((plan.workspace - partial_budget(plan.workspace)) // tile_bytes, 1) * CLASS_TILE


def kept_width(plan: HeadPlan, x: Tensor, weight: Tensor, classes: Tensor | None) -> int:
    width = padded(class_count(weight, classes), CLASS_TILE)
    return width if plan.keeps and width <= chunk_width(plan, x, weight) else 0


def allocate(plan: HeadPlan, x: Tensor, weight: Tensor, width: int, for_backward: bool) -> Buffers:
    (batch, features), centers = x.shape, sub_centers(weight)
    copies = needs_copy(plan, weight) and (for_backward or not stages_in_sweep(plan, x, centers))
    return Buffers(
        x.new_empty((centers, batch, width if for_backward and not plan.matrix else 0), dtype=plan.product),
        x.new_empty((0 if plan.matrix else width // CLASS_TILE, padded(batch)), dtype=torch.float32),
        x.new_empty((width if copies else 0, centers, features), dtype=plan.product),
        x.new_empty((2, centers, width), dtype=torch.float32),
    )


def chunks(
    plan: HeadPlan, x: Tensor, weight: Tensor, classes: Tensor | None, kept: Buffers, for_backward: bool
) -> Iterator[Chunk]:
    count, buffers, weight = class_count(weight, classes), kept, with_centers(weight)
    if not kept.norms.shape[2]:
        width = min(chunk_width(plan, x, weight), padded(count, CLASS_TILE))
        buffers = allocate(plan, x, weight, width, for_backward)
    width = buffers.norms.shape[2]
    for first in range(0, ceil_div(count, width) * width, width):
        span = slice(first, first + width)
        own, listed = (weight[span], None) if classes is None else (weight, classes[span].contiguous())
        yield Chunk(first, min(width, count - first), own, listed, buffers)
