"""Center loss."""

import torch
from torch import Tensor

from fastloss import checks, pages
from fastloss.fallback.loss import reduce_terms
from fastloss.fallback.primitives import add_rows
from fastloss.plans import IGNORED, CenterPlan


def center_forward(plan: CenterPlan, results: list[Tensor], x: Tensor, centers: Tensor, labels: Tensor) -> None:
    loss, offsets, target, divisors = results
    labels = labels.long()
    checks.label_range(labels, len(centers), plan.ignore_index)
    live = labels != plan.ignore_index
    target[:] = labels.masked_fill(~live, IGNORED)
    own = centers.index_select(0, target.clamp(0, len(centers) - 1))
    torch.sub(x.to(offsets.dtype), own, out=offsets).masked_fill_(~live[:, None], 0.0)
    squares = offsets.square().sum(1)
    # 0 * inf makes an infinite embedding NaN, as in every other loss.
    reduce_terms(plan.reduction, torch.stack([squares * 0.5, squares * 0.0, live, live]), loss, divisors)


def center_backward(plan: CenterPlan, results: list[Tensor], values: Tensor, target: Tensor, _: Tensor) -> None:
    add_rows(pages.warm(results[0]).zero_(), target.clamp(min=0), values)
