"""A head's classes, a tile of T at a time.

A tile's logits are [T * K, B], so that it is one contiguous piece of the exponentials kept for the backward pass.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core.outputs import class_count, sub_centers
from fastloss.core.plans import HeadPlan, accumulator
from fastloss.fallback import cpu
from fastloss.fallback.common import divisors_of, mask_or_none, on_host, tile_elements, zero_rows
from fastloss.fallback.products import operand_dtype


class Tiling(NamedTuple):
    size: int  # classes in a tile
    kept: int  # classes whose exponentials are kept for the backward pass
    forward: torch.dtype  # of the operands that give the logits
    backward: torch.dtype  # of the kept exponentials, and the operands that give the gradients


def plan_tiles(plan: HeadPlan, x: Tensor, weight: Tensor, classes: Tensor | None) -> Tiling:
    forward = operand_dtype(plan.product, x, normalized=plan.normalize_x and plan.normalize_weight)
    # Unlike a logit, a gradient may be rounded.
    backward = plan.product if plan.product == torch.bfloat16 and on_host(x) and cpu.HAS_BFLOAT16 else forward

    batch, features, centers = max(x.shape[0], 1), x.shape[1], sub_centers(weight)
    if on_host(x):  # the allocator leaves gaps between the temporaries
        temporaries = 16 * max(batch, features)
    else:
        masks = plan.smooth or plan.matrix or centers > 1 or plan.filter_above < math.inf
        temporaries = (8 if masks else 2) * batch + 5 * features
    if plan.formula is not None:  # each step of its value and of its slopes leaves one
        temporaries += (4 + 3 * plan.formula.steps + plan.number_slopes) * batch
    exact = accumulator(plan.product).itemsize
    class_bytes = centers * temporaries * exact
    size = max(tile_elements(x) // (centers * max(batch, features // 2)) // 256, 1) * 256
    size = max(min(size, plan.workspace // 2 // class_bytes), 16) // 16 * 16
    tile_bytes = batch * (size * centers * backward.itemsize + exact)
    keeps = plan.keeps and not (plan.smooth and plan.formula is not None)  # that would take the slopes as well
    tiles = max(plan.workspace - size * class_bytes, 0) // tile_bytes if keeps else 0
    return Tiling(size, min(tiles * size, class_count(weight, classes)), forward, backward)


class ClassTile(NamedTuple):
    number: int
    span: slice  # of the classes in use...
    center_span: slice  # ...and of their sub-centers
    ids: Tensor | None  # its rows of the weight, unless those are `span`
    padding: Tensor | None  # where `ids` stand for no class
    weight: Tensor  # [T * K, D], unrounded
    inverse_norms: Tensor | None  # [T * K, 1], if the weights are normalised
    operand: Tensor  # the weights as the products read them
    factors: Tensor | None  # the inverse norms, unless the operand has them in it


def class_tiles(
    tiling: Tiling, weight: Tensor, *, classes: Tensor | None, inverse_norms: Tensor | None, find_norms: bool
) -> Iterator[ClassTile]:
    """With `find_norms`, fills the [C * K, 1] `inverse_norms` as it goes."""
    count, centers = class_count(weight, classes), sub_centers(weight)
    for number, start in enumerate(range(0, count, tiling.size)):
        span = slice(start, min(start + tiling.size, count))
        center_span = slice(span.start * centers, span.stop * centers)
        if classes is None:
            ids, padding, rows = None, None, weight[span]
        else:
            ids, padding = classes[span].clamp(min=0), mask_or_none(classes[span] < 0)
            rows = zero_rows(weight.index_select(0, ids), padding)
        rows = rows.flatten(0, -2).to(accumulator(tiling.forward))

        inverses = None if inverse_norms is None else inverse_norms[center_span]
        if inverses is not None and find_norms:
            torch.reciprocal(divisors_of(rows), out=inverses)
        if inverses is not None and tiling.forward != rows.dtype:  # raw weights may be out of float16's range
            operand, factors = torch.mul(rows, inverses, out=torch.empty_like(rows, dtype=tiling.forward)), None
        else:
            operand, factors = rows.to(tiling.forward), inverses
        yield ClassTile(number, span, center_span, ids, padding, rows, inverses, operand, factors)
