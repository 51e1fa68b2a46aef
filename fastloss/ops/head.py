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
from fastloss.core.plans import D_M2, D_M3, D_NUMBERS, FIELDS, OTHERS, TOTAL, HeadPlan, LossPlan
from fastloss.ops.deferred import DeferredGradient, Layout, Work, head_backward, may_be_fused, taker
from fastloss.ops.operators import entry, operator, saved_tensors, sparse_rows

_head_forward = operator("head_forward", HeadPlan)
_loss_forward = operator("loss_forward", LossPlan)
head_targets = operator("head_targets", HeadPlan)

Gradients = tuple[Tensor | None, ...]


@_compat.disable_compile  # a compiled function that calls `backward` would trace this too
def _deferred(ctx: Any, work: Work, layout: Layout) -> bool:
    """Whether an optimizer took the weight's gradient."""
    if deferred := taker(ctx.next_functions[1][0], layout):
        deferred.add(work, layout)
    return deferred is not None


def _row_gradients(ctx: Any, saved: tuple[Tensor, ...], d_rows: Tensor | None, d_matrix: Tensor | None) -> Gradients:
    """Of x, the weight, the bias and the scale, which are the Function's first inputs."""
    (x, weight, bias, classes, *rest), plan, needs = saved, ctx.plan, ctx.needs_input_grad
    if not any(needs[:4]) or (d_matrix if plan.matrix else d_rows) is None:
        return None, None, None, None
    if plan.need_weight and not plan.matrix and ctx.untraced and d_rows is not None and DeferredGradient.any_exists:
        work = Work(plan, x=x, bias=bias, classes=classes, d_rows=d_rows, saved=tuple(rest))
        if _deferred(ctx, work, Layout(weight.shape, ctx.weight_strides)):
            plan = _compat.replaced(plan, need_weight=False)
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


def _per_row(*values: Number) -> list[bool]:
    return [isinstance(value, Tensor) and value.dim() == 1 for value in values]


def _margin_gradients(ctx: Any, gradient: Tensor, needs: tuple[bool, ...]) -> Gradients:
    """Of m1, m2, m3 and the blend."""
    d_m2, d_m3 = (
        (gradient[field] if per_row else gradient[field].sum()) if needed else None
        for field, per_row, needed in zip((D_M2, D_M3), ctx.per_row, needs[1:3], strict=True)
    )
    return None, d_m2, d_m3, None


def _through_others(plan: HeadPlan, d_rows: Tensor, slopes: Tensor) -> Tensor:
    """[L, B]: each row's gradient of each learned number, from the slopes that followed the row statistics."""
    shares = d_rows[OTHERS] * slopes[: plan.learned]
    return shares + d_rows[TOTAL] * slopes[plan.learned :] if plan.smooth else shares


def _number_gradients(ctx: Any, shares: Tensor | None) -> Gradients:
    """Of a formula's numbers, which are the Function's last inputs. The learned ones come first."""
    learned = 0 if shares is None else ctx.plan.learned
    return tuple(
        None if shares is None or place >= learned else shares[place] if per_row else shares[place].sum()
        for place, per_row in enumerate(ctx.numbers_per_row)
    )


class _HeadRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Number,
        plan: HeadPlan,
        labels: Tensor | None,
        classes: Tensor | None,
        hard: Tensor | None,
        class_weights: Tensor | None,
        *numbers: Number,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`hard` is [k, B] places among the classes in use, or -1. `class_weights` are those classes', up to 1."""
        rows, predicted, matrix, *saved = _head_forward(
            plan, x, weight, bias, classes, labels, scale, hard, class_weights, *numbers
        )
        ctx.plan, ctx.weight_strides = plan, weight.stride()  # a saved tensor may come back with others
        ctx.untraced = not torch.compiler.is_compiling()
        ctx.numbers_per_row = _per_row(*numbers)
        ctx.save_for_backward(rows[FIELDS:] if plan.learned else None, x, weight, bias, classes, *saved)
        ctx.mark_non_differentiable(predicted)
        ctx.set_materialize_grads(False)
        return rows[:FIELDS].clone() if plan.learned else rows, matrix, predicted

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor | None, d_matrix: Tensor | None, _: None) -> Gradients:
        saved = saved_tensors(ctx)
        shares = _through_others(ctx.plan, d_rows, saved[0]) if ctx.plan.learned and d_rows is not None else None
        return *_row_gradients(ctx, saved[1:], d_rows, d_matrix), *[None] * 5, *_number_gradients(ctx, shares)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, plan: LossPlan, m1: Number, m2: Number, m3: Number, blend: Number, *numbers: Number
    ) -> tuple[Tensor]:
        loss, slopes = _loss_forward(plan, rows, m1, m2, m3, blend, *numbers)
        ctx.plan, ctx.per_row, ctx.numbers_per_row = plan, _per_row(m2, m3), _per_row(*numbers)
        ctx.save_for_backward(slopes)
        return (loss,)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        gradient = saved_tensors(ctx)[0] * upstream
        margins = _margin_gradients(ctx, gradient, ctx.needs_input_grad[2:])
        return gradient[:FIELDS], None, *margins, *_number_gradients(ctx, gradient[D_NUMBERS:])


class _WholeHead(torch.autograd.Function):
    """Returns the loss, and with `plan.stats` the row statistics and the predicted classes."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Number,
        plan: HeadPlan,
        labels: Tensor,
        classes: Tensor | None,
        loss_plan: LossPlan,
        m1: Number,
        m2: Number,
        m3: Number,
        blend: Number,
        *numbers: Number,
    ) -> tuple[Tensor, ...]:
        rows, predicted, _, *saved = _head_forward(plan, x, weight, bias, classes, labels, scale, None, None, *numbers)
        loss, slopes = _loss_forward(loss_plan, rows, m1, m2, m3, blend, *numbers)
        ctx.plan, ctx.weight_strides = plan, weight.stride()
        ctx.untraced = not torch.compiler.is_compiling()
        ctx.per_row, ctx.numbers_per_row = _per_row(m2, m3), _per_row(*numbers)
        ctx.save_for_backward(slopes, rows[FIELDS:] if plan.learned else None, x, weight, bias, classes, *saved)
        if not plan.stats:
            return (loss,)
        ctx.mark_non_differentiable(rows, predicted)
        ctx.set_materialize_grads(False)
        return loss, rows, predicted

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Gradients:
        saved = saved_tensors(ctx)
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        gradient = saved[0] * upstream
        margins = _margin_gradients(ctx, gradient, ctx.needs_input_grad[8:])
        shares = gradient[D_NUMBERS:] + _through_others(ctx.plan, gradient, saved[1]) if ctx.plan.learned else None
        return *_row_gradients(ctx, saved[2:], gradient, None), *[None] * 4, *margins, *_number_gradients(ctx, shares)


def _head_entry(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """A compiled graph cannot leave work for the optimizer, so a fused weight's head runs between two graphs."""
    traced = entry(function)

    @_compat.disable_compile
    def untraced(*arguments: Any) -> Any:
        return function.apply(*arguments)

    def call(x: Tensor, weight: Tensor, bias: Tensor | None, scale: Number, plan: HeadPlan, *arguments: Any) -> Any:
        fused = torch.compiler.is_compiling() and plan.need_weight and may_be_fused(weight)
        return (untraced if fused else traced)(x, weight, bias, scale, plan, *arguments)

    return call


head_rows = _head_entry(_HeadRows)
head_loss = entry(_HeadLoss)
whole_head = _head_entry(_WholeHead)
