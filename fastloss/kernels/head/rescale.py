"""Bring the kept exponentials from their tiles' offsets to their rows', in place.

With one offset a row, the logits' gradient is the exponentials times one number a row, and that can wait until after
a product. A program whose offsets all agree returns at once, as in bfloat16 nearly all do.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import ceil_div, field, launch_options
from fastloss.kernels.gemm.operands import Planes, as_planes, load_planes, store_planes
from fastloss.kernels.head.state import NO_OFFSET, OFFSET

_ROWS, _CLASS_ROWS = 128, 32
_LAUNCH = launch_options(warps=4, fuse_multiply_adds=False)


@triton.jit
def scaled_down(values: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """values / 2^bits, in two steps, as that factor alone may underflow where the result does not."""
    bits = tl.minimum(bits, 252.0)
    half = tl.floor(bits * 0.5)
    return values * tl.exp2(-half) * tl.exp2(half - bits)


@triton.jit(do_not_specialize=["batch", "class_rows", "tile_rows"])
def rescale_kernel(
    exponentials: Planes,
    offsets: tl.tensor,
    state: tl.tensor,
    batch: tl.tensor,
    class_rows: tl.tensor,
    tile_rows: tl.tensor,
    ROWS: tl.constexpr,
    CLASS_ROWS: tl.constexpr,
) -> None:
    row_blocks = tl.cdiv(batch, ROWS)
    rows, tile = tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS), tl.program_id(0) // row_blocks
    own = tl.load(offsets + tile.to(tl.int64) * batch + rows, rows < batch, NO_OFFSET)
    bits = tl.where(own > NO_OFFSET, tl.load(field(state, OFFSET, rows, batch), rows < batch, 0.0) - own, 0.0)
    if tl.max(bits) > 0.0:
        for start in range(0, tile_rows, CLASS_ROWS):
            stored_rows = tile.to(tl.int64) * tile_rows + start + tl.arange(0, CLASS_ROWS)[:, None]
            inside = (stored_rows < class_rows) & (rows < exponentials.row_stride)[None, :]
            values = scaled_down(load_planes(exponentials, stored_rows, rows[None, :], inside), bits[None, :])
            store_planes(exponentials, stored_rows, rows[None, :], values, inside)


def rescale(exponentials: Tensor, offsets: Tensor, state: Tensor, *, tile_rows: int) -> None:
    tiles, batch = offsets.shape
    rescale_kernel[(tiles * ceil_div(batch, _ROWS),)](
        exponentials=as_planes(exponentials),
        offsets=offsets,
        state=state,
        batch=batch,
        class_rows=exponentials.shape[1],
        tile_rows=tile_rows,
        ROWS=_ROWS,
        CLASS_ROWS=_CLASS_ROWS,
        **_LAUNCH,
    )
