"""A head's logits, reduced to a few differentiable numbers a row, over all ranks' classes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss import settings
from fastloss._compat import replaced
from fastloss.core.checks import Number
from fastloss.core.head import Subset
from fastloss.core.plans import GAIN, OTHERS, TOTAL, HeadPlan
from fastloss.formulas.margins import no_margin
from fastloss.formulas.objectives import cross_entropy
from fastloss.formulas.tracing import Formula, Pool
from fastloss.losses.hardest import hardest_classes
from fastloss.ops.head import head_rows
from fastloss.ops.operators import learned_first, needs_grad
from fastloss.ops.precision import product_dtype


class Hardest(NamedTuple):
    """Each row's `k` most similar other classes take this `formula` instead. Ties go to the lower id."""

    k: int
    formula: Formula


class Terms(NamedTuple):
    """Formulas that turn a head's cosines into its terms."""

    others: Pool
    numbers: dict[str, Number]  # of all the formulas
    hardest: Hardest | None = None
    target: Formula | None = None  # in place of the head's margin and scale

    def planned(self) -> tuple[str, int, list[Number]]:
        """The numbers' names, how many are learned, and their values. A kernel takes no empty tuple."""
        numbers, learned = learned_first(self.numbers or {"_": 0.0})
        return " ".join(list(numbers)), learned, list(numbers.values())


class Head(NamedTuple):
    """The logits of a classification loss."""

    scale: Number | None  # None leaves x unnormalised
    normalize_weight: bool = True
    bias: Tensor | None = None
    margin: Callable = no_margin
    m1: Number = 1.0
    m2: Number = 0.0
    m3: Number = 0.0
    blend: Number = 0.0
    psi: Callable[[Tensor], Tensor] | None = None
    easy_margin: bool = False
    straight_through: bool = False
    filter_above: float = math.inf
    objective: Callable = cross_entropy
    terms: Terms | None = None
    steep: bool = False  # its logits would magnify the rounding of bfloat16 too much


def plan_head(
    x: Tensor, weight: Tensor, head: Head, subset: Subset, *, ignore_index: int, smooth: bool, stats: bool, matrix: bool
) -> HeadPlan:
    product = product_dtype(x, weight)
    backend = settings.backend_for(x, product)
    if head.steep and backend == "triton" and product == torch.bfloat16:
        product = torch.float16  # as fast, with three more bits; the other back end has those already
    plan = HeadPlan(
        backend=backend,
        product=product,
        workspace=settings.workspace_limit(weight),
        normalize_x=head.scale is not None,
        normalize_weight=head.normalize_weight,
        true_norms=head.margin is not no_margin,
        ignore_index=ignore_index,
        first_class=subset.first_class,
        num_classes=weight.shape[0] if subset.num_classes is None else subset.num_classes,
        sharded=subset.merge is not None,
        smooth=smooth,
        stats=stats,
        filter_above=head.filter_above,
        compact=subset.sparse_grad,
        matrix=matrix,
        need_x=needs_grad(x) or needs_grad(head.scale),
        need_weight=needs_grad(weight),
        need_bias=needs_grad(head.bias),
    )
    if (terms := head.terms) is None:
        return plan
    names, learned, _ = terms.planned()
    hard_k, hard_formula = terms.hardest or (0, None)
    return replaced(
        plan,
        formula=terms.others.formula,
        summed=terms.others.reduction == "sum",
        numbers=names,
        learned=learned,
        hard_formula=hard_formula,
        hard_k=hard_k,
    )


def row_statistics(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    head: Head,
    subset: Subset,
    plan: HeadPlan,
    *,
    class_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The [FIELDS, B] statistics and the predicted classes.

    `class_weights` weigh TOTAL. There is one for each class in use, and none is above 1.
    """

    def shared(value: Number) -> Number:
        return subset.share(value) if subset.share is not None and needs_grad(value) else value  # type: ignore[arg-type]

    numbers = [] if head.terms is None else [shared(number) for number in head.terms.planned()[2]]
    hard = hardest_classes(x, weight, labels, subset, k=plan.hard_k, product=plan.product) if plan.hard_k else None
    # A formula takes the cosines, so then the scale reaches only the target.
    scale = 1.0 if head.scale is None or head.terms is not None else shared(head.scale)
    plan = replaced(plan, weighted=class_weights is not None)
    rows, _, predicted = head_rows(x, weight, head.bias, scale, plan, labels, subset.ids, hard, class_weights, *numbers)

    if subset.merge is not None and plan.summed:  # ranks merge OTHERS as a log-sum-exp, and TOTAL as a sum
        rows, predicted = subset.merge(with_field(rows, TOTAL, rows[OTHERS]), predicted)
        rows = with_field(rows, OTHERS, rows[TOTAL])
    elif subset.merge is not None:
        rows, predicted = subset.merge(rows, predicted)
    if head.terms is not None and (isinstance(head.scale, Tensor) or head.scale != 1):
        rows = with_field(rows, GAIN, rows[GAIN] * head.scale)
    return rows, predicted


def with_field(rows: Tensor, field: int, values: Tensor) -> Tensor:
    return torch.cat([rows[:field], values[None], rows[field + 1 :]])
