"""G @ W: what the columns pull each row towards.

The sum runs over the classes, so they are split among programs. Each split keeps its own partial
sum, and the next kernel adds them in a fixed order: no atomics, so the bits repeat.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.access import Strided, at, block, ceil_div, class_rows, strided, vectors, within
from fastloss.kernels.chunk import partial_budget
from fastloss.kernels.factors import LogitGradient, into_range
from fastloss.kernels.product import awaited
from fastloss.kernels.tiles import CLASS_TILE, Tile, fitted, must_await, precision, tiles_for

_PROGRAMS = 264  # two waves on the largest cards


@triton.jit(do_not_specialize=["batch", "count", "splits"])
def pull_kernel(
    values: Strided,
    width: tl.tensor,
    factors: Strided,
    shifts: tl.tensor,
    row_peaks: Strided,
    weight: Strided,
    classes: tl.tensor,
    column_factors: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    DIRECT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    # Programs of one split run side by side, and share their loads through L2.
    feature_blocks, row_blocks = (D + FEATURES - 1) // FEATURES, tl.cdiv(batch, ROWS)
    feature_block, rest = tl.program_id(0) % feature_blocks, tl.program_id(0) // feature_blocks
    rows, split = block(rest % row_blocks, ROWS), rest // row_blocks
    features = feature_block * FEATURES + tl.arange(0, FEATURES)
    row_valid = rows < batch
    steps = tl.cdiv(count, STEP)
    share = tl.cdiv(steps, splits)

    inward = tl.full([ROWS], 1.0, tl.float32)
    outward = inward
    if row_peaks is not None:
        inward, outward = into_range(tl.load(row_peaks[0] + rows * row_peaks[1], row_valid, 1.0))
    if shifts is not None:
        shift = tl.load(shifts + rows, row_valid, 0.0) * inward
    pulled = tl.zeros([ROWS, FEATURES], tl.float32)
    summed = tl.zeros([ROWS], tl.float32)
    lanes = tl.arange(0, STEP)
    kept_pointers = at(values, rows[:, None], (split * share * STEP + lanes)[None, :])
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        slots = step * STEP + lanes
        if DIRECT:
            kept = tl.load(kept_pointers, row_valid[:, None] & (slots < width)[None, :], 0.0).to(tl.float32)
            kept_pointers += tl.full([], STEP, tl.int64) * values[2]
        if TRANSPOSED:
            mirror = tl.load(
                at(values, slots[None, :], rows[:, None]), (rows < width)[:, None] & (slots < count)[None, :], 0.0
            )
            kept = kept + mirror if DIRECT else mirror.to(tl.float32)
        factor = inward
        if factors is not None:
            factor *= tl.load(
                factors[0] + tl.cast(step // (TILE // STEP), tl.int64) * factors[1] + rows, row_valid, 0.0
            )
        gradient = kept * factor[:, None]
        if shifts is not None:
            gradient = tl.where(kept < 0.0, 0.0, gradient + shift[:, None])
        if sums is not None:
            summed += tl.sum(gradient, 1)
        if column_factors is not None:
            gradient *= tl.load(column_factors + slots, slots < count, 0.0)[None, :]
        ids, valid = class_rows(classes, slots, count)
        if classes is None:  # a scalar moves, and the block of offsets stays
            w_pointers = at(weight, lanes[:, None], features[None, :]) + tl.cast(step * STEP, tl.int64) * weight[1]
        else:
            w_pointers = at(weight, ids[:, None], features[None, :])
        w = tl.load(w_pointers, valid[:, None] & within(features, D, FEATURES)[None, :], 0.0)
        pulled = awaited(tl.dot(gradient.to(PRODUCT), w.to(PRODUCT), pulled, input_precision=PRECISION), WAIT)

    own = split.to(tl.int64) * batch + rows
    pointers = partials + own[:, None] * D + features[None, :]
    inside = row_valid[:, None] & within(features, D, FEATURES)[None, :]
    tl.store(pointers, pulled * outward[:, None], inside)
    if sums is not None:
        tl.store(sums + own, summed, row_valid & (feature_block == 0))


_TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def _shape(like: Tensor, product: torch.dtype, features: int, wide_inputs: bool) -> Tile:
    shape = tiles_for(like, product).pull
    step = min(shape.step, 32) if wide_inputs else shape.step  # float32 loads take twice the shared memory
    return shape._replace(columns=fitted(shape.columns, features), step=step)


def split_count(like: Tensor, product: torch.dtype, workspace: int, batch: int, count: int, features: int) -> int:
    shape = _shape(like, product, features, False)
    programs = ceil_div(batch, shape.rows) * ceil_div(features, shape.columns)
    affordable = partial_budget(workspace) // (8 * batch * features)
    return max(min(_PROGRAMS // programs, ceil_div(count, 2 * CLASS_TILE), affordable), 1)


def pull(
    gradient: LogitGradient,
    weight: Tensor,
    classes: Tensor | None,
    column_factors: Tensor | None,
    product: torch.dtype,
    partials: Tensor,
    accumulate: bool,
    sums: Tensor | None = None,
    arithmetic: str | None = None,
) -> None:
    """Write or add to partials [splits, B, D], and to G's row sums [splits, B] if they are wanted."""
    if accumulate:
        fresh, fresh_sums = torch.empty_like(partials), None if sums is None else torch.empty_like(sums)
        pull(gradient, weight, classes, column_factors, product, fresh, False, fresh_sums, arithmetic)
        partials += fresh
        if sums is not None and fresh_sums is not None:
            sums += fresh_sums
        return
    splits, batch, features = partials.shape
    shape = _shape(partials, product, features, gradient.values.dtype != product)
    if gradient.factors is None:  # a given matrix takes more registers to address
        shape = shape._replace(rows=64)
    pull_kernel[(splits * ceil_div(batch, shape.rows) * ceil_div(features, shape.columns),)](
        *(strided(gradient.values), gradient.values.shape[1], strided(gradient.factors), gradient.shift),
        *(strided(gradient.row_peaks), vectors(weight), classes, column_factors, partials, sums),
        *(batch, len(weight if classes is None else classes), splits, features, gradient.direct, gradient.transposed),
        *(_TRITON_DTYPES[product], CLASS_TILE, shape.rows, shape.columns, shape.step, arithmetic or precision(product)),
        WAIT=must_await(partials),
        **shape.options,
    )


@triton.jit
def summed_partials(
    partials: tl.tensor,
    splits: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    inside: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    pulled = tl.zeros([rows.shape[0], features.shape[1]], tl.float32)
    pointers = partials + rows * D + features
    for _ in tl.range(0, splits, loop_unroll_factor=4):
        pulled += tl.load(pointers, inside, 0.0)
        pointers += batch.to(tl.int64) * D
    return pulled
