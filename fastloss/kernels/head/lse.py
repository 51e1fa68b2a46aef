"""The forward product: a tile of logits, its share of each row's log-sum-exp, and its exponentials.

The target is left out. The exponentials are stored as an operand, so the backward pass is two products with nothing
recomputed. Each row of a tile takes its own offset; `rescale` then brings a row's tiles to one.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import HeadPlan
from fastloss.formulas import geometry
from fastloss.kernels.common.arguments import Constant, Matrix, as_matrix, ceil_div, field
from fastloss.kernels.common.lowering import lowered, read_numbers
from fastloss.kernels.gemm.loop import Window, gemm_arguments, product, zero_block
from fastloss.kernels.gemm.operands import Planes, as_planes, headroom, store_planes
from fastloss.kernels.gemm.tiles import fitted
from fastloss.kernels.head.buffers import Inputs, Kept, kept_precision, lse_tile
from fastloss.kernels.head.state import IGNORED, LENGTH, NO_OFFSET, OFFSET, OPERAND_FACTOR, SLOT, TARGET
from fastloss.kernels.head.weights import Chunk

LOG2_E = Constant(geometry.LOG2_E)
# bfloat16 holds 2^-94 to 2^94 with room for sums, so up to a scale of 65 every offset is 0 and nothing is rescaled.
BFLOAT16_REACH = Constant(94.0)


class Tables(NamedTuple):
    """What each tile found for each row: [tiles, B], in base 2."""

    offsets: Any
    sums: Any
    totals: Any  # of the logits, for smoothing
    bests: Any  # the largest logit, and its place in the tile, for the predicted class
    best_lanes: Any
    learned: Any  # [L, tiles, B]: the sums again, with each term times its slope in a learned number; then the totals'
    steepest: Any  # a formula's largest slope, for smoothing


class Smoothing(NamedTuple):
    """Turns exponentials into the logits' gradient, where smoothing is not rank one: [B] each."""

    factors: Any
    shifts: Any


