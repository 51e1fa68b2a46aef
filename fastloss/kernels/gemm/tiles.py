"""Tile shapes for each architecture.

They start from the shapes of Triton's own matrix product, compile without spills and fit shared memory. They have not
been timed on a GPU; `benchmarks/gpu_check.py --tune` times their neighbours. Tuning at run time would make the bits
depend on timing.
"""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from fastloss.kernels.common.device import capability
from fastloss.kernels.common.rows import row_width


class Tile(NamedTuple):
    """A program's block of the result, its step along the sum, and how it is launched."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    large: Tile  # one accumulator fills half the registers
    small: Tile  # leaves room for a second accumulator, or for a busy epilogue
    wide: Tile  # spans the features, for an epilogue that needs whole rows
    roomy: Tile  # the largest that leaves a long epilogue its registers
    shallow: Tile  # leaves room for a second accumulator and a long epilogue, by shorter steps on sm_80
    sub_centers: Tile  # leaves room for the best logits so far, and for their winners
    narrow: Tile  # leaves room for a formula's terms and slopes, or for sub-centers in float32


# sm_80 shares the tiles of the consumer cards, which have 99 KB of shared memory.
_AMPERE = Tiles(
    large=Tile(rows=128, columns=128, depth=64, warps=4, stages=3),
    small=Tile(rows=128, columns=128, depth=64, warps=8, stages=3),
    wide=Tile(rows=64, columns=512, depth=32, warps=8, stages=3),
    roomy=Tile(rows=128, columns=128, depth=64, warps=8, stages=3),
    shallow=Tile(rows=128, columns=128, depth=32, warps=8, stages=4),
    sub_centers=Tile(rows=128, columns=64, depth=64, warps=8, stages=3),
    narrow=Tile(rows=128, columns=64, depth=64, warps=8, stages=3),
)
_HOPPER = Tiles(
    large=Tile(rows=128, columns=256, depth=64, warps=8, stages=4),
    small=Tile(rows=128, columns=128, depth=128, warps=8, stages=3),
    wide=Tile(rows=64, columns=512, depth=64, warps=8, stages=3),
    roomy=Tile(rows=128, columns=256, depth=64, warps=8, stages=4),
    shallow=Tile(rows=128, columns=128, depth=128, warps=8, stages=3),
    sub_centers=Tile(rows=128, columns=128, depth=128, warps=8, stages=3),
    narrow=Tile(rows=128, columns=64, depth=256, warps=8, stages=2),
)
TABLE = {80: _AMPERE, 90: _HOPPER, 100: _HOPPER}  # by compute capability


def tiles_for(like: Tensor) -> Tiles:
    return TABLE.get(capability(like), TABLE[80])


@cache
def fitted(tile: Tile, *, columns: int | None = None, depth: int | None = None) -> Tile:
    """No longer along the features than they need, and no shorter than tensor cores take."""
    lengths = {"columns": columns, "depth": depth}
    sides = {side: row_width(length) for side, length in lengths.items() if length}
    return tile._replace(**{side: min(size, getattr(tile, side)) for side, size in sides.items()})
