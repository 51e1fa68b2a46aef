"""Embeddings against class weights, in two differentiable steps.

`head_rows` reduces the B x C logits to a few numbers a row, and `head_loss` turns those into the
loss. Whatever touches only the rows (a user's margin, the exchange between ranks) goes between them.
"""

from typing import Any

import torch
from torch import Tensor

from fastloss.checks import Number
from fastloss.engine.operators import entry, operator, saved_tensors, sparse_rows
from fastloss.plans import D_M2, D_M3, FIELDS, HeadPlan, LossPlan

_head_forward = operator("head_forward", HeadPlan)
_head_backward = operator("head_backward", HeadPlan)
_loss_forward = operator("loss_forward", LossPlan)


class _HeadRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Number,
        labels: Tensor | None,
        classes: Tensor | None,
        plan: HeadPlan,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, predicted, matrix, *saved = _head_forward(plan, x, weight, bias, classes, labels, scale)
        ctx.plan = plan
        ctx.scale_dtype = scale.dtype if isinstance(scale, Tensor) else None
        ctx.save_for_backward(x, weight, bias, classes, *saved)
        ctx.mark_non_differentiable(predicted)
        ctx.set_materialize_grads(False)
        return rows, predicted, matrix

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor | None, _: None, d_matrix: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, classes, *saved = saved_tensors(ctx)
        plan, needs = ctx.plan, ctx.needs_input_grad
        if (d_matrix if plan.matrix else d_rows) is None:
            return (None,) * 7
        dx, d_weight, d_bias, d_scale = _head_backward(plan, x, weight, bias, classes, d_rows, d_matrix, *saved)
        if plan.compact and needs[1]:
            d_weight = sparse_rows(classes, d_weight, weight)
        if plan.compact and needs[2]:
            d_bias = sparse_rows(classes, d_bias, bias)
        return (
            dx if needs[0] else None,
            d_weight if needs[1] else None,
            d_bias if needs[2] else None,
            d_scale.sum().to(ctx.scale_dtype) if needs[3] else None,
            None,
            None,
            None,
        )


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, m1: Number, m2: Number, m3: Number, blend: Number, plan: LossPlan) -> Tensor:
        loss, slopes = _loss_forward(plan, rows, m1, m2, m3, blend)
        ctx.plan = plan
        ctx.per_row = [isinstance(margin, Tensor) and margin.dim() == 1 for margin in (m2, m3)]
        ctx.save_for_backward(slopes)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = saved_tensors(ctx)[0] * upstream
        d_m2, d_m3 = (
            (gradient[field] if per_row else gradient[field].sum()) if needed else None
            for field, per_row, needed in zip((D_M2, D_M3), ctx.per_row, ctx.needs_input_grad[2:4], strict=True)
        )
        return gradient[:FIELDS], None, d_m2, d_m3, None, None


head_rows = entry(_HeadRows)
head_loss = entry(_HeadLoss)
