"""out[rows[i]] += values[i] without atomics: the first entry of each row adds them all, in order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import Vector, Weights, as_vector, as_weights, launch_options, weight_at
from fastloss.kernels.common.rows import row_width

_SCAN = 512
_LAUNCH = launch_options(warps=4, fuse_multiply_adds=False)


@triton.jit
def _next_match(rows: tl.tensor, row: tl.tensor, after: tl.tensor, count: tl.tensor, SCAN: tl.constexpr) -> tl.tensor:
    """The first entry from `after` on that holds `row`, or `count`."""
    found = count
    while (found == count) & (after < count):
        entries = after + tl.arange(0, SCAN)
        found = tl.min(tl.where(tl.load(rows + entries, entries < count, -1) == row, entries, count))
        after += SCAN
    return found


@triton.jit(do_not_specialize=["rows", "centers", "bias_values", "count"])
def scatter_kernel(
    rows: tl.tensor,
    centers: tl.tensor,
    values: tl.tensor,
    out: Weights,
    bias_values: tl.tensor,
    bias_out: Vector,
    count: tl.tensor,
    D: tl.constexpr,
    FEATURES: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    entry, center = tl.program_id(0), tl.program_id(1)
    row = tl.load(rows + entry)
    if row < 0:
        return
    if _next_match(rows, row, entry * 0, count, SCAN) != entry:
        return
    features = tl.arange(0, FEATURES).to(tl.int64)
    total, bias_total = tl.zeros([FEATURES], tl.float32), tl.zeros([], tl.float32)
    while entry < count:
        if out is not None:
            mine = features < D
            if centers is not None:
                mine &= tl.load(centers + entry) == center
            total += tl.load(values + entry.to(tl.int64) * D + features, mine, 0.0)
        if bias_out is not None:
            bias_total += tl.load(bias_values + entry)
        entry = _next_match(rows, row, entry + 1, count, SCAN)

    if out is not None:
        pointers = weight_at(out, row, center, features)
        total += tl.load(pointers, features < D, 0.0).to(tl.float32)
    if bias_out is not None:
        bias_total += tl.load(bias_out.data + row * bias_out.stride).to(tl.float32)
    tl.debug_barrier()  # several warps may have loaded what one of them stores
    if out is not None:
        tl.store(pointers, total.to(pointers.dtype.element_ty), features < D)
    if bias_out is not None:
        tl.store(bias_out.data + row * bias_out.stride, bias_total.to(bias_out.data.dtype.element_ty))


def scatter_add(
    rows: Tensor,
    *,
    values: Tensor | None,
    out: Tensor | None,
    centers: Tensor | None = None,
    bias_values: Tensor | None = None,
    bias_out: Tensor | None = None,
) -> None:
    """Add to `out`, [C, D] or [C, K, D], and to `bias_out`, [C]. Negative rows are skipped."""
    features = 1 if out is None else out.shape[-1]
    sub_centers = out.shape[1] if out is not None and out.dim() == 3 else 1
    scatter_kernel[(rows.shape[0], sub_centers)](
        rows=rows,
        centers=centers if sub_centers > 1 else None,
        values=values,
        out=as_weights(out),
        bias_values=bias_values,
        bias_out=as_vector(bias_out),
        count=rows.shape[0],
        D=features,
        FEATURES=row_width(features),
        SCAN=_SCAN,
        **_LAUNCH,
    )


class SummedRows(NamedTuple):
    """What `scatter_add` would add, for a kernel that adds it itself."""

    entries: Any  # for each row, where it is in `sums`, or -1
    sums: Any


@triton.jit(do_not_specialize=["rows", "count"])
def sum_repeats_kernel(
    rows: tl.tensor, summed: SummedRows, count: tl.tensor, D: tl.constexpr, FEATURES: tl.constexpr, SCAN: tl.constexpr
) -> None:
    first = tl.program_id(0)
    row = tl.load(rows + first)
    if row < 0:
        return
    if _next_match(rows, row, first * 0, count, SCAN) != first:
        return
    features = tl.arange(0, FEATURES)
    entry, total = first, tl.zeros([FEATURES], tl.float32)
    while entry < count:
        total += tl.load(summed.sums + entry.to(tl.int64) * D + features, features < D, 0.0)
        entry = _next_match(rows, row, entry + 1, count, SCAN)
    tl.debug_barrier()  # several warps may have loaded what one of them stores
    tl.store(summed.sums + first.to(tl.int64) * D + features, total, features < D)
    tl.store(summed.entries + row, first)


def sum_repeats(rows: Tensor, values: Tensor, *, count: int) -> SummedRows:
    """Overwrites the [N, D] values. The rows are below `count`; negative ones are skipped."""
    summed, features = SummedRows(rows.new_full((count,), -1, dtype=torch.int32), values), values.shape[1]
    sum_repeats_kernel[(len(rows),)](
        rows=rows, summed=summed, count=len(rows), D=features, FEATURES=row_width(features), SCAN=_SCAN, **_LAUNCH
    )
    return summed


@triton.jit
def load_summed(
    summed: SummedRows, rows: tl.tensor, features: tl.tensor, valid: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    entries = tl.load(summed.entries + rows, valid, -1).to(tl.int64)
    return tl.load(summed.sums + entries * D + features, (entries >= 0) & (features < D), 0.0)
