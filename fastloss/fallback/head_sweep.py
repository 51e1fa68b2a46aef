"""One batch against tile after tile: logits, their exponentials and the rows' statistics.

Logits are in base 2, because `exp2` is four times as fast as `exp` on CPU.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.head_targets import SCALE, SLOT, SUM, TOP, Batch
from fastloss.fallback.head_tiles import Exponentials, Folded, Tile, drop_targets, tiles
from fastloss.fallback.primitives import length_of, product
from fastloss.formulas.geometry import LN_2, LOG2_E
from fastloss.outputs import sub_centers
from fastloss.plans import BEST, OTHERS, TOTAL

EXCLUDED = -1.0  # stands for the exponential of a logit that label smoothing must not reach
_LOWEST_OFFSET = -3e38


class Saved(NamedTuple):
    factors: Array  # [C * K, 1], which normalise the weights
    kept: Array  # [kept * K, B] exponentials...
    offsets: Array  # ...and what was taken from their logits, [kept tiles, B]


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

    def factors(self, tile: Tile) -> Array:
        return self.saved.factors[tile.columns] if self.plan.normalize_weight else None

    def times_factors(self, tile: Tile, values: Array) -> Array:
        """In place."""
        return xp.multiply(values, self.factors(tile), out=values) if self.plan.normalize_weight else values

    def fill_matrix(self, matrix: Tensor) -> None:
        for tile in self.tiles():
            self._find_factors(tile)
            factors = self.factors(tile) if self.plan.normalize_weight else length_of(tile.weight, False)
            xp.multiply(product(self.scaled, tile.weight.T), factors.T, out=matrix[:, tile.span])

    def forward(self, rows: Array, predicted: Tensor) -> None:
        plan, rows, saved = self.plan, xp.beside(rows, predicted), self.saved
        top = total = None
        for tile in self.tiles():
            self._find_factors(tile)
            products = self.products(tile)
            # A weight that is not finite makes every loss NaN. A normalised one's factor sees to that.
            poison = 0.0 if plan.normalize_weight else Folded(products).over_classes(xp.sum, products) * 0.0
            logits, winners = self.logits(tile, products)
            if plan.stats:
                _update_best(tile, logits, rows[BEST], predicted)
            found = self.exponentials(tile, logits, winners)
            part = found.offset, found.sums + poison
            top, total = part if top is None else _merged(top, total, *part)
            if self.keeps(tile):
                saved.kept[tile.columns], saved.offsets[tile.number] = found.values, found.offset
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

    def _room(self, tile: Tile) -> Array:
        """The tile's place among the kept exponentials, if they can be worked out there."""
        usable = self.keeps(tile) and self.saved.kept.dtype == self.scaled.dtype and self.weight.ndim == 2
        return self.saved.kept[tile.columns] if usable else None

    def products(self, tile: Tile) -> Array:
        return xp.contiguous(product(tile.weight, self._operand, room=self._room(tile)))

    def logits(self, tile: Tile, products: Array) -> tuple[Array, Array]:
        """Overwrites the products. [T, B] logits, and with sub-centers a [T, K, B] mask of ones at each winner."""
        logits, winners = self.times_factors(tile, products), None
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

    def exponentials(self, tile: Tile, logits: Array, winners: Array) -> Exponentials:
        """Overwrites the logits."""
        if self.plan.filter_above < math.inf:
            passed = 1.0 - xp.above(logits, self.state[SCALE] * (self.plan.filter_above * LOG2_E))
            xp.fill(logits, passed == 0, 0.0)
            winners = _both(winners, passed)
        drop_targets(logits, self._slots(tile), -math.inf)
        folded, logit_sums = Folded(logits), None
        offset = xp.maximum(folded.over_classes(xp.amax, logits), _LOWEST_OFFSET)
        if self.plan.smooth:
            present = xp.above(logits, -math.inf)
            logit_sums, winners = xp.sum(xp.maximum(logits, _LOWEST_OFFSET) * present, 0), _both(winners, present)
        values = logits if (room := self._room(tile)) is None else room
        xp.subtract(folded.view(logits), folded.repeated(offset), out=folded.view(values))
        sums = folded.over_classes(xp.sum, xp.exp2(values, out=values))
        if winners is not None:
            values = winners * values[:, None]
            if self.plan.smooth:
                values += winners + EXCLUDED
            values = values.reshape(-1, logits.shape[1])
        values = values if self.plan.smooth else self.times_factors(tile, values)
        return Exponentials(values, offset, sums, logit_sums)

    def _slots(self, tile: Tile) -> Array:
        return self.batch.places[SLOT] - tile.span.start


def _both(winners: Array, mask: Array) -> Array:
    return mask[:, None] if winners is None else xp.multiply(winners, mask[:, None], out=winners)


def _merged(top: Array, total: Array, offset: Array, sums: Array) -> tuple[Array, Array]:
    higher = xp.maximum(top, offset)
    return higher, xp.add_product(total * xp.exp2(top - higher), sums, xp.exp2(offset - higher))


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
