"""G summed over the batch: the bias's gradient, but for the targets' terms."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import Vector, as_vector, block, ceil_div, launch_options
from fastloss.kernels.gemm.operands import Planes, as_planes, headroom, load_planes
from fastloss.kernels.head.gradient import RowWeights
from fastloss.kernels.head.weights import class_ids

_CLASSES, _ROWS = 16, 128
_LAUNCH = launch_options(warps=4, fuse_multiply_adds=True)


@triton.jit(do_not_specialize=["batch", "count"])
def dbias_kernel(
    gradient: Planes,
    weights: RowWeights,
    d_bias: Vector,
    classes: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    slots, sums = block(tl.program_id(0), CLASSES)[:, None], tl.zeros([CLASSES, ROWS], tl.float32)
    for start in range(0, batch, ROWS):
        rows = start + tl.arange(0, ROWS)[None, :]
        values = load_planes(gradient, slots, rows, (slots < count) & (rows < gradient.row_stride))
        inverse = tl.load(weights.inverse_sums + rows, rows < batch, 0.0) / headroom(gradient.data.dtype.element_ty)
        sums += tl.where(inverse == 0.0, 0.0, values * inverse * tl.load(weights.slopes + rows, rows < batch, 0.0))
        if weights.shifts is not None:
            sums += tl.load(weights.shifts + rows, rows < batch, 0.0)
    ids, used = class_ids(classes, slots, slots < count)
    tl.store(d_bias.data + ids * d_bias.stride, tl.sum(sums, 1, keep_dims=True).to(d_bias.data.dtype.element_ty), used)


def sum_dbias(gradient: Tensor, weights: RowWeights, d_bias: Tensor, *, classes: Tensor | None) -> None:
    """Store the chunk's entries in `d_bias`: in order, or at `classes`."""
    count = gradient.shape[1]
    dbias_kernel[(ceil_div(count, _CLASSES),)](
        gradient=as_planes(gradient),
        weights=weights,
        d_bias=as_vector(d_bias),
        classes=classes,
        batch=weights.slopes.shape[0],
        count=count,
        CLASSES=_CLASSES,
        ROWS=_ROWS,
        **_LAUNCH,
    )
