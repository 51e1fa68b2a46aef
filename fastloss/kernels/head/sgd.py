"""SGD on some rows of a parameter, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.checks import Number
from fastloss.formulas import sgd
from fastloss.kernels.common.arguments import Option, Weights, as_option, as_weights, block, read_option, weight_at
from fastloss.kernels.common.device import check_runnable
from fastloss.kernels.common.lowering import lowered
from fastloss.kernels.common.rows import row_block

sgd_step = lowered(sgd.sgd_step)


@triton.jit(do_not_specialize=["count"])
def sgd_kernel(
    weight: Weights,
    velocity: Weights,
    gradient: Weights,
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
    center, valid = tl.program_id(1), slots < count
    rows, inside = tl.load(ids + slots, valid, 0), valid & (features < D)
    before = tl.zeros([ROWS, FEATURES], tl.float32)
    if velocity is not None:
        before = tl.load(weight_at(velocity, rows, center, features), inside, 0.0).to(tl.float32)
    moved, after = sgd_step(
        tl.load(weight_at(weight, rows, center, features), inside, 0.0).to(tl.float32),
        before,
        tl.load(weight_at(gradient, slots, center, features), inside, 0.0).to(tl.float32),
        read_option(rate, slots, valid),
        read_option(momentum, slots, valid),
        read_option(decay, slots, valid),
        NESTEROV,
    )
    tl.debug_barrier()  # after a change of layout, a thread may store what another loads
    tl.store(weight_at(weight, rows, center, features), moved.to(weight.data.dtype.element_ty), inside)
    if velocity is not None:
        tl.store(weight_at(velocity, rows, center, features), after.to(velocity.data.dtype.element_ty), inside)


def sgd_rows(
    weight: Tensor, velocity: Tensor | None, rows: Tensor, gradient: Tensor, numbers: tuple[Number, ...], nesterov: bool
) -> None:
    """The tensors are [rows, K, D]."""
    check_runnable(weight)
    (_, centers, features), (rate, momentum, decay) = weight.shape, numbers
    shape = row_block(features, 2048)
    sgd_kernel[(*shape.grid(len(rows)), centers)](
        weight=as_weights(weight),
        velocity=as_weights(velocity),
        gradient=as_weights(gradient),
        ids=rows,
        rate=as_option(rate),
        momentum=as_option(momentum),
        decay=as_option(decay),
        count=len(rows),
        NESTEROV=nesterov,
        **shape.options,
    )
