"""From row statistics to the loss."""

import torch
from torch import Tensor

from fastloss.core.checks import Number
from fastloss.core.plans import BIAS, COS, COUNT, D_M2, D_M3, D_NUMBERS, GAIN, HAS_TARGET, OTHERS, SIN, TOTAL, LossPlan
from fastloss.fallback.common import as_tensor
from fastloss.formulas import margins, objectives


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
    (loss, slopes), cos, target_slopes = results, rows[COS], []
    if plan.fused_target is not None:
        term, *target_slopes = plan.fused_target(cos, [as_tensor(number, rows) for number in numbers])
        cos = term + cos * 0.0  # a formula can hide a NaN
    slopes[SIN:D_M2] = 0.0
    values, slopes[OTHERS], slopes[TOTAL], slopes[COS], slopes[GAIN], slopes[BIAS], slopes[D_M2], slopes[D_M3] = (
        objectives.row_loss(
            others=rows[OTHERS],
            total=rows[TOTAL],
            cos=cos,
            gain=rows[GAIN],
            bias=rows[BIAS],
            sin=rows[SIN],
            count=rows[COUNT],
            m1=as_tensor(m1, rows),
            m2=as_tensor(m2, rows),
            m3=as_tensor(m3, rows),
            blend=as_tensor(blend, rows),
            smoothing=as_tensor(plan.smoothing, rows),
            margin=getattr(margins, plan.margin),
            objective=getattr(objectives, plan.objective),
            easy_margin=plan.easy_margin,
            straight_through=plan.straight_through,
            smooth=plan.smoothing > 0,
        )
    )
    for place, slope in enumerate(target_slopes[1:]):
        slopes[D_NUMBERS + place] = slopes[COS] * slope
    if target_slopes:
        slopes[COS] *= target_slopes[0]
    no_target = rows[HAS_TARGET] == 0
    values = torch.where(no_target, 0.0, values)
    slopes.masked_fill_(no_target, 0.0)
    if plan.reduction == "mean":
        count = rows[HAS_TARGET].sum().clamp_(min=1.0)
        values /= count
        slopes /= count
    loss.copy_(values if plan.reduction == "none" else values.sum())
