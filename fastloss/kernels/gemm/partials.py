"""A product with a small result and a long sum, such as the logits' gradient times the weights.

The sum is split among programs. Each split keeps its own partial result, and the next kernel adds them in a fixed
order: there are no atomics, so the bits repeat.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import ceil_div, padded
from fastloss.kernels.common.device import multiprocessors
from fastloss.kernels.gemm.loop import Window, gemm_arguments, product
from fastloss.kernels.gemm.tiles import Tile, fitted, tiles_for

SPLIT_MULTIPLE = 256  # of a split's depth; every tile's step divides it
_DEEPEST_SPLIT = 2**17  # where the tensor cores' rounding has drifted by about 2e-4


@triton.jit(do_not_specialize=["rows", "depth"])
def partials_kernel(
    left: tl.tuple,
    right: tl.tuple,
    factor: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    split_depth: tl.tensor,
    WIDTH: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    # The programs of one split run side by side, and share their loads through L2.
    column_blocks: tl.constexpr = (WIDTH + GEMM.columns - 1) // GEMM.columns
    row, column = tl.program_id(0) // column_blocks * GEMM.rows, tl.program_id(0) % column_blocks * GEMM.columns
    start = tl.program_id(1) * split_depth
    window = Window(row=row, column=column, rows=rows, columns=WIDTH, depth=depth, right_offset=0)
    sums = product(left, right, window, start, tl.minimum(start + split_depth, depth), GEMM)
    if factor is not None:
        sums *= tl.load(factor)

    down, across = tl.arange(0, GEMM.rows)[:, None], tl.arange(0, GEMM.columns)[None, :]
    corner = partials + (tl.program_id(1).to(tl.int64) * rows + row) * WIDTH + column
    pointers, inside = corner + (down * WIDTH + across), down < rows - row
    if WIDTH % GEMM.columns:
        inside &= across < WIDTH - column
    tl.store(pointers, sums, inside)


def partials_budget(workspace: int) -> int:
    """The bytes set aside for two sets of partial results: a chunk's, and the sum of the chunks before it."""
    return min(workspace // 8, 2**26)


def _tile(like: Tensor, features: int, split: bool) -> Tile:
    tiles = tiles_for(like)
    return fitted(tiles.small if split else tiles.large, columns=features)


@lru_cache
def _split_count(blocks: int, depth: int, processors: int, affordable: int) -> int:
    """The fewest splits that keep most of the device busy in every wave."""
    most = max(min(ceil_div(depth, SPLIT_MULTIPLE), affordable), 1)
    least = min(ceil_div(depth, _DEEPEST_SPLIT), most)
    counts = range(least, min(most, least + 2 * processors // blocks + 2) + 1)
    return max(counts, key=lambda count: min(count * blocks / padded(count * blocks, processors), 0.9))


def allocate_partials(right: Tensor, *, rows: int, workspace: int) -> Tensor:
    """[splits, rows, padded features], for a product with this right operand."""
    planes, depth, width = right.shape
    tile = _tile(right, width, planes > 1)
    blocks = ceil_div(rows, tile.rows) * ceil_div(width, tile.columns)
    splits = _split_count(blocks, depth, multiprocessors(right), partials_budget(workspace) // (8 * rows * width))
    return right.new_empty((splits, rows, width), dtype=torch.float32)


def split_depth(depth: int, splits: int) -> int:
    return padded(ceil_div(depth, splits), SPLIT_MULTIPLE)


def multiply_into_partials(
    left: Tensor, right: Tensor, partials: Tensor, *, left_transposed: bool, factor: Tensor | None = None
) -> None:
    """Fill the partials with `factor` x left @ right."""
    (splits, rows, width), (planes, depth, _) = partials.shape, right.shape
    tile = _tile(partials, width, planes > 1)
    partials_kernel[ceil_div(rows, tile.rows) * ceil_div(width, tile.columns), splits](
        factor=factor,
        partials=partials,
        rows=rows,
        depth=depth,
        split_depth=split_depth(depth, splits),
        WIDTH=width,
        **gemm_arguments(left, right, tile, left_transposed=left_transposed, in_runs=planes > 1),
    )


@triton.jit
def sum_partials(
    partials: tl.tensor,
    factors: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    valid: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """These of the `count` rows, summed over the splits, each times its entry in `factors` [splits, count] if given."""
    WIDTH: tl.constexpr = (D + 15) // 16 * 16
    total = tl.zeros([rows.shape[0], features.shape[1]], tl.float32)
    for split in tl.range(0, splits, loop_unroll_factor=4):
        entries = split * count.to(tl.int64) + rows
        partial = tl.load(partials + entries * WIDTH + features, valid & (features < WIDTH), 0.0)
        total += partial if factors is None else partial * tl.load(factors + entries, valid, 0.0)
    return total
