"""What every classification loss does once it has described its logits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss import settings
from fastloss.core import checks
from fastloss.core.checks import Labels, Number
from fastloss.core.head import HeadResult, HeadStats, Subset
from fastloss.core.plans import COS, HeadPlan, LossPlan
from fastloss.formulas.margins import no_margin
from fastloss.formulas.objectives import cross_entropy
from fastloss.ops.head import head_loss, head_rows, whole_head
from fastloss.ops.operators import needs_grad
from fastloss.ops.precision import product_dtype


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


Classes = Labels | Subset | None


def plan_head(
    x: Tensor, weight: Tensor, head: Head, subset: Subset, *, ignore_index: int, smooth: bool, stats: bool, matrix: bool
) -> HeadPlan:
    product = product_dtype(x, weight)
    return HeadPlan(
        backend=settings.backend_for(x, product),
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


def classify(
    x: Tensor,
    weight: Tensor,
    labels: Labels,
    head: Head,
    reduction: str,
    ignore_index: int,
    label_smoothing: float = 0.0,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    labels = checks.labels("labels", labels, x)
    checks.choice("reduction", reduction, checks.REDUCTIONS)
    ignore_index = checks.integer("ignore_index", ignore_index)
    smoothing = checks.constant("label_smoothing", label_smoothing, checks.FRACTION)
    stats = checks.flag("return_stats", return_stats)
    subset = checked_subset(classes, weight, labels, ignore_index)

    plan = plan_head(
        x, weight, head, subset, ignore_index=ignore_index, smooth=smoothing > 0, stats=stats, matrix=False
    )
    scale = 1.0 if head.scale is None else head.scale
    if subset.share is not None and isinstance(scale, Tensor) and plan.need_x:
        scale = subset.share(scale)
    inputs = (x, weight, head.bias, scale, labels, subset.ids)
    if subset.merge is None and head.psi is None:
        loss_plan = _plan_loss(head, plan.backend, reduction, smoothing)
        loss, *extras = whole_head(*inputs, head.m1, head.m2, head.m3, head.blend, loss_plan, plan)
        if not stats:
            return loss
        rows, predicted = extras
    else:
        rows, _, predicted = head_rows(*inputs, None, plan)
        if subset.merge is not None:
            rows, predicted = subset.merge(rows, predicted)
        loss = finish(rows, head, plan.backend, reduction, smoothing)
    return (loss, HeadStats(predicted, rows[COS].detach())) if stats else loss


def finish(rows: Tensor, head: Head, backend: str, reduction: str, smoothing: float = 0.0) -> Tensor:
    """Apply the margin and the objective to the row statistics."""
    if head.psi is not None:
        rows = torch.cat([rows[:COS], _custom_margin(rows[COS], head)[None], rows[COS + 1 :]])
    return head_loss(rows, head.m1, head.m2, head.m3, head.blend, _plan_loss(head, backend, reduction, smoothing))[0]


def _plan_loss(head: Head, backend: str, reduction: str, smoothing: float) -> LossPlan:
    built_in = head.psi is None
    return LossPlan(
        backend,
        head.margin.__name__,
        head.objective.__name__,
        head.easy_margin and built_in,
        head.straight_through and built_in,
        smoothing,
        reduction,
    )


def _custom_margin(cos: Tensor, head: Head) -> Tensor:
    assert head.psi is not None
    # Strictly inside (-1, 1), acos and sqrt(1 - c^2) have finite slopes.
    edge = 1 - torch.finfo(cos.dtype).eps
    inside = cos.detach().clamp(-edge, edge)
    through = cos - cos.detach()
    with torch.autocast("cpu" if cos.is_meta else cos.device.type, enabled=False):
        value = head.psi(inside if head.straight_through else inside + through)
    if not isinstance(value, Tensor) or value.shape != cos.shape:
        came = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"psi must return a tensor of shape {list(cos.shape)}, got {came}")
    value = value.to(cos.dtype) + (through if head.straight_through else through.detach())  # keeps a NaN
    return torch.where(cos > 0, value, cos) if head.easy_margin else value


def checked_subset(classes: Classes, weight: Tensor, labels: Tensor, ignore_index: int) -> Subset:
    return classes if isinstance(classes, Subset) else Subset(_checked_ids(classes, weight, labels, ignore_index))


def _checked_ids(classes: Labels | None, weight: Tensor, labels: Tensor, ignore_index: int) -> Tensor | None:
    if classes is None:
        return None
    ids, labels, count = checks.integers("classes", classes, weight).long(), labels.long(), weight.shape[0]
    if ids.dim() != 1 or not ids.shape[0]:
        raise ValueError(f"classes must have shape [S] with S >= 1, got {list(ids.shape)}")
    checks.label_range(labels, count, ignore_index)
    ordered = ids.sort().values
    checks.require((ordered >= -1) & (ordered < count), "classes must be rows of W, or -1 for padding")
    checks.require((ordered[1:] != ordered[:-1]) | (ordered[1:] < 0), "classes must not repeat a row of W")
    found = ordered[torch.searchsorted(ordered, labels.contiguous()).clamp(max=ids.shape[0] - 1)]
    checks.require((found == labels) | (labels == ignore_index), "classes must include every label of the batch")
    padding_last = torch.where(ordered < 0, count, ordered).sort().values
    return torch.where(padding_last < count, padding_last, -1)  # a failed device assert leaves no stray read
