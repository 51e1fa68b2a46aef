"""One tile of classes: its logits, their exponentials and its share of the gradients.

Tiles are class-major, [T, K, B], so that each is one contiguous piece of the kept buffer. Logits are
in base 2, because `exp2` is four times as fast as `exp` on CPU.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.fallback.primitives import gradient_dtype, length_of, product, tile_elements
from fastloss.formulas import xp
from fastloss.formulas.geometry import LOG2_E
from fastloss.outputs import class_count, with_centers
from fastloss.plans import HeadPlan, accumulator

EXCLUDED = -1.0  # stands for the exponential of a logit that label smoothing must not reach
_TEMPORARIES = 16  # tile-sized tensors alive at once, and the gaps that the allocator leaves between them


def tiling(plan: HeadPlan, x: Tensor, weight: Tensor, classes: Tensor | None) -> tuple[int, int]:
    """Classes in a tile, and how many classes' exponentials are kept for the backward pass."""
    batch, (_, centers, features) = max(x.shape[0], 1), with_centers(weight).shape
    exact = accumulator(plan.product).itemsize
    class_bytes = _TEMPORARIES * centers * max(batch, features) * exact
    size = max(tile_elements(x) // (centers * max(batch, features)), 256)
    size = max(min(size, plan.workspace // 2 // class_bytes), 16) // 16 * 16
    tile_bytes = batch * (size * centers * gradient_dtype(plan.product, x).itemsize + exact)
    tiles = max(plan.workspace - size * class_bytes, 0) // tile_bytes if plan.keeps else 0
    return size, min(tiles * size, class_count(weight, classes))


class Tile(NamedTuple):
    number: int
    span: slice  # of the classes in use
    ids: Tensor | None  # its rows of the weight, -1 for padding, when they are not `span`
    weight: Tensor  # [T * K, D]

    def rows_of(self, parameter: Tensor) -> Tensor:
        return parameter[self.span] if self.ids is None else parameter.index_select(0, self.ids.clamp(min=0))


def tiles(weight: Tensor, classes: Tensor | None, size: int, dtype: torch.dtype) -> Iterator[Tile]:
    count = class_count(weight, classes)
    for number, start in enumerate(range(0, count, size)):
        span = slice(start, min(start + size, count))
        tile = Tile(number, span, None if classes is None else classes[span], weight)
        rows = tile.rows_of(weight).reshape(-1, weight.shape[-1]).to(dtype)
        if rows.stride(1) != 1:  # stored [D, C]: gather its scattered pieces once, without transposing them
            rows = rows.T.contiguous().T
        if tile.ids is not None and (not rows.is_cpu or tile.ids.min() < 0):
            rows.view(len(tile.ids), -1).masked_fill_(tile.ids[:, None] < 0, 0.0)
        yield tile._replace(weight=rows)


def column_factors(tile: Tile, normalize: bool) -> Tensor:
    """[T * K, 1]: what multiplies each weight. NaN for a weight that is not finite."""
    return length_of(xp.row_norm(tile.weight), normalize).reciprocal_()


def _folded(tile: Tensor) -> tuple[Tensor, int]:
    """A view with several classes a row, and how many. Short rows of odd length would not be vectorised."""
    classes, batch = tile.shape
    folds = 16 if batch % 16 and batch < 256 <= classes and classes % 16 == 0 else 1
    return tile.view(-1, folds * batch) if folds > 1 else tile, folds


def _repeated(by_row: Tensor, folds: int) -> Tensor:
    return by_row.repeat(folds) if folds > 1 else by_row


def _over_classes(reduce: Callable[[Tensor, int], Tensor], wide: Tensor, folds: int) -> Tensor:
    return reduce(reduce(wide, 0).view(folds, -1), 0) if folds > 1 else reduce(wide, 0)


class Sweep:
    """The logits of one batch against tile after tile."""

    def __init__(self, plan: HeadPlan, scaled: Tensor, scale: Tensor, slots: Tensor, bias: Tensor | None) -> None:
        self.plan, self.slots, self.bias = plan, slots, bias
        self.operand = (scaled * LOG2_E).T
        self.ceiling = scale.T * (plan.filter_above * LOG2_E) if plan.filter_above < math.inf else None

    def logits(self, tile: Tile, factors: Tensor) -> tuple[Tensor, Tensor | None]:
        """[T, B] logits, and with sub-centers a [T, K, B] mask of ones at each winner."""
        logits, winners = product(tile.weight, self.operand).contiguous().mul_(factors), None
        count = tile.span.stop - tile.span.start
        if len(logits) > count:
            winners = logits.view(count, len(logits) // count, -1)
            logits = winners.amax(1)
            unclaimed = torch.ones_like(logits)
            for center in winners.unbind(1):  # the first wins a tie
                unclaimed.sub_(torch.eq(center, logits, out=center).mul_(unclaimed))
        if self.bias is not None:
            logits.add_(tile.rows_of(self.bias).to(logits.dtype)[:, None], alpha=LOG2_E)
        if tile.ids is not None and (not logits.is_cpu or tile.ids.min() < 0):
            logits.masked_fill_(tile.ids[:, None] < 0, -math.inf)
        return logits, winners

    def exponentials(self, tile: Tile, logits: Tensor, winners: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Overwrites the logits. Returns what the backward pass needs, [T * K, B], then each row's
        offset, its sum of exponentials, and its sum of logits if there is smoothing."""
        if self.ceiling is not None:
            passed = xp.above(logits, self.ceiling).neg_().add_(1.0)
            logits.masked_fill_(passed == 0, 0.0)
            winners = passed[:, None] if winners is None else winners.mul_(passed[:, None])
        local = (self.slots - tile.span.start)[None]
        index = local.clamp(0, len(logits) - 1)
        logits.scatter_(0, index, logits.gather(0, index).masked_fill_(index == local, -math.inf))
        wide, folds = _folded(logits)
        offset = total = _over_classes(torch.amax, wide, folds).clamp_(min=torch.finfo(logits.dtype).min)
        if self.plan.smooth:
            total = logits.nan_to_num(math.nan, neginf=0.0).sum(0)
            present = xp.above(logits, -math.inf)[:, None]
            winners = present if winners is None else winners.mul_(present)
        wide.sub_(_repeated(offset, folds)).exp2_()
        kept, sums = logits, _over_classes(torch.sum, wide, folds)
        if winners is not None and self.plan.smooth:
            kept = torch.lerp(kept.new_full((), EXCLUDED), kept[:, None], winners).flatten(0, 1)
        elif winners is not None:
            kept = winners.mul_(kept[:, None]).flatten(0, 1)
        return kept, offset, sums, total


def logit_gradient(kept: Tensor, factor: Tensor, shift: Tensor | None) -> Tensor:
    """[T * K, B] from the kept exponentials, a factor for each row and smoothing's constant."""
    if shift is None:
        (wide, folds), exact = _folded(kept), factor.dtype
        factor = _repeated(factor, folds)
        return (wide * factor if wide.dtype == exact else wide.to(exact).mul_(factor)).view_as(kept)
    kept = kept.to(factor.dtype)
    return torch.addcmul(shift, kept, factor).mul_(xp.above(kept, EXCLUDED))
