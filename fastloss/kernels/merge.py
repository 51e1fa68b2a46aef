"""Fold a chunk's tiles into each row's running statistics."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels.access import Constant, Strided, block, ceil_div, strided
from fastloss.kernels.chunk import Chunk
from fastloss.kernels.sweep import TILE_BEST, TILE_LANE, TILE_SUM, TILE_TOTAL
from fastloss.kernels.targets import BEST, IGNORED, OTHERS, SUM, TOP, TOTAL
from fastloss.kernels.tiles import CLASS_TILE
from fastloss.plans import HeadPlan

LN_2 = Constant(geometry.LN_2)
_ROWS, _TILES = 8, 128  # few rows a program, so that a small batch still spreads over the GPU


@triton.jit(do_not_specialize=["batch", "tiles", "first", "first_class"])
def merge_kernel(
    offsets: Strided,
    tables: Strided,
    target: tl.tensor,
    classes: tl.tensor,
    state: Strided,
    stats: tl.tensor,
    predicted: tl.tensor,
    batch: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    first_class: tl.tensor,
    SMOOTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)
    valid = rows < batch
    row_state, row_stats, field = state[0] + rows, stats + rows, batch.to(tl.int64)
    top = tl.load(row_state + TOP * state[1], valid, 0.0)
    total = tl.load(row_state + SUM * state[1], valid, 1.0)
    logit_sum = tl.load(row_stats + TOTAL * field, valid, 0.0)
    best = tl.load(row_stats + BEST * field, valid, 0.0)
    best_slot = tl.full([ROWS], -1, tl.int64)
    for start in range(0, tiles, TILES):
        tile = start + tl.arange(0, TILES).to(tl.int64)[:, None]
        inside = (tile < tiles) & valid[None, :]
        table = tables[0] + tile * tables[2] + rows[None, :]
        offset = tl.load(offsets[0] + tile * offsets[1] + rows[None, :], inside, -3e38)
        higher = tl.maximum(top, tl.max(offset, 0))
        sums = tl.load(table + TILE_SUM * tables[1], inside, 0.0) * tl.exp2(offset - higher[None, :])
        total = total * tl.exp2(top - higher) + tl.sum(sums, 0)
        top = higher
        if SMOOTH:
            logit_sum += tl.sum(tl.load(table + TILE_TOTAL * tables[1], inside, 0.0), 0) * LN_2
        if predicted is not None:
            values = tl.load(table + TILE_BEST * tables[1], inside, -float("inf"))
            slots = tile * COLUMNS + tl.load(table + TILE_LANE * tables[1], inside, 0.0).to(tl.int64)
            value = tl.max(values, 0)
            slot = tl.min(tl.where(values == value[None, :], slots, 2**62), 0)
            best_slot = tl.where(value > best, slot, best_slot)
            best = tl.where(value > best, value, best)

    tl.debug_barrier()  # every warp holds a copy of what it loaded from the addresses stored below
    tl.store(row_state + TOP * state[1], top, valid)
    tl.store(row_state + SUM * state[1], total, valid)
    tl.store(row_stats + OTHERS * field, (top + tl.log2(total)) * LN_2, valid)
    tl.store(row_stats + TOTAL * field, logit_sum, valid)
    if predicted is not None:
        found = valid & (best_slot >= 0)
        index = first + best_slot if classes is None else tl.load(classes + best_slot, found, 0)
        live = tl.load(target + rows, valid, 0) != IGNORED
        tl.store(predicted + rows, tl.where(found & live, first_class + index, -1), found | (valid & (first == 0)))
        tl.store(row_stats + BEST * field, best, valid)


def merge(
    plan: HeadPlan, chunk: Chunk, tables: Tensor, target: Tensor, state: Tensor, stats: Tensor, predicted: Tensor
) -> None:
    batch = stats.shape[1]
    merge_kernel[(ceil_div(batch, _ROWS),)](
        *(strided(chunk.buffers.offsets), strided(tables), target, chunk.classes if plan.stats else None),
        *(strided(state), stats, predicted if plan.stats else None),
        *(batch, tables.shape[1], chunk.first, plan.first_class, plan.smooth, CLASS_TILE, _ROWS, _TILES),
        maxnreg=255,
    )
