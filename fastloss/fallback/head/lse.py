"""The other classes' logits and their log-sum-exp, tile by tile.

Logits are in base 2, because `exp2` is four times as fast as `exp` on CPU.
"""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core.outputs import sub_centers
from fastloss.core.plans import BEST, FIELDS, OTHERS, TOTAL
from fastloss.fallback.common import divisors_of, own_copy
from fastloss.fallback.head.targets import Batch
from fastloss.fallback.head.tiles import ClassTile, class_tiles, plan_tiles
from fastloss.fallback.products import FLOAT16_HEADROOM, product, times
from fastloss.formulas import xp
from fastloss.formulas.geometry import LN_2, LOG2_E

NOT_SMOOTHED = -1.0  # stands for the exponential of a logit that label smoothing must not reach
_LOWEST_OFFSET = -3e38


class KeptTiles(NamedTuple):
    """What the forward pass leaves for the backward."""

    inverse_norms: Tensor  # [C * K, 1]
    exponentials: Tensor  # [kept * K, B]
    offsets: Tensor  # [kept tiles, B], what was taken from their logits
    numbers: Tensor  # [N, B], the formula's
    hard: Tensor  # [k, B], places among the classes in use
    class_weights: Tensor  # [C]


class Exponentials(NamedTuple):
    values: Tensor  # [T * K, B]; without smoothing, times the tile's factors, as both backward products want them
    values_offset: Tensor  # [B]
    sums: Tensor  # [1 + L, B]: of the exponentials, and of them times the slope in each learned number
    offset: Tensor  # [B], of the sums
    totals: Tensor | None  # [1 + L, B], with smoothing: of the logits, and of their slopes in each learned number
    slopes: Tensor | None = None  # [T * K, B], a formula's, with smoothing


