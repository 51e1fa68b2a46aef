"""A head's classes, in tiles that fit the cache.

Tiles are class-major, [T, K, B], so that each is one contiguous piece of the kept exponentials.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.primitives import gradient_dtype, marked, tile_elements, without
from fastloss.outputs import class_count, sub_centers
from fastloss.plans import HeadPlan, accumulator

_BANDS = 16
_TEMPORARIES = 16  # tile-sized tensors alive at once, and the gaps that the allocator leaves between them


def tiling(plan: HeadPlan, x: Tensor, weight: Tensor, classes: Tensor | None) -> tuple[int, int]:
    """Classes in a tile, and how many classes' exponentials are kept for the backward pass."""
    batch, centers, exact = max(x.shape[0], 1), sub_centers(weight), accumulator(plan.product).itemsize
    class_bytes = _TEMPORARIES * centers * max(batch, x.shape[1]) * exact
    size = max(tile_elements(x) // (centers * max(batch, x.shape[1] // 2)) // 256, 1) * 256
    size = max(min(size, plan.workspace // 2 // class_bytes), 16) // 16 * 16
    tile_bytes = batch * (size * centers * gradient_dtype(plan.product, x).itemsize + exact)
    tiles = max(plan.workspace - size * class_bytes, 0) // tile_bytes if plan.keeps else 0
    return size, min(tiles * size, class_count(weight, classes))


class Tile(NamedTuple):
    number: int
    span: slice  # of the classes in use...
    columns: slice  # ...and of their sub-centers
    ids: Array  # its rows of the weight, or None if those are `span`
    padding: Array  # where `ids` stand for no class, or None
    weight: Array  # [T * K, D]


def tiles(weight: Array, classes: Array, size: int, like: Array) -> Iterator[Tile]:
    """Their weights have the dtype of `like`."""
    count, centers = class_count(weight, classes), sub_centers(weight)
    for number, start in enumerate(range(0, count, size)):
        span, ids, padding = slice(start, min(start + size, count)), None, None
        if classes is not None:
            ids, padding = xp.maximum(classes[span], 0), marked(classes[span] < 0)
        rows = weight[span] if ids is None else without(xp.take(weight, ids), padding)
        rows = xp.cast(rows if rows.ndim == 2 else rows.reshape(-1, weight.shape[-1]), like)
        yield Tile(number, span, slice(start * centers, span.stop * centers), ids, padding, rows)


class Exponentials(NamedTuple):
    values: Array  # [T * K, B]; without smoothing, times the weights' factors, as both backward products want them
    offset: Array  # [1, B], as are the sums
    sums: Array
    logit_sums: Array = None  # with smoothing


def drop_targets(values: Array, slots: Array, fill: float) -> None:
    """Overwrite each row's target in a [T, B] tile, if its slot there is one of the tile's."""
    if xp.on_host(values):
        slots = xp.shared(slots, numpy=True)
        (rows,) = ((slots >= 0) & (slots < values.shape[0])).nonzero()
        xp.shared(values, numpy=True)[slots[rows], rows] = fill
    else:
        index = slots.clamp(0, values.shape[0] - 1)[None]
        values.scatter_(0, index, values.gather(0, index).masked_fill_(index == slots, fill))


class Folded:
    """Views of a [T, B] tile with several classes a row, since PyTorch does not vectorise short rows of odd length."""

    def __init__(self, tile: Array) -> None:
        classes, batch = tile.shape
        self.folds = 16 if batch % 16 and batch < 256 <= classes and classes % 16 == 0 else 1

    def view(self, tile: Array) -> Array:
        return tile.reshape(-1, self.folds * tile.shape[1]) if self.folds > 1 else tile

    def repeated(self, by_row: Array) -> Array:
        return xp.concatenate([by_row] * self.folds, -1) if self.folds > 1 else by_row

    def over_classes(self, reduce: Callable[[Array, int], Array], tile: Array) -> Array:
        """[1, B]. First within bands of rows, so that each thread reads what it wrote and will write again."""
        wide = self.view(tile)
        bands = math.gcd(wide.shape[0], _BANDS) if isinstance(tile, Tensor) and tile.numel() > 2**16 else 1
        if bands == self.folds == 1:
            return reduce(tile, 0)
        return reduce(reduce(wide.reshape(bands, -1, wide.shape[1]), 1).reshape(-1, tile.shape[1]), 0)
