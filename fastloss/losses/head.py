"""What every classification loss does once it has described its logits."""

import torch
from torch import Tensor

from fastloss._compat import replaced
from fastloss.core import checks
from fastloss.core.checks import Labels, Number
from fastloss.core.head import HeadResult, HeadStats, Subset
from fastloss.core.plans import COS, LossPlan, accumulator
from fastloss.formulas.objectives import target_logit
from fastloss.losses.class_weights import ClassWeights, checked_weights
from fastloss.losses.rows import Head, plan_head, row_statistics, with_field
from fastloss.ops.head import head_loss, whole_head

Classes = Labels | Subset | None


def classify(
    x: Tensor,
    weight: Tensor,
    labels: Labels,
    head: Head,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    labels = checks.labels("labels", labels, x)
    checks.choice("reduction", reduction, checks.REDUCTIONS)
    ignore_index = checks.integer("ignore_index", ignore_index)
    smoothing = checks.constant("label_smoothing", label_smoothing, checks.FRACTION)
    stats, smooth = checks.flag("return_stats", return_stats), smoothing > 0
    subset = checked_subset(classes, weight, labels, ignore_index)

    plan = plan_head(x, weight, head, subset, ignore_index=ignore_index, smooth=smooth, stats=stats, matrix=False)
    if class_weight is not None:
        weights = checked_weights(class_weight, weight, labels, subset, dtype=accumulator(plan.product), smooth=smooth)
        rows, predicted = row_statistics(x, weight, labels, head, subset, plan, class_weights=weights.relative)
        loss = _finish_weighted(rows, head, plan.backend, reduction, smoothing, weights)
    elif subset.merge is None and head.psi is None and not plan.hard_k:
        scale, last_step = (
            1.0 if head.scale is None else head.scale,
            _last_step(head, plan.backend, reduction, smoothing),
        )
        loss, *extras = whole_head(x, weight, head.bias, scale, plan, labels, subset.ids, *last_step)
        if not stats:
            return loss
        rows, predicted = extras
    else:
        rows, predicted = row_statistics(x, weight, labels, head, subset, plan)
        loss = finish(rows, head, plan.backend, reduction, smoothing)
    return (loss, HeadStats(predicted, rows[COS].detach())) if stats else loss


def finish(rows: Tensor, head: Head, backend: str, reduction: str, smoothing: float = 0.0) -> Tensor:
    """Apply the margin and the objective to the row statistics."""
    return _fused_finish(_with_psi(rows, head), head, backend, reduction, smoothing)


def _fused_finish(rows: Tensor, head: Head, backend: str, reduction: str, smoothing: float = 0.0) -> Tensor:
    return head_loss(rows, *_last_step(head, backend, reduction, smoothing))[0]


def _finish_weighted(
    rows: Tensor, head: Head, backend: str, reduction: str, smoothing: float, weights: ClassWeights
) -> Tensor:
    rows = _with_psi(rows, head)
    target = _fused_finish(rows, replaced(head, objective=target_logit), backend, "none") if smoothing else None
    losses = weights.losses(rows, _fused_finish(rows, head, backend, "none"), target, smoothing)
    if reduction == "none":
        return losses
    return losses.sum() / weights.divisor(rows) if reduction == "mean" else losses.sum()


def _last_step(head: Head, backend: str, reduction: str, smoothing: float) -> tuple[LossPlan | Number, ...]:
    """What `head_loss` takes beside the row statistics."""
    built_in, margins = head.psi is None, (head.m1, head.m2, head.m3, head.blend)
    plan = LossPlan(
        backend=backend,
        margin=head.margin.__name__,
        objective=head.objective.__name__,
        easy_margin=head.easy_margin and built_in,
        straight_through=head.straight_through and built_in,
        smoothing=smoothing,
        reduction=reduction,
    )
    if head.terms is None or head.terms.target is None:
        return plan, *margins
    names, learned, numbers = head.terms.planned()
    return replaced(plan, target=head.terms.target, numbers=names, learned=learned), *margins, *numbers


def _with_psi(rows: Tensor, head: Head) -> Tensor:
    return rows if head.psi is None else with_field(rows, COS, _custom_margin(rows[COS], head))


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
