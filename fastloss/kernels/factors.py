"""The logits' gradient G, described so that neither backward product has to store it.

For a head, G[i, j] = values[i, j] * factors[tile of j, i] + shift[i], where the values are the kept
exponentials and the shift is label smoothing's. Elsewhere G is given as it is.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.access import Strided, ceil_div, strided
from fastloss.kernels.chunk import Chunk
from fastloss.kernels.sweep import HEADROOM
from fastloss.kernels.targets import OTHERS, ROW_FACTOR, SUM, TOP, TOTAL
from fastloss.kernels.tiles import CLASS_TILE
from fastloss.plans import HeadPlan


class LogitGradient(NamedTuple):
    values: Tensor  # [B, at least the count of columns]; any beyond the count are finite
    factors: Tensor | None = None  # [tiles, B]
    shift: Tensor | None = None  # [B]; not added where a value is negative
    # For float16, which must be scaled into range before it is multiplied:
    row_peaks: Tensor | None = None  # [B], at least the largest |G| in the row
    tile_peaks: Tensor | None = None  # [tiles], at least the largest |G * ROW_FACTOR| in the tile
    # For pairs, G is the values, their transpose or the sum of the two. A transpose needs rows padded to 16.
    direct: bool = True
    transposed: bool = False


@triton.jit
def into_range(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What takes values up to `peak` into float16's range, and what takes their products back."""
    peak = tl.where(peak < 1e-30, 1e-30, peak)
    return HEADROOM / peak, peak / HEADROOM


@triton.jit(do_not_specialize=["batch"])
def factors_kernel(
    offsets: Strided,
    state: Strided,
    upstream: tl.tensor,
    factors: Strided,
    shifts: tl.tensor,
    row_peaks: tl.tensor,
    tile_peaks: tl.tensor,
    batch: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    tile, field = tl.program_id(0).to(tl.int64), batch.to(tl.int64)
    peaks = tl.zeros([ROWS], tl.float32)
    for start in range(0, batch, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        valid = rows < batch
        # A sum is at least 1, or 0 when there is no other class.
        total = tl.maximum(tl.load(state[0] + SUM * state[1] + rows, valid, 1.0), 1.0)
        slope = tl.load(upstream + OTHERS * field + rows, valid, 0.0) / total
        top = tl.load(state[0] + TOP * state[1] + rows, valid, 0.0)
        factor = slope * tl.exp2(tl.load(offsets[0] + tile * offsets[1] + rows, valid, 0.0) - top)
        tl.store(factors[0] + tile * factors[1] + rows, factor / HEADROOM, valid)
        shift = tl.zeros([ROWS], tl.float32)
        if shifts is not None:
            shift = tl.load(upstream + TOTAL * field + rows, valid, 0.0)
            tl.store(shifts + rows, shift, valid & (tile == 0))
        if row_peaks is not None:
            tl.store(row_peaks + rows, tl.abs(slope) + tl.abs(shift), valid & (tile == 0))
            row_factor = tl.load(state[0] + ROW_FACTOR * state[1] + rows, valid, 0.0)
            peaks = tl.maximum(peaks, (tl.abs(factor) + tl.abs(shift)) * tl.abs(row_factor))
    if tile_peaks is not None:
        tl.store(tile_peaks + tile, tl.max(peaks))


def from_exponentials(plan: HeadPlan, chunk: Chunk, state: Tensor, upstream: Tensor) -> list[LogitGradient]:
    """G for each sub-center, from the gradient of the row statistics."""
    batch, tiles, scaled = upstream.shape[1], ceil_div(chunk.size, CLASS_TILE), plan.product == torch.float16
    factors = state.new_empty((tiles, state.shape[1]))
    shift = state.new_empty(batch) if plan.smooth else None
    peaks = (state.new_empty(batch), state.new_empty(tiles)) if scaled else (None, None)
    factors_kernel[(tiles,)](
        strided(chunk.buffers.offsets), strided(state), upstream, strided(factors), shift, *peaks, batch, ROWS=256
    )
    return [
        LogitGradient(plane[:, : tiles * CLASS_TILE], factors, shift, *peaks) for plane in chunk.buffers.exponentials
    ]


def from_matrix(plan: HeadPlan, values: Tensor, state: Tensor) -> LogitGradient:
    if plan.product != torch.float16:
        return LogitGradient(values)
    row_peaks = torch.linalg.vector_norm(values, torch.inf, dim=1)
    peak = (row_peaks * state[ROW_FACTOR.value, : len(values)]).abs().amax()
    return LogitGradient(values, None, None, row_peaks, peak.repeat(ceil_div(values.shape[1], CLASS_TILE)))
