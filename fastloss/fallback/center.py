"""Center loss."""

import torch
from torch import Tensor

from fastloss import checks
from fastloss.fallback import arrays as xp
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.primitives import add_rows, marked
from fastloss.plans import IGNORED, CenterPlan


def center_forward(plan: CenterPlan, results: list[Tensor], x: Tensor, centers: Tensor, labels: Tensor) -> None:
    loss, offsets, target, divisors = results
    numpy = False
    ids = xp.shared(target.copy_(labels), numpy)
    checks.label_range(ids, centers.shape[0], plan.ignore_index)
    ignored, count = marked(ids == plan.ignore_index), max(x.shape[0], 1)
    own = centers.index_select(0, target if ignored is None else target.clamp(0, centers.shape[0] - 1))
    torch.sub(x.to(offsets.dtype), own, out=offsets)
    if ignored is not None:
        xp.fill(ids, ignored, IGNORED)
        xp.fill(xp.shared(offsets, numpy), ignored[:, None], 0.0)
        count = xp.maximum((~ignored).sum(), 1)
    count = count if plan.reduction == "mean" else 1
    lengths = xp.shared(xp.row_norm(offsets), numpy)[:, 0]
    terms = lengths * (lengths * 0.5) + lengths * 0.0  # 0 * inf makes an infinite embedding NaN, as in every loss
    xp.shared(loss, numpy)[...] = terms if plan.reduction == "none" else terms.sum() / count
    xp.shared(divisors, numpy)[:] = count


def center_backward(plan: CenterPlan, results: list[Tensor], values: Tensor, target: Tensor, _: Tensor) -> None:
    add_rows(on_huge_pages(results[0]).zero_(), target.clamp(min=0), values)
