"""Center loss: each embedding against its own class's row alone."""

from typing import Any

import torch
from torch import Tensor

from fastloss.core.plans import CenterPlan
from fastloss.ops.operators import entry, operator, saved_tensors, sparse_rows

_center_forward = operator("center_forward", CenterPlan)
_center_backward = operator("center_backward", CenterPlan)


class _Center(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, centers: Tensor, labels: Tensor, plan: CenterPlan, sparse: bool) -> Tensor:
        loss, offsets, target, divisors = _center_forward(plan, x, centers, labels)
        ctx.plan, ctx.sparse = plan, sparse
        # Frozen centers may be moved by the paper's rule before the backward pass.
        ctx.save_for_backward(offsets, target, divisors, centers if ctx.needs_input_grad[1] else None)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        offsets, target, divisors, centers = saved_tensors(ctx)
        dx = offsets * torch.where(target >= 0, upstream / divisors[0], 0.0)[:, None]
        d_centers = None
        if ctx.needs_input_grad[1] and ctx.sparse:
            live = target >= 0
            classes, slots = target[live].unique(return_inverse=True)
            like = centers.new_empty((len(classes), centers.shape[1]))
            values = _center_backward(ctx.plan, -dx[live], slots, like)[0]
            d_centers = sparse_rows(classes, values, centers)
        elif ctx.needs_input_grad[1]:
            d_centers = _center_backward(ctx.plan, -dx, target, centers)[0]
        return dx if ctx.needs_input_grad[0] else None, d_centers, None, None, None


center_loss = entry(_Center)


def moved_centers(x: Tensor, centers: Tensor, labels: Tensor, plan: CenterPlan, rate: float) -> tuple[Tensor, Tensor]:
    """The paper's update, as B classes and their new centers. A repeated class repeats its center."""
    _, offsets, target, _ = _center_forward(plan, x, centers, labels)
    counted = (target >= 0) & offsets.isfinite().all(1)  # one overflowing step must not ruin a center
    classes = target.clamp(min=0)
    slots = torch.searchsorted(classes.sort().values, classes)
    terms = torch.where(counted[:, None], torch.nn.functional.pad(offsets, (0, 1), value=1.0), 0.0)
    sums = _center_backward(plan, terms, slots, terms)[0][slots]
    return classes, (centers[classes] + rate * sums[:, :-1] / (1 + sums[:, -1:])).to(centers.dtype)
