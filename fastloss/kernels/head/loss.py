"""From a head's row statistics to its loss: margin, objective and reduction in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core import plans
from fastloss.core.checks import Number
from fastloss.core.plans import LossPlan
from fastloss.formulas import margins, objectives
from fastloss.kernels.common.arguments import (
    Constant,
    Option,
    as_numbers,
    as_option,
    field,
    launch_options,
    read_given_number,
    read_option,
)
from fastloss.kernels.common.device import check_runnable
from fastloss.kernels.common.lowering import lowered
from fastloss.kernels.head.state import BEST, BIAS, COS, COUNT, GAIN, HAS_TARGET, OTHERS, SIN, TOTAL

row_loss = lowered(objectives.row_loss)
D_M2, D_M3, D_NUMBERS = Constant(plans.D_M2), Constant(plans.D_M3), Constant(plans.D_NUMBERS)
_LAUNCH = launch_options(warps=8, fuse_multiply_adds=True)


@triton.jit
def _read_each(numbers: tl.tuple, rows: tl.tensor, valid: tl.tensor) -> tl.tuple:
    values = ()
    for place in tl.static_range(len(numbers)):
        values = values + (read_given_number(numbers[place], rows, valid),)  # type: ignore[assignment]  # noqa: RUF005
    return values


@triton.jit(do_not_specialize=["batch", "mean"])
def loss_kernel(
    stats: tl.tensor,
    m1: Option,
    m2: Option,
    m3: Option,
    blend: Option,
    numbers: tl.tuple,
    loss: tl.tensor,
    slopes: tl.tensor,
    batch: tl.tensor,
    smoothing: tl.tensor,
    mean: tl.tensor,
    TARGET: tl.constexpr,
    MARGIN: tl.constexpr,
    OBJECTIVE: tl.constexpr,
    EASY_MARGIN: tl.constexpr,
    STRAIGHT_THROUGH: tl.constexpr,
    SMOOTH: tl.constexpr,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    lanes = tl.arange(0, ROWS).to(tl.int64)
    counted = tl.zeros([ROWS], tl.float32)
    for start in range(0, batch, ROWS):
        counted += tl.load(field(stats, HAS_TARGET, start + lanes, batch), start + lanes < batch, 0.0)
    share = tl.where(mean != 0, 1.0 / tl.maximum(tl.sum(counted), 1.0), 1.0)

    summed = tl.zeros([ROWS], tl.float32)
    for start in range(0, batch, ROWS):
        rows = start + lanes
        valid = rows < batch
        live = tl.load(field(stats, HAS_TARGET, rows, batch), valid, 0.0) != 0.0
        cos = tl.load(field(stats, COS, rows, batch), valid, 0.0)
        if TARGET is not None:
            found = TARGET(cos, _read_each(numbers, rows, valid))
            cos = found[0] + cos * 0.0  # a formula can hide a NaN
        value, d_others, d_total, d_cos, d_gain, d_bias, d_m2, d_m3 = row_loss(
            tl.load(field(stats, OTHERS, rows, batch), valid, 0.0),
            tl.load(field(stats, TOTAL, rows, batch), valid, 0.0),
            cos,
            tl.load(field(stats, GAIN, rows, batch), valid, 0.0),
            tl.load(field(stats, BIAS, rows, batch), valid, 0.0),
            tl.load(field(stats, SIN, rows, batch), valid, 1.0),
            tl.load(field(stats, COUNT, rows, batch), valid, 1.0),
            read_option(m1, rows, valid),
            read_option(m2, rows, valid),
            read_option(m3, rows, valid),
            read_option(blend, rows, valid),
            smoothing,
            MARGIN,
            OBJECTIVE,
            EASY_MARGIN,
            STRAIGHT_THROUGH,
            SMOOTH,
        )
        if TARGET is not None:
            for number in tl.static_range(len(found) - 2):
                d_number = tl.where(live, d_cos * found[2 + number] * share, 0.0)
                tl.store(field(slopes, D_NUMBERS + number, rows, batch), d_number, valid)
            d_cos *= found[1]
        value = tl.where(live, value, 0.0)
        summed += value
        if PER_ROW:
            tl.store(loss + rows, value, valid)
        tl.store(field(slopes, OTHERS, rows, batch), tl.where(live, d_others * share, 0.0), valid)
        tl.store(field(slopes, TOTAL, rows, batch), tl.where(live, d_total * share, 0.0), valid)
        tl.store(field(slopes, COS, rows, batch), tl.where(live, d_cos * share, 0.0), valid)
        tl.store(field(slopes, GAIN, rows, batch), tl.where(live, d_gain * share, 0.0), valid)
        tl.store(field(slopes, BIAS, rows, batch), tl.where(live, d_bias * share, 0.0), valid)
        tl.store(field(slopes, D_M2, rows, batch), tl.where(live, d_m2 * share, 0.0), valid)
        tl.store(field(slopes, D_M3, rows, batch), tl.where(live, d_m3 * share, 0.0), valid)
        for constant in tl.static_range(SIN, BEST + 1):
            tl.store(field(slopes, constant, rows, batch), tl.zeros([ROWS], tl.float32), valid)
    if not PER_ROW:
        tl.store(loss, tl.sum(summed) * share)


def loss_forward(
    plan: LossPlan,
    results: list[Tensor],
    rows: Tensor,
    m1: Number,
    m2: Number,
    m3: Number,
    blend: Number,
    *numbers: Number,
) -> None:
    loss, slopes = results
    check_runnable(rows, m1, m2, m3, blend, *numbers)
    if not rows.shape[1]:
        loss.zero_()
        return
    loss_kernel[(1,)](
        stats=rows.contiguous(),
        m1=as_option(m1),
        m2=as_option(m2),
        m3=as_option(m3),
        blend=as_option(blend),
        numbers=as_numbers(numbers),
        loss=loss,
        slopes=slopes,
        batch=rows.shape[1],
        smoothing=plan.smoothing,
        mean=int(plan.reduction == "mean"),
        TARGET=plan.target and lowered(plan.fused_target),
        MARGIN=lowered(getattr(margins, plan.margin)),
        OBJECTIVE=lowered(getattr(objectives, plan.objective)),
        EASY_MARGIN=plan.easy_margin,
        STRAIGHT_THROUGH=plan.straight_through,
        SMOOTH=plan.smoothing > 0,
        PER_ROW=plan.reduction == "none",
        ROWS=512,
        **_LAUNCH,
    )
