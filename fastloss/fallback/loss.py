"""From row statistics to the loss."""

import torch
from torch import Tensor

from fastloss.checks import Number
from fastloss.fallback.primitives import as_tensor
from fastloss.formulas import FORMULAS
from fastloss.formulas.objectives import row_loss
from fastloss.plans import D_M2, HAS_TARGET, SIN, LossPlan


def loss_forward(plan: LossPlan, results: list[Tensor], rows: Tensor, *margins: Number) -> None:
    loss, slopes = results
    values = torch.stack(
        row_loss(
            *rows[:HAS_TARGET],
            *(as_tensor(value, rows) for value in (*margins, plan.smoothing)),
            FORMULAS[plan.margin],
            FORMULAS[plan.objective],
            plan.easy_margin,
            plan.straight_through,
            plan.smoothing > 0,
        )  # type: ignore[call-arg]
    )
    values.masked_fill_(rows[HAS_TARGET] == 0, 0.0)
    if plan.reduction == "mean":
        values /= rows[HAS_TARGET].sum().clamp_(min=1.0)
    loss.copy_(values[0] if plan.reduction == "none" else values[0].sum())
    torch.cat([values[1 : SIN + 1], torch.zeros_like(rows[SIN:D_M2]), values[SIN + 1 :]], out=slopes)


def reduce_terms(reduction: str, terms: Tensor, loss: Tensor, divisors: Tensor) -> None:
    """`terms` is [4, B]: each row's two parts of the loss, then what each part adds to its divisor."""
    parts, counts = terms.sum(1).view(2, 2).unbind()
    torch.clamp(counts, 1.0, None if reduction == "mean" else 1.0, out=divisors)
    torch.sum(terms[:2] if reduction == "none" else parts.div_(divisors), 0, out=loss)
