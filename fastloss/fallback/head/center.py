"""Center loss."""

import torch
from torch import Tensor

from fastloss.core import checks
from fastloss.core.plans import IGNORED, CenterPlan
from fastloss.fallback.common import add_rows, mask_or_none
from fastloss.fallback.cpu import on_huge_pages


def center_forward(plan: CenterPlan, results: list[Tensor], x: Tensor, centers: Tensor, labels: Tensor) -> None:
    loss, offsets, target, divisors = results
    checks.label_range(target.copy_(labels), len(centers), plan.ignore_index)
    ignored = target == plan.ignore_index
    torch.sub(x.to(offsets.dtype), centers.index_select(0, target.clamp(0, len(centers) - 1)), out=offsets)
    if mask_or_none(ignored) is not None:
        target.masked_fill_(ignored, IGNORED)
        offsets.masked_fill_(ignored[:, None], 0.0)
    divisors[:] = (~ignored).sum().clamp_(min=1) if plan.reduction == "mean" else 1
    lengths = torch.linalg.vector_norm(offsets, dim=1)
    terms = lengths * (lengths * 0.5) + lengths * 0.0  # 0 * inf makes an infinite embedding NaN, as in every loss
    loss.copy_(terms if plan.reduction == "none" else terms.sum() / divisors[0])


def center_backward(plan: CenterPlan, results: list[Tensor], values: Tensor, target: Tensor, _: Tensor) -> None:
    (d_centers,) = results
    add_rows(on_huge_pages(d_centers).zero_(), target.clamp(min=0), values)
