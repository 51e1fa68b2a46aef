"""One batch against tile after tile: logits, their exponentials and the rows' statistics.

Logits are in base 2, because `exp2` is four times as fast as `exp` on CPU.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss import arrays as xp
from fastloss.arrays import Array
from fastloss.fallback.head_targets import SCALE, SLOT, SUM, TOP, Batch
from fastloss.fallback.head_tiles import Folded, Tile, tiles
from fastloss.fallback.primitives import length_of, linear, product
from fastloss.formulas.geometry import LN_2, LOG2_E
from fastloss.outputs import sub_centers
from fastloss.plans import BEST, OTHERS, TOTAL

EXCLUDED = -1.0  # stands for the exponential of a logit that label smoothing must not reach
_LOWEST_OFFSET = -3e38
_MIN_HALF_FEATURES = 256  # with fewer, rounding the operands costs too many digits
_HEADROOM = 24.0  # how far below 0 the largest logit so far is put before a sigmoid
_SIGMOID_IS_EXP = 2.0**-10  # up to this value, to within bfloat16's rounding


class Saved(NamedTuple):
    factors: Array  # [C * K, 1], which normalise the weights
    kept: Array  # [kept * K, B] exponentials...
    offsets: Array  # ...and what was taken from their logits, [kept tiles, B]


class Exponentials(NamedTuple):
    values: Array  # [T * K, B]
    offset: Array  # [1, B], as are the sums
    sums: Array
    logit_sums: Array = None  # with smoothing


class Sweep:
    def __init__(
        self, batch: Batch, weight: Tensor, bias: Tensor | None, classes: Tensor | None, size: int, saved: Saved
    ) -> None:
        self.batch, self.plan, self.size, self.saved = batch, batch.plan, size, saved
        self.weight, self.bias, self.classes = weight, xp.given(bias, batch.exact), classes
        self.scaled, self.state = xp.beside(batch.scaled(), weight), xp.beside(batch.state, weight)

    def tiles(self) -> Iterator[Tile]:
        return tiles(self.weight, self.classes, self.size, self.scaled)

    def keeps(self, tile: Tile) -> bool:
        return tile.number < self.saved.offsets.shape[0]

    def _find_factors(self, tile: Tile) -> None:
        if self.plan.normalize_weight:
            self.saved.factors[tile.columns] = length_of(tile.weight) ** -1

    def fill_matrix(self, matrix: Tensor) -> None:
        for tile in self.tiles():
            self._find_factors(tile)
            factors = self.saved.factors[tile.columns] if self.plan.normalize_weight else length_of(tile.weight, False)
            xp.multiply(product(self.scaled, tile.weight.T), factors.T, out=matrix[:, tile.span])

    def forward(self, rows: Array, predicted: Tensor) -> None:
        plan, rows, saved = self.plan, xp.beside(rows, predicted), self.saved
        top = total = None
        for tile in self.tiles():
            self._find_factors(tile)
            found = self._half_exponentials(tile, top) if top is not None and self._may_round(tile) else None
            if found is not None:
                total = xp.add_product(total, found.sums, xp.exp2(found.offset - top))
            else:
                logits, winners = self.logits(tile)
                if plan.stats:
                    _update_best(tile, logits, rows[BEST], predicted)
                found = self.exponentials(tile, logits, winners)
                top, total = (found.offset, found.sums) if top is None else _merged(top, total, found)
            if self.keeps(tile):
                saved.offsets[tile.number] = found.offset
                if found.values is not None:
                    saved.kept[tile.columns] = found.values
            if not plan.normalize_weight:  # a weight that is not finite makes every loss NaN
                total = total + tile.weight.sum() * 0.0
            if plan.smooth:
                rows[TOTAL] += found.logit_sums[0] * LN_2
        self.state[TOP], self.state[SUM], rows[OTHERS] = top, total, (xp.log2(total) + top) * LN_2
        if plan.stats:
            predicted += plan.first_class
            if self.batch.ignored is not None:
                xp.fill(predicted, xp.beside(self.batch.ignored, predicted), -1)

    @cached_property
    def _operand(self) -> Array:
        return (self.scaled * LOG2_E).T

    def logits(self, tile: Tile) -> tuple[Array, Array]:
        """[T, B] logits, and with sub-centers a [T, K, B] mask of ones at each winner."""
        logits, winners = xp.contiguous(product(tile.weight, self._operand)), None
        if self.plan.normalize_weight:
            logits *= self.saved.factors[tile.columns]
        if (centers := sub_centers(self.weight)) > 1:
            winners = logits.reshape(-1, centers, logits.shape[1])
            logits = xp.amax(winners, 1)[:, 0]
            unclaimed = xp.zeros_like(logits) + 1.0
            for center in (winners[:, k] for k in range(centers)):  # the first wins a tie
                unclaimed -= xp.multiply(xp.equal(center, logits, out=center), unclaimed, out=center)
        if self.bias is not None:
            logits += self.bias[tile.span if tile.ids is None else tile.ids][:, None] * LOG2_E
        if tile.padding is not None:
            xp.fill(logits, tile.padding[:, None], -math.inf)
        return logits, winners

    def _drop_targets(self, tile: Tile, values: Array, fill: float) -> None:
        local = self.batch.places[SLOT] - tile.span.start
        if xp.on_host(values):
            local = xp.shared(local, numpy=True)
            (rows,) = ((local >= 0) & (local < values.shape[0])).nonzero()
            xp.shared(values, numpy=True)[local[rows], rows] = fill
        else:
            index = local.clamp(0, values.shape[0] - 1)[None]
            values.scatter_(0, index, values.gather(0, index).masked_fill_(index == local, fill))

    def exponentials(self, tile: Tile, logits: Array, winners: Array) -> Exponentials:
        """Overwrites the logits. The values are None if they went straight to their place among the kept."""
        if self.plan.filter_above < math.inf:
            passed = 1.0 - xp.above(logits, self.state[SCALE] * (self.plan.filter_above * LOG2_E))
            xp.fill(logits, passed == 0, 0.0)
            winners = _both(winners, passed)
        self._drop_targets(tile, logits, -math.inf)
        folded, logit_sums = Folded(logits), None
        offset = xp.maximum(folded.over_classes(xp.amax, logits), _LOWEST_OFFSET)
        if self.plan.smooth:
            present = xp.above(logits, -math.inf)
            logit_sums, winners = xp.sum(xp.maximum(logits, _LOWEST_OFFSET) * present, 0), _both(winners, present)
        direct = winners is None and self.keeps(tile) and self.saved.kept.dtype == logits.dtype
        values = self.saved.kept[tile.columns] if direct else logits
        xp.subtract(folded.view(logits), folded.repeated(offset), out=folded.view(values))
        sums = folded.over_classes(xp.sum, xp.exp2(values, out=values))
        if winners is not None:
            values = winners * values[:, None]
            if self.plan.smooth:
                values += winners + EXCLUDED
            values = values.reshape(-1, logits.shape[1])
        return Exponentials(None if direct else values, offset, sums, logit_sums)

    def _may_round(self, tile: Tile) -> bool:
        """A tile that the backward pass computes again must come out the same there."""
        plan, plain = self.plan, self.weight.ndim == 2 and self.bias is None and tile.padding is None
        if self.saved.kept.dtype != torch.bfloat16 or self.scaled.shape[1] < _MIN_HALF_FEATURES or not plain:
            return False
        return not (plan.stats or plan.smooth or plan.filter_above < math.inf) and (self.keeps(tile) or not plan.keeps)

    @cached_property
    def _half_operand(self) -> Tensor:
        return self.scaled.bfloat16().T

    def _half_exponentials(self, tile: Tile, top: Tensor) -> Exponentials | None:
        """By a bfloat16 product, or None if a logit is far above the largest so far.

        Such a product would round each logit. But oneDNN can take a sigmoid first, and far below 0 that is `exp`.
        """
        shift = (top[0] * -LN_2 - _HEADROOM).bfloat16()
        weight = tile.weight * self.saved.factors[tile.columns] if self.plan.normalize_weight else tile.weight
        values = linear(weight.bfloat16(), self._half_operand, shift, "sigmoid")
        self._drop_targets(tile, values.view(torch.int16), 0)
        sums = Folded(values).over_classes(xp.sum, values.float())
        return Exponentials(values, shift.float()[None] * -LOG2_E, sums) if sums.max() < _SIGMOID_IS_EXP else None


def _both(winners: Array, mask: Array) -> Array:
    return mask[:, None] if winners is None else xp.multiply(winners, mask[:, None], out=winners)


def _merged(top: Array, total: Array, tile: Exponentials) -> tuple[Array, Array]:
    higher = xp.maximum(top, tile.offset)
    return higher, xp.add_product(total * xp.exp2(top - higher), tile.sums, xp.exp2(tile.offset - higher))


def _update_best(tile: Tile, logits: Array, best: Array, predicted: Array) -> None:
    """Keep each row's largest logit so far and its class, the first on a tie."""
    value = xp.amax(logits, 0)[0]
    # These float passes are faster on CPU than one `max` with indices.
    countdown = xp.cast(logits.shape[0] - xp.arange(logits, logits.shape[0]), logits)[:, None]
    marks = xp.equal(logits, value, out=xp.empty_like(logits))
    first = xp.maximum(xp.amax(xp.multiply(marks, countdown, out=marks), 0)[0], 1.0)
    index = xp.cast(logits.shape[0] - first, predicted)
    index = index + tile.span.start if tile.ids is None else tile.ids[index]
    if tile.number:
        index, value = xp.where(value > best, index, predicted), xp.maximum(value, best)
    best[:], predicted[:] = value, index
