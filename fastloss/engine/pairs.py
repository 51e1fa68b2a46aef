"""Anchors against refs, or against each other: measure, mining and reduction in one step."""

from typing import Any

import torch
from torch import Tensor

from fastloss.checks import Number
from fastloss.engine.operators import entry, operator, saved_tensors
from fastloss.plans import PairPlan

_pair_forward = operator("pair_forward", PairPlan)
_pair_backward = operator("pair_backward", PairPlan)


class _Pairs(torch.autograd.Function):
    """Returns the loss, and with `details` each anchor's [4, B] terms and its [3, B] triplets of each kind.

    With `labels=None` the anchors are class proxies: each is labelled by its place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        refs: Tensor | None,
        labels: Tensor | None,
        ref_labels: Tensor | None,
        self_index: Tensor | None,
        a: Number,
        b: Number,
        c: Number,
        epsilon: Number,
        details: bool,
        plan: PairPlan,
    ) -> tuple[Tensor, ...]:
        loss, terms, kinds, *saved = _pair_forward(plan, x, refs, labels, ref_labels, self_index, a, b, c, epsilon)
        ctx.plan = plan
        # The back end keeps its own copy of the refs, so a queue may move on before the backward pass.
        ctx.save_for_backward(x, refs if plan.need_refs else None, labels, self_index, terms, *saved)
        if not details:
            return (loss,)
        ctx.mark_non_differentiable(terms, kinds)
        ctx.set_materialize_grads(False)
        return loss, terms, kinds

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        x, refs, *saved = saved_tensors(ctx)
        plan = ctx.plan
        if upstream is None:
            return (None,) * 11
        dx, d_refs = _pair_backward(plan, x, refs, upstream, *saved)
        return dx if plan.need_x else None, d_refs if plan.need_refs else None, *(None,) * 9


pair_loss = entry(_Pairs)