@triton.jit
def _listed(hard: tl.tensor, hard_k: tl.tensor, rows: tl.tensor, slots: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """Which of a tile's classes are among its rows' [k, B] hard ones."""
    found, pointers = tl.zeros([rows.shape[0], slots.shape[0]], tl.int1), hard + rows
    for _ in range(hard_k):
        found |= tl.load(pointers, rows < batch, -1)[:, None] == slots[None, :]
        pointers += batch
    return found


@triton.jit
def _either(mask: tl.tensor, marked: tl.tuple, rest: tl.tuple) -> tl.tuple:
    chosen = ()
    for place in tl.static_range(len(rest)):
        chosen = chosen + (tl.where(mask, marked[place], rest[place]),)  # type: ignore[assignment]  # noqa: RUF005
    return chosen


@triton.jit
def _offset(largest: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """Whole, so that rescaling is exact."""
    offset = tl.ceil(largest)
    if WIDE:
        coarse = tl.ceil((largest - BFLOAT16_REACH) * (0.5 / BFLOAT16_REACH)) * (2.0 * BFLOAT16_REACH)
        offset = tl.where(tl.abs(largest) < 2.0**20, coarse, offset)
    return tl.maximum(offset, NO_OFFSET)


@triton.jit(do_not_specialize=["hard_k", "batch", "count", "first"])
def lse_kernel(
    left: tl.tuple,
    right: tl.tuple,
    weight_factor: tl.tensor,
    biases: tl.tensor,
    places: tl.tensor,
    state: tl.tensor,
    tables: Tables,
    exponentials: Planes,
    smoothing: Smoothing,
    filter_above: tl.tensor,
    numbers: Matrix,
    hard: tl.tensor,
    hard_k: tl.tensor,
    class_weights: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERS: tl.constexpr,
    WIDE: tl.constexpr,
    FORMULA: tl.constexpr,
    HARD_FORMULA: tl.constexpr,
    NUMBERS: tl.constexpr,
    SUMMED: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    """Without `tables` this is the backward pass's recomputation, and each row's offset is known."""
    # Neighbouring programs share their weights, which then come from L2.
    row_blocks = tl.cdiv(batch, GEMM.rows)
    row, tile = tl.program_id(0) % row_blocks * GEMM.rows, tl.program_id(0) // row_blocks
    column = tile * GEMM.columns

    logits, winner = zero_block(GEMM), zero_block(GEMM).to(tl.int32)
    for k in range(CENTERS):
        window = Window(row=row, column=column, rows=batch, columns=count, depth=WIDTH, right_offset=k * WIDTH)
        dots = product(left, right, window, 0, WIDTH, GEMM)
        if CENTERS == 1:
            logits = dots
        else:
            wins = (k == 0) | (dots > logits) | (dots != dots)
            logits, winner = tl.where(wins, dots, logits), tl.where(wins, k, winner)

    rows, lanes = row + tl.arange(0, GEMM.rows), tl.arange(0, GEMM.columns)
    valid, entries = rows < batch, tile.to(tl.int64) * batch + rows
    factor = tl.load(field(state, OPERAND_FACTOR, rows, batch), valid, 0.0) * (tl.load(weight_factor) * LOG2_E)
    logits = logits * factor[:, None] + tl.load(biases + column + lanes, lanes < count - column, -float("inf"))[None, :]
    if tables.bests is not None:
        best = tl.max(logits, 1)
        lane = tl.min(tl.where(logits == best[:, None], lanes[None, :], GEMM.columns), 1) % GEMM.columns
        tl.store(tables.bests + entries, best, valid)
        tl.store(tables.best_lanes + entries, lane, valid)

    own = tl.load(field(places, SLOT, rows, batch), valid, -1).to(tl.int32) - (first + column)
    logits = tl.where(own[:, None] == lanes[None, :], -float("inf"), logits)
    if filter_above is not None:  # these logits become 0, and get no gradient
        ceiling = tl.load(field(state, LENGTH, rows, batch), valid, 0.0) * (filter_above * LOG2_E)
        filtered = tl.sum(tl.where(logits > ceiling[:, None], 1.0, 0.0), 1)
        logits = tl.where(logits > ceiling[:, None], -float("inf"), logits)
    if FORMULA is not None:  # each term gets the weight exp2(logit - offset)
        live = tl.load(field(places, TARGET, rows, batch), valid, IGNORED) != IGNORED
        present = (logits != -float("inf")) & live[:, None]
        cosines = tl.where(present, logits * (1.0 / LOG2_E), 0.0)
        given = read_numbers(numbers, rows[:, None], valid[:, None], NUMBERS)
        found = FORMULA(cosines, given)
        if HARD_FORMULA is not None:
            listed = _listed(hard, hard_k, rows, first + column + lanes, batch)
            found = _either(listed, HARD_FORMULA(cosines, given), found)
        terms, slopes = tl.where(present, found[0] + cosines * 0.0, 0.0), tl.where(present, found[1], 0.0)
        logits = tl.where(present, 0.0 if SUMMED else terms * LOG2_E, -float("inf"))
    smoothed = 1.0  # each class's weight in the total
    if class_weights is not None:
        smoothed = tl.load(class_weights + column + lanes, lanes < count - column, 0.0)[None, :]

    if tables.offsets is None:
        offset = tl.load(field(state, OFFSET, rows, batch), valid, float("inf"))
    else:
        if tables.totals is not None:
            weighed = tl.where(logits == -float("inf"), 0.0, logits * smoothed)
            tl.store(tables.totals + entries, tl.sum(weighed, 1), valid)
        if tables.steepest is not None:
            tl.store(tables.steepest + entries, tl.max(tl.abs(slopes), 1), valid)
        largest = tl.max(logits, 1)
        if filter_above is not None:
            largest = tl.where(filtered > 0.0, tl.maximum(largest, 0.0), largest)
        if FORMULA is not None:  # what is stored is times the slope, and must fit too
            sizes = tl.maximum(tl.abs(slopes), tl.abs(terms) + 1e-20 if SUMMED else 1.0)
            largest += tl.log2(tl.max(sizes, 1))
        offset = _offset(largest, WIDE)
    values = tl.exp2(logits - offset[:, None])
    if tables.offsets is not None:
        total = tl.sum(values * terms if SUMMED else values, 1)
        if tables.learned is not None:
            table_size = (tl.num_programs(0) // row_blocks).to(tl.int64) * batch
            for number in tl.static_range(len(found) - 2):
                shares = tl.sum(tl.where(present, values * found[2 + number], 0.0), 1)
                tl.store(tables.learned + number * table_size + entries, shares, valid)
                if tables.totals is not None:
                    shares = tl.sum(tl.where(present, smoothed * found[2 + number], 0.0), 1)
                    tl.store(tables.learned + (len(found) - 2 + number) * table_size + entries, shares, valid)
        if filter_above is not None:
            total += tl.where(filtered > 0.0, filtered * tl.exp2(-offset), 0.0)
        tl.store(tables.offsets + entries, offset, valid)
        tl.store(tables.sums + entries, total, valid)

    if exponentials.data is not None:
        if smoothing is not None:
            values *= tl.load(smoothing.factors + rows, valid, 0.0)[:, None]
            shifts = tl.load(smoothing.shifts + rows, valid, 0.0)[:, None] * smoothed
            values += tl.where(logits == -float("inf"), 0.0, shifts)
        if FORMULA is not None:
            values *= slopes
        values *= headroom(exponentials.data.dtype.element_ty)
        inside = (lanes < count - column)[None, :] & (rows < exponentials.row_stride)[:, None]
        class_rows = (column + lanes[None, :]).to(tl.int64) * CENTERS
        for k in range(CENTERS):
            own_values = values if CENTERS == 1 else tl.where(winner == k, values, 0.0)
            store_planes(exponentials, class_rows + k, rows[:, None], own_values, inside)


def allocate_tables(plan: HeadPlan, kept: Kept, *, tiles: int) -> Tables:
    offsets = kept.state.new_empty((tiles, kept.state.shape[1]))
    return Tables(
        offsets=offsets,
        sums=torch.empty_like(offsets),
        totals=torch.empty_like(offsets) if plan.smooth else None,
        bests=torch.empty_like(offsets) if plan.stats else None,
        best_lanes=torch.empty_like(offsets, dtype=torch.int32) if plan.stats else None,
        learned=offsets.new_empty((plan.number_slopes, *offsets.shape)) if plan.learned else None,
        steepest=torch.empty_like(offsets) if plan.smooth and plan.formula is not None else None,
    )


def multiply_logits(
    plan: HeadPlan,
    inputs: Inputs,
    kept: Kept,
    chunk: Chunk,
    *,
    exponentials: Tensor | None,
    tables: Tables | None = None,
    smoothing: Smoothing | None = None,
) -> None:
    (_, batch, width), weights, precision = kept.x_operand.shape, chunk.operands.forward, kept_precision(kept)
    if inputs.centers > 1:  # a class's sub-centers, side by side
        weights = weights.view(len(weights), chunk.count, inputs.centers * width)
    tile = fitted(lse_tile(plan, inputs.x, inputs.centers, precision), depth=width)
    lse_kernel[(ceil_div(chunk.count, tile.columns) * ceil_div(batch, tile.rows),)](
        weight_factor=chunk.operands.factor,
        biases=chunk.operands.biases,
        places=kept.places,
        state=kept.state,
        tables=tables or Tables._make(None for _ in Tables._fields),
        exponentials=as_planes(exponentials),
        smoothing=smoothing,
        filter_above=plan.filter_above if plan.filter_above < math.inf else None,
        numbers=None if plan.formula is None else as_matrix(kept.numbers),
        hard=kept.hard if plan.hard_k else None,
        hard_k=plan.hard_k or None,
        class_weights=chunk.rows_of(kept.class_weights) if plan.weighted else None,
        batch=batch,
        count=chunk.count,
        first=chunk.first,
        WIDTH=width,
        CENTERS=inputs.centers,
        WIDE=precision.backward == torch.bfloat16,
        FORMULA=plan.formula and lowered(plan.fused(plan.formula)),
        HARD_FORMULA=plan.hard_formula and lowered(plan.fused(plan.hard_formula)),
        NUMBERS=kept.numbers.shape[0],
        SUMMED=plan.summed,
        **gemm_arguments(kept.x_operand, weights, tile, right_transposed=True),
    )
