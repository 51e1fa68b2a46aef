"""Checking labels on the device."""

import triton
import triton.language as tl

from fastloss.kernels.common.arguments import Vector


@triton.jit
def read_labels(labels: Vector, rows: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(labels.data + rows.to(tl.int64) * labels.stride, valid, 0).to(tl.int64)


@triton.jit
def check_labels(labels: Vector, all_valid: tl.tensor, count: tl.tensor, limit: tl.tensor, exempt: tl.tensor) -> None:
    """The first program writes whether all are in [0, limit) or equal `exempt`, for the host's `_assert_async`."""
    if tl.program_id(0) == 0:
        bad = tl.zeros([256], tl.int32)
        for start in range(0, count, 256):
            rows = start + tl.arange(0, 256)
            label = read_labels(labels, rows, rows < count)
            bad |= (((label < 0) | (label >= limit)) & (label != exempt)).to(tl.int32)
        tl.store(all_valid, tl.max(bad) == 0)
