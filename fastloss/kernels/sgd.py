"""SGD on some rows of a parameter, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.checks import Number
from fastloss.formulas import sgd
from fastloss.kernels.access import Option, Strided, block, option, read_option, strided
from fastloss.kernels.lowering import lowered
from fastloss.kernels.tiles import row_block

sgd_step = lowered(sgd.sgd_step)


@triton.jit
def _at(rows_of: Strided, rows: tl.tensor, features: tl.tensor) -> tl.tensor:
    return rows_of[0] + rows * rows_of[1] + tl.program_id(1).to(tl.int64) * rows_of[2] + features * rows_of[3]


@triton.jit(do_not_specialize=["count"])
def sgd_kernel(
    weight: Strided,
    velocity: Strided,
    gradient: Strided,
    ids: tl.tensor,
    rate: Option,
    momentum: Option,
    decay: Option,
    count: tl.tensor,
    D: tl.constexpr,
    NESTEROV: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    slots, features = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, FEATURES).to(tl.int64)[None, :]
    valid = slots < count
    rows, inside = tl.load(ids + slots, valid, 0), valid & (features < D)
    before = tl.zeros([ROWS, FEATURES], tl.float32)
    if velocity is not None:
        before = tl.load(_at(velocity, rows, features), inside, 0.0).to(tl.float32)
    moved, after = sgd_step(
        tl.load(_at(weight, rows, features), inside, 0.0).to(tl.float32),
        before,
        tl.load(_at(gradient, slots, features), inside, 0.0).to(tl.float32),
        read_option(rate, slots, valid),
        read_option(momentum, slots, valid),
        read_option(decay, slots, valid),
        NESTEROV,
    )
    tl.debug_barrier()  # after a change of layout, a thread may store what another loads
    tl.store(_at(weight, rows, features), moved.to(weight[0].dtype.element_ty), inside)
    if velocity is not None:
        tl.store(_at(velocity, rows, features), after.to(velocity[0].dtype.element_ty), inside)


def sgd_rows(
    weight: Tensor, velocity: Tensor | None, rows: Tensor, gradient: Tensor, numbers: tuple[Number, ...], nesterov: bool
) -> None:
    """The tensors are [rows, K, D]."""
    _, centers, features = weight.shape
    shape = row_block(features, 2048)
    sgd_kernel[(*shape.grid(len(rows)), centers)](
        *(*map(strided, (weight, velocity, gradient)), rows, *map(option, numbers), len(rows), features, nesterov),
        **shape.options,
    )
