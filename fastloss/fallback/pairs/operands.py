"""The vectors that a pair loss compares: normalised, and for distances moved to a common origin."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core.plans import PairPlan, accumulator
from fastloss.fallback.common import divisors_of, zero_rows
from fastloss.formulas import xp
from fastloss.formulas.geometry import deficit


class Operands(NamedTuple):
    """A field that the measure does not use has no columns."""

    units: Tensor  # [N, D], normalised if the loss normalises; 0 in an ignored row
    divisors: Tensor  # [N, 1], what they were divided by; NaN if the row is not finite
    centered: Tensor  # for distances: the units less the origin...
    squares: Tensor  # ...their [N, 1] squared norms...
    deficits: Tensor  # ...and for the cosine distance, `deficit`

    def rows(self, span: slice) -> "Operands":
        return Operands._make(field[span] for field in self)


def allocate_operands(plan: PairPlan, rows: Tensor) -> Operands:
    (count, features), distance = rows.shape, plan.measure != "dot"

    def columns(width: int) -> Tensor:
        return rows.new_empty((count, width), dtype=accumulator(plan.product))

    return Operands(
        units=columns(features),
        divisors=columns(1),
        centered=columns(features if distance else 0),
        squares=columns(1 if distance else 0),
        deficits=columns(1 if plan.measure == "cosine" else 0),
    )


def normalize(plan: PairPlan, rows: Tensor, ignored: Tensor | None, *, out: Operands) -> None:
    rows = zero_rows(rows.to(out.units.dtype), ignored)
    out.divisors[:] = divisors_of(rows, plan.normalize)
    torch.div(rows, out.divisors, out=out.units)
    if plan.measure == "cosine":
        out.deficits[:] = deficit(xp.row_norm(rows))


def find_origin(plan: PairPlan, units: Tensor, ignored: Tensor | None) -> Tensor:
    """The mean, or where an outlier or a row of padding could move that far, the median of three rows."""
    if plan.normalize and ignored is None:
        return units.mean(0)
    three = units[:: -(-len(units) // 3)] if ignored is None else units[ignored.byte().argsort(stable=True)[:3]]
    first, second, third = (three[row % len(three)] for row in range(3))
    return third.clamp(torch.minimum(first, second), torch.maximum(first, second))


def move_to_origin(operands: Operands, origin: Tensor) -> None:
    torch.sub(operands.units, origin, out=operands.centered)
    operands.squares[:] = xp.row_dot(operands.centered, operands.centered)