class OtherClasses:
    """A batch against every class but each row's target."""

    def __init__(
        self, batch: Batch, weight: Tensor, *, bias: Tensor | None, classes: Tensor | None, kept: KeptTiles
    ) -> None:
        self.plan, self.batch, self.scaled = batch.plan, batch, batch.scaled()
        self.weight, self.classes, self.kept = weight, classes, kept
        self.bias = None if bias is None else bias.to(self.scaled.dtype) * LOG2_E
        self._unit = LOG2_E if self.plan.formula is None else 1.0  # a formula takes the cosines
        self.tiling = plan_tiles(self.plan, batch.x, weight, classes)

    def tiles(self, *, find_norms: bool) -> Iterator[ClassTile]:
        norms = self.kept.inverse_norms if self.plan.normalize_weight else None
        return class_tiles(self.tiling, self.weight, classes=self.classes, inverse_norms=norms, find_norms=find_norms)

    def is_kept(self, tile: ClassTile) -> bool:
        return tile.number < len(self.kept.offsets)

    def fill_matrix(self, matrix: Tensor) -> None:
        x = self.scaled.to(self.tiling.forward)
        for tile in self.tiles(find_norms=True):
            factors = tile.factors if self.plan.normalize_weight else divisors_of(tile.weight, normalize=False)
            logits = product(x, tile.operand.T)
            torch.mul(logits, 1.0 if factors is None else factors.T, out=matrix[:, tile.span])

    def fill_statistics(self, rows: Tensor, predicted: Tensor) -> None:
        plan, state = self.plan, self.batch.state
        offset, total = state.offset.fill_(_LOWEST_OFFSET), rows.new_zeros((1 + plan.learned, rows.shape[1]))
        totals = torch.zeros_like(total) if plan.smooth else None
        for tile in self.tiles(find_norms=True):
            found = self.exponentials(tile, best=(rows[BEST], predicted) if plan.stats else None)
            higher = torch.maximum(offset, found.offset)
            total = torch.addcmul(total * (offset - higher).exp2_(), found.sums, (found.offset - higher).exp2_())
            offset = higher
            if self.is_kept(tile):
                self.kept.exponentials[tile.center_span] = found.values
                self.kept.offsets[tile.number] = found.values_offset
            if totals is not None and found.totals is not None:
                totals += found.totals
            del found  # before the next tile's are made
        state.offset[:], state.total[:] = offset, 1.0 if plan.summed else total[0]
        rows[OTHERS] = total[0] if plan.summed else (total[0].log2() + offset) * LN_2
        if plan.learned:
            rows[FIELDS : FIELDS + plan.learned] = total[1:] / state.total.clamp(min=1.0)
        if totals is not None:
            rows[TOTAL], rows[FIELDS + plan.learned :] = totals[0], totals[1:]
        if plan.stats:
            predicted += plan.first_class
            if self.batch.ignored is not None:
                predicted.masked_fill_(self.batch.ignored, -1)

    @cached_property
    def _x_operand(self) -> Tensor:
        return (self.scaled * self._unit).to(self.tiling.forward).T

    def exponentials(self, tile: ClassTile, *, best: tuple[Tensor, Tensor] | None = None) -> Exponentials:
        """`best` is each row's largest logit so far and its class, to be updated."""
        plan, logits = self.plan, times(product(tile.operand, self._x_operand), tile.factors)
        # A weight that is not finite makes every loss NaN. A normalised one's norm sees to that.
        nan_or_zero = 0.0 if plan.normalize_weight else logits.sum(0) * 0.0
        # `live` is [T, K, B], with ones where a product gets its logit's gradient. None if all do.
        logits, live = _nearest_centers(logits, sub_centers(self.weight))
        bias = None if self.bias is None else self.bias[tile.span if tile.ids is None else tile.ids]
        if bias is not None:
            logits += bias[:, None]
        if tile.padding is not None:
            logits.masked_fill_(tile.padding[:, None], -math.inf)
        if best is not None:
            _update_best(tile, logits, *best)
        _drop_targets(logits, self.batch.places.slot - tile.span.start)
        if tile.operand.dtype != logits.dtype:
            self._unround_largest(tile, logits, bias)
        if plan.formula is not None:
            return self._through_formula(tile, logits, live)
        if plan.filter_above < math.inf:
            filtered = logits > self.batch.state.scale * (plan.filter_above * LOG2_E)
            logits.masked_fill_(filtered, 0.0)
            live = _both(live, (~filtered).to(logits.dtype))

        totals = None
        if plan.smooth:
            present = xp.above(logits, -math.inf)
            totals = self._total(tile, logits.clamp(min=_LOWEST_OFFSET).mul_(present))[None] * LN_2
            live = _both(live, present)
        offset = logits.amax(0).clamp_(min=_LOWEST_OFFSET)
        if self.tiling.backward == torch.float16:
            offset -= FLOAT16_HEADROOM
        values = logits.sub_(offset).exp2_()
        sums = values.sum(0) + nan_or_zero
        if live is not None:
            values = live * values[:, None]
            values = (values.add_(live + NOT_SMOOTHED) if plan.smooth else values).flatten(0, 1)
        values = values if plan.smooth else times(values, tile.factors)
        return Exponentials(values, values_offset=offset, sums=sums[None], offset=offset, totals=totals)

    def _through_formula(self, tile: ClassTile, cosines: Tensor, live: Tensor | None) -> Exponentials:
        """The values are each term's weight in its pool, and without smoothing times its slope."""
        plan, blank = self.plan, partial(self._blank, tile)
        terms, *slopes = self._terms(tile, blank(cosines, 0.0))
        totals = None
        if plan.smooth:
            slopes = [blank(_whole(slope, like=terms), 0.0) for slope in slopes]
            totals = torch.stack([self._total(tile, values) for values in (blank(terms, 0.0), *slopes[1:])])
        if plan.summed:
            offset, sums, weights = terms.new_zeros(terms.shape[1]), blank(terms, 0.0).sum(0), None
        else:
            offset = blank(terms.mul_(LOG2_E), -math.inf).amax(0).clamp_(min=_LOWEST_OFFSET)
            weights = terms.sub_(offset).exp2_()
            sums = weights.sum(0)
        assert tile.inverse_norms is not None
        sums += (tile.inverse_norms.sum() + self.batch.state.x_factor) * 0.0  # a formula can hide a NaN

        def weighted(slope: Tensor | float, spare: Tensor | None = None) -> Tensor:
            if weights is None:
                return blank(_whole(slope, like=terms), 0.0)
            return blank(torch.mul(weights, slope, out=spare), 0.0)

        sums = torch.stack([sums, *(weighted(slope).sum(0) for slope in slopes[1:])])
        if plan.smooth:
            assert weights is not None
            return Exponentials(_spread(weights, live), offset, sums, offset, totals, slopes=_spread(slopes[0], live))

        values, values_offset = weighted(slopes[0], spare=terms), offset
        if self.tiling.backward == torch.float16:
            bits = values.abs().amax(0).clamp_(min=1e-20).log2_().ceil_() - FLOAT16_HEADROOM
            values, values_offset = values.mul_((-bits).exp2_()), offset + bits
        return Exponentials(times(_spread(values, live), tile.factors), values_offset, sums, offset, totals)

    def _terms(self, tile: ClassTile, cosines: Tensor) -> list[Tensor]:
        """The terms, which may be overwritten, then their slopes in the cosine and in each learned number."""
        plan, numbers = self.plan, self.kept.numbers.unbind()
        assert plan.formula is not None
        terms, *slopes = plan.fused(plan.formula)(cosines, numbers)
        terms = own_copy(terms, cosines, *slopes)
        if plan.hard_formula is None:
            return [terms, *slopes]
        places = self.kept.hard - tile.span.start
        inside, places = (places >= 0) & (places < len(cosines)), places.clamp(0, len(cosines) - 1)
        hard = plan.fused(plan.hard_formula)(cosines.gather(0, places), numbers)
        return [
            usual.scatter_add_(0, places, (own - usual.gather(0, places)).where(inside, 0.0))
            for usual, own in zip((terms, *(_filled(slope, like=cosines) for slope in slopes)), hard, strict=True)
        ]

    def _blank(self, tile: ClassTile, values: Tensor, filler: float) -> Tensor:
        """Overwrite what stands for no term: padding, the targets and the ignored rows."""
        if tile.padding is not None:
            values.masked_fill_(tile.padding[:, None], filler)
        if self.batch.ignored is not None:
            values.masked_fill_(self.batch.ignored, filler)
        _drop_targets(values, self.batch.places.slot - tile.span.start, filler)
        return values

    def _total(self, tile: ClassTile, values: Tensor) -> Tensor:
        return (values * self.kept.class_weights[tile.span, None] if self.plan.weighted else values).sum(0)

    def smoothing(self, tile: ClassTile, d_total: Tensor) -> Tensor:
        """What the total's gradient adds to that of each logit: [B], or [T * K, B] with class weights."""
        if not self.plan.weighted:
            return d_total.contiguous()
        return self.kept.class_weights[tile.span, None].expand(-1, sub_centers(self.weight)).reshape(-1, 1) * d_total

    def for_backward(self, tile: ClassTile) -> tuple[Tensor, Tensor, Tensor | None]:
        """The values, their offset and the slopes: kept, or else found again."""
        if self.is_kept(tile):
            return self.kept.exponentials[tile.center_span], self.kept.offsets[tile.number], None
        found = self.exponentials(tile)
        return found.values, found.values_offset, found.slopes

    def _unround_largest(self, tile: ClassTile, logits: Tensor, bias: Tensor | None) -> None:
        """Late in training one class decides a row's gradient, so the rounding of its operands does not average out."""
        (rounded, index), by_class = logits.max(0), (len(logits), -1)
        exact = xp.row_dot(tile.weight.unflatten(0, by_class)[index], self.scaled[:, None])
        if tile.inverse_norms is not None:
            exact *= tile.inverse_norms.unflatten(0, by_class)[index]
        exact = exact.amax((1, 2)) * self._unit + (0.0 if bias is None else bias[index])
        logits.scatter_(0, index[None], torch.where(rounded.isfinite(), exact, rounded)[None])


