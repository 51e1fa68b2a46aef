"""Fold a chunk's tiles into each row's running statistics."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core import plans
from fastloss.core.plans import HeadPlan
from fastloss.formulas import geometry
from fastloss.kernels.common.arguments import Constant, block, ceil_div, field, launch_options
from fastloss.kernels.head.buffers import Kept
from fastloss.kernels.head.lse import Tables
from fastloss.kernels.head.rescale import scaled_down
from fastloss.kernels.head.state import (
    BEST,
    IGNORED,
    INVERSE_SUM,
    NO_OFFSET,
    OFFSET,
    OTHERS,
    STEEPEST,
    SUM,
    TARGET,
    TOTAL,
)
from fastloss.kernels.head.weights import Chunk

LN_2, FIELDS = Constant(geometry.LN_2), Constant(plans.FIELDS)
_ROWS, _TILES = 8, 128  # few rows a program, so that a small batch still spreads over the GPU
_LAUNCH = launch_options(warps=4, fuse_multiply_adds=False)


@triton.jit(do_not_specialize=["batch", "tiles", "tile_columns", "first", "first_class"])
def merge_kernel(
    tables: Tables,
    places: tl.tensor,
    classes: tl.tensor,
    state: tl.tensor,
    stats: tl.tensor,
    predicted: tl.tensor,
    batch: tl.tensor,
    tiles: tl.tensor,
    tile_columns: tl.tensor,
    first: tl.tensor,
    first_class: tl.tensor,
    SUMMED: tl.constexpr,
    LEARNED: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)
    valid = rows < batch
    offset = tl.load(field(state, OFFSET, rows, batch), valid, 0.0)
    total = tl.load(field(state, SUM, rows, batch), valid, 1.0)
    logit_sum = tl.load(field(stats, TOTAL, rows, batch), valid, 0.0)
    best = tl.load(field(stats, BEST, rows, batch), valid, 0.0)
    earlier_offset, best_slot = offset, tl.full([ROWS], -1, tl.int64)
    for start in range(0, tiles, TILES):
        tile = start + tl.arange(0, TILES).to(tl.int64)[:, None]
        entries, inside = tile * batch + rows[None, :], (tile < tiles) & valid[None, :]
        offsets = tl.load(tables.offsets + entries, inside, NO_OFFSET)
        higher = tl.maximum(offset, tl.max(offsets, 0))
        sums = scaled_down(tl.load(tables.sums + entries, inside, 0.0), higher[None, :] - offsets)
        total, offset = scaled_down(total, higher - offset) + tl.sum(sums, 0), higher
        if tables.totals is not None:
            logit_sum += tl.sum(tl.load(tables.totals + entries, inside, 0.0), 0) * LN_2
        if predicted is not None:
            values = tl.load(tables.bests + entries, inside, -float("inf"))
            slots = tile * tile_columns + tl.load(tables.best_lanes + entries, inside, 0)
            value = tl.max(values, 0)
            slot = tl.min(tl.where(values == value[None, :], slots, 2**62), 0)
            best_slot = tl.where(value > best, slot, best_slot)
            best = tl.where(value > best, value, best)

    for number in tl.static_range(LEARNED):
        running = field(stats, FIELDS + number, rows, batch)
        shares = scaled_down(tl.load(running, valid & (first > 0), 0.0), offset - earlier_offset)
        for start in range(0, tiles, TILES):
            tile = start + tl.arange(0, TILES).to(tl.int64)[:, None]
            entries, inside = tile * batch + rows[None, :], (tile < tiles) & valid[None, :]
            sums = tl.load(tables.learned + number * tiles.to(tl.int64) * batch + entries, inside, 0.0)
            offsets = tl.load(tables.offsets + entries, inside, NO_OFFSET)
            shares += tl.sum(scaled_down(sums, offset[None, :] - offsets), 0)
        tl.debug_barrier()
        tl.store(running, shares, valid)

    if SUMMED:
        others, inverse_sum = total * tl.exp2(offset), tl.exp2(offset)
    else:
        others, inverse_sum = (offset + tl.log2(total)) * LN_2, tl.where(total != 0.0, 1.0 / total, 0.0)
    live = tl.load(field(places, TARGET, rows, batch), valid, IGNORED) != IGNORED
    tl.debug_barrier()  # every warp holds a copy of what it loaded from the addresses stored below
    tl.store(field(state, OFFSET, rows, batch), offset, valid)
    tl.store(field(state, SUM, rows, batch), total, valid)
    tl.store(field(state, INVERSE_SUM, rows, batch), tl.where(live, inverse_sum, 0.0), valid)
    tl.store(field(stats, OTHERS, rows, batch), others, valid)
    tl.store(field(stats, TOTAL, rows, batch), logit_sum, valid)
    if predicted is not None:
        found = valid & (best_slot >= 0)
        index = first + best_slot if classes is None else tl.load(classes + best_slot, found, 0)
        tl.store(predicted + rows, tl.where(found & live, first_class + index, -1), found | (valid & (first == 0)))
        tl.store(field(stats, BEST, rows, batch), best, valid)


def merge_tiles(
    plan: HeadPlan, kept: Kept, chunk: Chunk, tables: Tables, *, tile_columns: int, stats: Tensor, predicted: Tensor
) -> None:
    tiles, batch = tables.offsets.shape
    merge_kernel[(ceil_div(batch, _ROWS),)](
        tables=tables,
        places=kept.places,
        classes=chunk.classes if plan.stats else None,
        state=kept.state,
        stats=stats,
        predicted=predicted if plan.stats else None,
        batch=batch,
        tiles=tiles,
        tile_columns=tile_columns,
        first=chunk.first,
        first_class=plan.first_class,
        SUMMED=plan.summed,
        LEARNED=plan.learned,
        ROWS=_ROWS,
        TILES=_TILES,
        **_LAUNCH,
    )
    if tables.steepest is not None:
        steepest, of_total = kept.state[STEEPEST.value], stats[plans.FIELDS + plan.learned :]
        steepest[:] = tables.steepest.amax(0).clamp_(min=steepest if chunk.first else 1.0)
        if plan.learned:
            of_total[:] = tables.learned[plan.learned :].sum(1) + (of_total if chunk.first else 0.0)
