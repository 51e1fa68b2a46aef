"""Embeddings against class weights, in two differentiable steps.

`head_rows` reduces the B x C logits to a few numbers a row, and `head_loss` turns those into the
loss. Whatever touches only the rows (a user's margin, the exchange between ranks) goes between them.
Where nothing does, `whole_head` takes both steps as one node of the graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastloss import _compat
from fastloss.core.checks import Number
from fastloss.core.plans import D_M2, D_M3, FIELDS, HeadPlan, LossPlan
from fastloss.ops.deferred import DeferredGradient, Layout, Work, head_backward, may_be_fused, taker
from fastloss.ops.operators import entry, operator, saved_tensors, sparse_rows

_head_forward = operator("head_forward", HeadPlan)
_loss_forward = operator("loss_forward", LossPlan)

Gradients = tuple[Tensor | None, ...]


def _row_gradients(ctx: Any, saved: tuple[Tensor, ...], d_rows: Tensor | None, d_matrix: Tensor | None) -> Gradients:
    """Of x, the weight, the bias and the scale, which are the Function's first inputs."""
    (x, weight, bias, classes, *rest), plan, needs = saved, ctx.plan, ctx.needs_input_grad
    if not any(needs[:4]) or (d_matrix if plan.matrix else d_rows) is None:
        return None, None, None, None
    if plan.need_weight and not plan.matrix and not torch.compiler.is_compiling() and DeferredGradient.any_exists:
        layout = Layout(weight.shape, ctx.weight_strides)
        if deferred := taker(ctx.next_functions[1][0], layout):
            deferred.add(Work(plan, x=x, bias=bias, classes=classes, d_rows=d_rows, saved=tuple(rest)), layout)
            plan = plan._replace(need_weight=False)
            if not plan.keeps:
                return None, None, None, None
    dx, d_weight, d_bias, d_scale = head_backward(plan, x, weight, bias, classes, d_rows, d_matrix, *rest)
    if plan.compact and plan.need_weight:
        d_weight = sparse_rows(classes, d_weight, weight)
    if plan.compact and needs[2]:
        d_bias = sparse_rows(classes, d_bias, bias)
    return (
        dx if needs[0] else None,
        d_weight if plan.need_weight else None,
        d_bias if needs[2] else None,
        d_scale.sum() if needs[3] else None,
    )


def _per_row(*margins: Number) -> list[bool]:
    return [isinstance(margin, Tensor) and margin.dim() == 1 for margin in margins]


def _margin_gradients(ctx: Any, gradient: Tensor, needs: tuple[bool, ...]) -> Gradients:
    """Of m1, m2, m3 and the blend."""
    d_m2, d_m3 = (
        (gradient[field] if per_row else gradient[field].sum()) if needed else None
        for field, per_row, needed in zip((D_M2, D_M3), ctx.per_row, needs[1:3], strict=True)
    )
    return None, d_m2, d_m3, None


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
        table: Tensor | None,
        plan: HeadPlan,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, predicted, matrix, *saved = _head_forward(plan, x, weight, bias, classes, labels, scale, table)
        ctx.plan, ctx.weight_strides = plan, weight.stride()  # a saved tensor may come back with others
        ctx.save_for_backward(x, weight, bias, classes, *saved)
        ctx.mark_non_differentiable(predicted)
        ctx.set_materialize_grads(False)
        return rows, matrix, predicted

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor | None, d_matrix: Tensor | None, _: None) -> Gradients:
        return *_row_gradients(ctx, saved_tensors(ctx), d_rows, d_matrix), None, None, None, None


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, m1: Number, m2: Number, m3: Number, blend: Number, plan: LossPlan
    ) -> tuple[Tensor]:
        loss, slopes = _loss_forward(plan, rows, m1, m2, m3, blend)
        ctx.plan, ctx.per_row = plan, _per_row(m2, m3)
        ctx.save_for_backward(slopes)
        return (loss,)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        gradient = saved_tensors(ctx)[0] * upstream
        return gradient[:FIELDS], *_margin_gradients(ctx, gradient, ctx.needs_input_grad[1:]), None


class _WholeHead(torch.autograd.Function):
    """Returns the loss, and with `plan.stats` the row statistics and the predicted classes."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Number,
        labels: Tensor,
        classes: Tensor | None,
        m1: Number,
        m2: Number,
        m3: Number,
        blend: Number,
        loss_plan: LossPlan,
        plan: HeadPlan,
    ) -> tuple[Tensor, ...]:
        rows, predicted, _, *saved = _head_forward(plan, x, weight, bias, classes, labels, scale, None)
        loss, slopes = _loss_forward(loss_plan, rows, m1, m2, m3, blend)
        ctx.plan, ctx.per_row, ctx.weight_strides = plan, _per_row(m2, m3), weight.stride()
        ctx.save_for_backward(slopes, x, weight, bias, classes, *saved)
        if not plan.stats:
            return (loss,)
        ctx.mark_non_differentiable(rows, predicted)
        ctx.set_materialize_grads(False)
        return loss, rows, predicted

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Gradients:
        saved = saved_tensors(ctx)
        if upstream is None:
            return (None,) * 12
        gradient = saved[0] * upstream
        margins = _margin_gradients(ctx, gradient, ctx.needs_input_grad[6:])
        return *_row_gradients(ctx, saved[1:], gradient, None), None, None, *margins, None, None


def _head_entry(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """A compiled graph cannot leave work for the optimizer, so a fused weight's head runs between two graphs."""
    traced = entry(function)

    @_compat.disable_compile
    def untraced(*arguments: Any) -> Any:
        return function.apply(*arguments)

    def call(x: Tensor, weight: Tensor, *arguments: Any) -> Any:
        fused = torch.compiler.is_compiling() and arguments[-1].need_weight and may_be_fused(weight)
        return (untraced if fused else traced)(x, weight, *arguments)

    return call


head_rows = _head_entry(_HeadRows)
head_loss = entry(_HeadLoss)
whole_head = _head_entry(_WholeHead)
