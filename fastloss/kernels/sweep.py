"""The sweep: a tile of logits, its share of each row's log-sum-exp, and its exponentials.

The exponentials are kept in the product's dtype, relative to the largest logit in their row and
tile, so the backward pass is two products with nothing recomputed. The target is left out.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.formulas import geometry
from fastloss.kernels.access import Constant, Strided, block, ceil_div, class_rows, strided, vectors
from fastloss.kernels.chunk import Chunk
from fastloss.kernels.product import tile_product
from fastloss.kernels.stage import divisor
from fastloss.kernels.targets import IGNORED, ROW_FACTOR, SCALE
from fastloss.kernels.tiles import CLASS_TILE, fitted, precision, tiles_for
from fastloss.plans import HeadPlan

LOG2_E = Constant(geometry.LOG2_E)
# Kept values and gradient operands reach this rather than 1, which gives float16 a range of 2^38.
HEADROOM = Constant(16384.0)
# The tables, [tiles, B] each, that a sweep leaves for `merge`.
TILE_SUM, TILE_TOTAL, TILE_BEST, TILE_LANE = map(Constant, range(4))


@triton.jit(do_not_specialize=["batch", "count", "first"])
def sweep_kernel(
    operand: tl.tensor,
    state: Strided,
    target: tl.tensor,
    weight: Strided,
    classes: tl.tensor,
    bias: Strided,
    copy: Strided,
    norms: Strided,
    exponentials: Strided,
    offsets: Strided,
    tables: Strided,
    batch: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    filter_above: tl.tensor,
    D: tl.constexpr,
    CENTERS: tl.constexpr,
    STAGE: tl.constexpr,
    COMPACT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SMOOTH: tl.constexpr,
    STATS: tl.constexpr,
    FILTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Neighbouring programs share their weights, which then come from L2.
    row_blocks = tl.cdiv(batch, ROWS)
    row_block, tile = tl.program_id(0) % row_blocks, tl.program_id(0) // row_blocks
    rows, slots = block(row_block, ROWS), block(tile, COLUMNS)
    row_valid = rows < batch
    ids, valid = class_rows(classes, slots, count)
    columns = slots if COMPACT else ids
    write = (slots < count) & (row_block == 0)

    logits = tl.zeros([ROWS, COLUMNS], tl.float32)
    winner = tl.zeros([ROWS, COLUMNS], tl.int32)
    for k in range(CENTERS):
        plane = (weight[0] + tl.cast(k, tl.int64) * weight[2], weight[1], weight[3])
        dots, norm = tile_product(
            operand, rows, row_valid, plane, columns, valid, copy, slots, write, D, STEP, STAGE, PRECISION
        )
        if STAGE:
            length = divisor(norm)
            factor = 1.0 / length if NORMALIZE else 1.0 + length * 0.0
            tl.store(norms[0] + slots, factor, write)
            tl.store(norms[0] + norms[1] + slots, length, write)
        else:
            factor = tl.load(norms[0] + k * norms[2] + slots, slots < count, 0.0)
        dots *= factor[None, :]
        if CENTERS == 1:
            logits = dots
        else:
            wins = (k == 0) | (dots > logits) | (dots != dots)
            logits, winner = tl.where(wins, dots, logits), tl.where(wins, k, winner)

    logits *= tl.load(state[0] + ROW_FACTOR * state[1] + rows, row_valid, 0.0)[:, None] * LOG2_E
    if bias is not None:
        logits += tl.load(bias[0] + ids * bias[1], valid, 0.0).to(tl.float32)[None, :] * LOG2_E
    logits = tl.where(valid[None, :], logits, -float("inf"))
    lanes = tl.arange(0, COLUMNS)
    table = tables[0] + tile.to(tl.int64) * tables[2] + rows
    if STATS:
        best = tl.max(logits, 1)
        lane = tl.min(tl.where(logits == best[:, None], lanes[None, :], COLUMNS), 1) % COLUMNS
        tl.store(table + TILE_BEST * tables[1], best, row_valid)
        tl.store(table + TILE_LANE * tables[1], lane.to(tl.float32), row_valid)
    if FILTER:
        ceiling = tl.load(state[0] + SCALE * state[1] + rows, row_valid, 0.0) * (filter_above * LOG2_E)
        filtered = logits > ceiling[:, None]
        logits = tl.where(filtered, 0.0, logits)

    own = tl.load(target + rows, row_valid, IGNORED)
    logits = tl.where(own[:, None] == IGNORED, -float("inf"), logits)
    if classes is None:  # compared in 32 bits, which halves the registers
        own_lane = tl.minimum(tl.maximum(own - first - tile.to(tl.int64) * COLUMNS, -1), COLUMNS).to(tl.int32)
        logits = tl.where(own_lane[:, None] == lanes[None, :], -float("inf"), logits)
    else:
        logits = tl.where(own.to(tl.int32)[:, None] == ids.to(tl.int32)[None, :], -float("inf"), logits)
    excluded = logits == -float("inf")
    if SMOOTH:
        tl.store(table + TILE_TOTAL * tables[1], tl.sum(tl.where(excluded, 0.0, logits), 1), row_valid)
    offset = tl.maximum(tl.max(logits, 1), -3e38)
    kept = tl.exp2(logits - offset[:, None])
    tl.store(offsets[0] + tile.to(tl.int64) * offsets[1] + rows, offset, row_valid)
    tl.store(table + TILE_SUM * tables[1], tl.sum(kept, 1), row_valid)

    if exponentials is not None:
        # Smoothing adds a constant to every gradient, so logits without one are marked by their sign.
        absent = -1.0 if SMOOTH else 0.0
        kept *= HEADROOM
        if SMOOTH:
            kept = tl.where(excluded, absent, kept)
        if FILTER:
            kept = tl.where(filtered, absent, kept)
        pointers = exponentials[0] + rows[:, None] * exponentials[2] + slots[None, :]
        for k in range(CENTERS):
            own_kept = kept if CENTERS == 1 else tl.where(winner == k, kept, absent)
            tl.store(pointers, own_kept.to(pointers.dtype.element_ty), row_valid[:, None])
            pointers += exponentials[1]


def sweep(
    plan: HeadPlan, operand: Tensor, state: Tensor, target: Tensor, chunk: Chunk, bias: Tensor | None, stage: bool
) -> Tensor:
    """Fill the chunk's buffers and return its tables. With `stage` the weights come unstaged."""
    (batch, features), buffers = operand.shape, chunk.buffers
    centers, tiles = chunk.weight.shape[1], ceil_div(chunk.size, CLASS_TILE)
    tables = state.new_empty((4, tiles, state.shape[1]))
    shape = tiles_for(operand, plan.product).sweep
    weight = chunk.weight if stage else chunk.operand[0]
    rows = shape.rows
    if centers > 1:  # the best so far and its index need registers too
        rows = 32
    elif plan.product == torch.float32 and (chunk.classes is not None or weight.stride(2) != 1):
        rows //= 2  # as does a pointer to each row
    copy = chunk.copy[:, 0] if stage and chunk.copy is not None else None
    sweep_kernel[(tiles * ceil_div(batch, rows),)](
        *(operand, strided(state), target, vectors(weight), chunk.classes),
        *(strided(None if bias is None else chunk.rows_of(bias)), vectors(copy), strided(buffers.norms)),
        *(strided(buffers.exponentials if buffers.exponentials.shape[2] else None), strided(buffers.offsets)),
        *(strided(tables), batch, chunk.size, chunk.first, plan.filter_above, features, centers),
        STAGE=stage,
        COMPACT=not stage and chunk.copy is not None,
        NORMALIZE=plan.normalize_weight,
        SMOOTH=plan.smooth,
        STATS=plan.stats,
        FILTER=plan.filter_above < math.inf,
        ROWS=rows,
        COLUMNS=CLASS_TILE,
        STEP=fitted(shape.step, features),
        PRECISION=precision(plan.product),
        **shape.options,
    )
    return tables