def _nearest_centers(logits: Tensor, centers: int) -> tuple[Tensor, Tensor | None]:
    """Each class's largest logit, and ones at the first sub-center that has it, which overwrite the logits."""
    if centers == 1:
        return logits, None
    by_center = logits.unflatten(0, (-1, centers))
    largest = by_center.amax(1)
    unclaimed = torch.ones_like(largest)
    for center in by_center.unbind(1):
        unclaimed -= center.eq_(largest).mul_(unclaimed)
    return largest, by_center


def _filled(slope: Tensor | float, *, like: Tensor) -> Tensor:
    """A formula may give one slope for each row, or one in all."""
    filled = torch.empty_like(like)
    filled[:] = slope
    return filled


def _whole(slope: Tensor | float, *, like: Tensor) -> Tensor:
    return slope if isinstance(slope, Tensor) and slope.shape == like.shape else _filled(slope, like=like)


def _spread(values: Tensor, live: Tensor | None) -> Tensor:
    """From each class to its nearest sub-center."""
    return values if live is None else (live * values[:, None]).flatten(0, 1)


def _both(live: Tensor | None, mask: Tensor) -> Tensor:
    return mask[:, None] if live is None else live.mul_(mask[:, None])


def _drop_targets(logits: Tensor, slots: Tensor, filler: float = -math.inf) -> None:
    """Overwrite each row's target, if its slot is one of this tile's."""
    index = slots.clamp(0, len(logits) - 1)[None]
    logits.scatter_(0, index, logits.gather(0, index).masked_fill_(index == slots, filler))


def _update_best(tile: ClassTile, logits: Tensor, best: Tensor, predicted: Tensor) -> None:
    """The first class wins a tie."""
    value, index = logits.max(0)
    index = index + tile.span.start if tile.ids is None else tile.ids[index]
    if tile.number:
        index, value = torch.where(value > best, index, predicted), torch.maximum(value, best)
    best[:], predicted[:] = value, index
