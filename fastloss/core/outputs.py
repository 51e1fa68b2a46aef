"""Empty outputs whose shapes do not depend on the back end."""

import torch
from torch import Tensor

from fastloss.core.plans import D_NUMBERS, FIELDS, CenterPlan, HeadPlan, LossPlan, PairPlan, accumulator


def class_count(weight: Tensor, classes: Tensor | None) -> int:
    return (weight if classes is None else classes).shape[0]


def sub_centers(weight: Tensor) -> int:
    return weight.shape[1] if weight.ndim == 3 else 1


def with_centers(weight: Tensor) -> Tensor:
    """A [C, K, D] view."""
    return weight if weight.dim() == 3 else weight[:, None]


def head_results(plan: HeadPlan, x: Tensor, weight: Tensor) -> list[Tensor]:
    """The row statistics, the predicted classes and the matrix of logits."""
    batch, exact = x.shape[0], accumulator(plan.product)
    return [
        x.new_empty((FIELDS + plan.number_slopes, batch), dtype=exact),
        x.new_empty(batch if plan.stats else 0, dtype=torch.int64),
        x.new_empty((batch, weight.shape[0] if plan.matrix else 0), dtype=exact),
    ]


def allocate_head_targets(plan: HeadPlan, x: Tensor, *_: Tensor) -> list[Tensor]:
    """The row statistics, of which only the targets' are found."""
    return [x.new_empty((FIELDS, x.shape[0]), dtype=accumulator(plan.product))]


def allocate_head_backward(
    plan: HeadPlan, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None, *_: Tensor | None
) -> list[Tensor]:
    """Gradients of x, weight and bias, and each row's share of the scale's."""

    def gradient(parameter: Tensor | None, needed: bool) -> Tensor:
        if parameter is None or not needed:
            return x.new_empty(0)
        if plan.compact:
            return parameter.new_empty((class_count(weight, classes), *parameter.shape[1:]))
        return torch.empty_like(parameter)  # its own layout, or autograd would copy it

    rows = x.shape[0] if plan.need_x else 0
    return [
        x.new_empty((rows, x.shape[1])),
        gradient(weight, plan.need_weight),
        gradient(bias, plan.need_bias),
        x.new_empty(rows, dtype=accumulator(plan.product)),
    ]


def reduced(reduction: str, like: Tensor, batch: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((batch,) if reduction == "none" else (), dtype=dtype)


def allocate_loss_forward(plan: LossPlan, rows: Tensor, *_: object) -> list[Tensor]:
    """The loss, and its slope in each row statistic, additive margin and learned number."""
    batch = rows.shape[1]
    return [reduced(plan.reduction, rows, batch), rows.new_empty((D_NUMBERS + plan.learned, batch))]


def allocate_center_forward(plan: CenterPlan, x: Tensor, centers: Tensor, _: Tensor) -> list[Tensor]:
    """The loss, each row's offset from its center, its class (or IGNORED) and the loss's divisors."""
    exact = accumulator(torch.promote_types(x.dtype, centers.dtype))
    return [
        reduced(plan.reduction, x, x.shape[0], exact),
        x.new_empty(x.shape, dtype=exact),
        x.new_empty(x.shape[0], dtype=torch.int64),
        x.new_empty(2, dtype=exact),
    ]


def allocate_center_backward(plan: CenterPlan, values: Tensor, target: Tensor, centers: Tensor) -> list[Tensor]:
    return [torch.empty_like(centers)]


def pair_results(plan: PairPlan, x: Tensor) -> list[Tensor]:
    """The loss, each anchor's terms and its triplets of each kind, the divisors, and a copy of the numbers."""
    batch, exact = x.shape[0], accumulator(plan.product)
    return [
        reduced(plan.reduction, x, batch, exact),
        x.new_empty((4, batch), dtype=exact),
        x.new_empty((3, batch if plan.stats else 0), dtype=torch.int64),
        x.new_empty(2, dtype=exact),
        x.new_empty(4, dtype=exact),
    ]


def allocate_pair_backward(plan: PairPlan, x: Tensor, refs: Tensor | None, *_: Tensor | None) -> list[Tensor]:
    """Gradients of x, of `refs`, which is given only if it needs one, and of the learned rows of the table."""
    return [
        torch.empty_like(x) if plan.need_x else x.new_empty(0),
        x.new_empty(0) if refs is None else torch.empty_like(refs),
        x.new_empty((plan.learned, x.shape[0]), dtype=accumulator(plan.product)),
    ]
