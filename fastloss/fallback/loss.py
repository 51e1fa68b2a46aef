"""From row statistics to the loss."""

from torch import Tensor

from fastloss.checks import Number
from fastloss.fallback import arrays as xp
from fastloss.fallback.primitives import marked
from fastloss.formulas import FORMULAS
from fastloss.formulas.objectives import row_loss
from fastloss.plans import BIAS, COS, D_M2, D_M3, GAIN, HAS_TARGET, OTHERS, SIN, TOTAL, LossPlan


def loss_forward(plan: LossPlan, results: list[Tensor], statistics: Tensor, *margins: Number) -> None:
    numpy = False
    loss, slopes, rows = xp.shared(results[0], numpy), xp.shared(results[1], numpy), xp.shared(statistics, numpy)
    slopes[SIN:D_M2] = 0.0
    values, slopes[OTHERS], slopes[TOTAL], slopes[COS], slopes[GAIN], slopes[BIAS], slopes[D_M2], slopes[D_M3] = (
        row_loss(
            *rows[:HAS_TARGET],
            *[xp.number(value, rows) for value in (*margins, plan.smoothing)],
            FORMULAS[plan.margin],
            FORMULAS[plan.objective],
            plan.easy_margin,
            plan.straight_through,
            plan.smoothing > 0,
        )  # type: ignore[call-arg]
    )
    count = max(rows.shape[1], 1)
    if (absent := marked(rows[HAS_TARGET] == 0)) is not None:
        values, count = xp.where(absent, 0.0, values), xp.maximum(rows[HAS_TARGET].sum(), 1.0)
        xp.fill(slopes, absent, 0.0)
    if plan.reduction == "mean":
        values = values / count
        slopes /= count
    loss[...] = values if plan.reduction == "none" else values.sum()
