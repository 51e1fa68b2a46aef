"""Anchors against refs, or against each other: measure, mining and reduction in one step."""

from typing import Any

import torch
from torch import Tensor

from fastloss.core.checks import Number
from fastloss.core.plans import PairPlan
from fastloss.ops.operators import entry, operator, saved_tensors

_pair_forward = operator("pair_forward", PairPlan)
_pair_backward = operator("pair_backward", PairPlan)


class _Pairs(torch.autograd.Function):
    """Returns the loss, and with `details` each anchor's [4, B] terms and its [3, B] triplets of each kind.

    With `reduction="pools"` the terms stand in for the loss. With `labels=None` the anchors are class proxies: each is
    labelled by its place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        refs: Tensor | None,
        table: Tensor | None,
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
        loss, terms, kinds, *saved = _pair_forward(
            plan, x, refs, labels, ref_labels, self_index, table, a, b, c, epsilon
        )
        ctx.plan = plan
        # The back end keeps its own copy of the refs, so a queue may move on before the backward pass.
        ctx.save_for_backward(x, refs if plan.need_refs else None, labels, self_index, table, terms, *saved)
        loss = terms.clone() if plan.reduction == "pools" else loss
        if not details:
            return (loss,)
        ctx.mark_non_differentiable(terms, kinds)
        ctx.set_materialize_grads(False)
        return loss, terms, kinds

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        (x, refs, labels, self_index, table, *saved), plan = saved_tensors(ctx), ctx.plan
        if upstream is None:
            return (None,) * 12
        by_part = upstream[:2] if plan.reduction == "pools" else upstream.expand(2, x.shape[0])
        dx, d_refs, d_learned = _pair_backward(plan, x, refs, by_part, labels, self_index, table, *saved)
        d_table = torch.cat([d_learned, torch.zeros_like(table[plan.learned :])]) if plan.learned else None
        return dx if plan.need_x else None, d_refs if plan.need_refs else None, d_table, *(None,) * 9


pair_loss = entry(_Pairs)
