"""From row statistics to the loss."""

import torch
from torch import Tensor

from fastloss.core.checks import Number
from fastloss.core.plans import BIAS, COS, COUNT, D_M2, D_M3, GAIN, HAS_TARGET, OTHERS, SIN, TOTAL, LossPlan
from fastloss.fallback.common import as_tensor
from fastloss.formulas import margins, objectives


def loss_forward(
    plan: LossPlan, results: list[Tensor], rows: Tensor, m1: Number, m2: Number, m3: Number, blend: Number
) -> None:
    loss, slopes = results
    slopes[SIN:D_M2] = 0.0
    values, slopes[OTHERS], slopes[TOTAL], slopes[COS], slopes[GAIN], slopes[BIAS], slopes[D_M2], slopes[D_M3] = (
        objectives.row_loss(
            others=rows[OTHERS],
            total=rows[TOTAL],
            cos=rows[COS],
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
    no_target = rows[HAS_TARGET] == 0
    values = torch.where(no_target, 0.0, values)
    slopes.masked_fill_(no_target, 0.0)
    if plan.reduction == "mean":
        count = rows[HAS_TARGET].sum().clamp_(min=1.0)
        values /= count
        slopes /= count
    loss.copy_(values if plan.reduction == "none" else values.sum())
