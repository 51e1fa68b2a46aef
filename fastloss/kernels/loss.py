"""From a head's row statistics to its loss: margin, objective and reduction in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss import plans
from fastloss.checks import Number
from fastloss.formulas import objectives
from fastloss.kernels.access import Constant, Option, option, read_option
from fastloss.kernels.lowering import lowered, named
from fastloss.kernels.targets import BEST, BIAS, COS, COUNT, GAIN, HAS_TARGET, OTHERS, SIN, TOTAL
from fastloss.plans import LossPlan

row_loss = lowered(objectives.row_loss)
D_M2, D_M3 = Constant(plans.D_M2), Constant(plans.D_M3)


@triton.jit(do_not_specialize=["batch", "mean"])
def loss_kernel(
    stats: tl.tensor,
    m1: Option,
    m2: Option,
    m3: Option,
    blend: Option,
    loss: tl.tensor,
    slopes: tl.tensor,
    batch: tl.tensor,
    smoothing: tl.tensor,
    mean: tl.tensor,
    MARGIN: tl.constexpr,
    OBJECTIVE: tl.constexpr,
    EASY_MARGIN: tl.constexpr,
    STRAIGHT_THROUGH: tl.constexpr,
    SMOOTH: tl.constexpr,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    lanes, field = tl.arange(0, ROWS).to(tl.int64), batch.to(tl.int64)
    counted = tl.zeros([ROWS], tl.float32)
    for start in range(0, batch, ROWS):
        counted += tl.load(stats + HAS_TARGET * field + start + lanes, start + lanes < batch, 0.0)
    share = tl.where(mean != 0, 1.0 / tl.maximum(tl.sum(counted), 1.0), 1.0)

    summed = tl.zeros([ROWS], tl.float32)
    for start in range(0, batch, ROWS):
        rows = start + lanes
        valid = rows < batch
        live = tl.load(stats + HAS_TARGET * field + rows, valid, 0.0) != 0.0
        value, d_others, d_total, d_cos, d_gain, d_bias, d_m2, d_m3 = row_loss(
            tl.load(stats + OTHERS * field + rows, valid, 0.0),
            tl.load(stats + TOTAL * field + rows, valid, 0.0),
            tl.load(stats + COS * field + rows, valid, 0.0),
            tl.load(stats + GAIN * field + rows, valid, 0.0),
            tl.load(stats + BIAS * field + rows, valid, 0.0),
            tl.load(stats + SIN * field + rows, valid, 1.0),
            tl.load(stats + COUNT * field + rows, valid, 1.0),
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
        value = tl.where(live, value, 0.0)
        summed += value
        if PER_ROW:
            tl.store(loss + rows, value, valid)
        tl.store(slopes + OTHERS * field + rows, tl.where(live, d_others * share, 0.0), valid)
        tl.store(slopes + TOTAL * field + rows, tl.where(live, d_total * share, 0.0), valid)
        tl.store(slopes + COS * field + rows, tl.where(live, d_cos * share, 0.0), valid)
        tl.store(slopes + GAIN * field + rows, tl.where(live, d_gain * share, 0.0), valid)
        tl.store(slopes + BIAS * field + rows, tl.where(live, d_bias * share, 0.0), valid)
        tl.store(slopes + D_M2 * field + rows, tl.where(live, d_m2 * share, 0.0), valid)
        tl.store(slopes + D_M3 * field + rows, tl.where(live, d_m3 * share, 0.0), valid)
        for constant in tl.static_range(SIN, BEST + 1):
            tl.store(slopes + constant * field + rows, tl.zeros([ROWS], tl.float32), valid)
    if not PER_ROW:
        tl.store(loss, tl.sum(summed) * share)


def loss_forward(plan: LossPlan, results: list[Tensor], rows: Tensor, *margins: Number) -> None:
    loss, slopes = results
    if not rows.shape[1]:
        loss.zero_()
        return
    loss_kernel[(1,)](
        *(rows.contiguous(), *map(option, margins), loss, slopes),
        *(rows.shape[1], plan.smoothing, int(plan.reduction == "mean"), named(plan.margin), named(plan.objective)),
        *(plan.easy_margin, plan.straight_through, plan.smoothing > 0, plan.reduction == "none"),
        ROWS=512,
        num_warps=8,
    )
