"""A classification loss over classes that are split among ranks.

Each rank takes the whole batch through its own classes. The ranks then merge a few statistics a row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.checks import Labels
from fastloss.core.head import HeadResult, HeadStats, Subset
from fastloss.core.plans import BEST, LOWEST, OTHERS
from fastloss.distributed.exchange import Group, agree, reduced, shared
from fastloss.distributed.shards import Shard, local, split_of
from fastloss.ops.deferred import deferred_gradient


class _Merged(torch.autograd.Function):
    """The log-sum-exps combine as such. Every other field is a sum, or is 0 on all ranks but the target's."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, predicted: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        others = rows[OTHERS].clamp(min=LOWEST)
        top, best = reduced(torch.stack([others, rows[BEST]]), group, dist.ReduceOp.MAX)
        share = (others - top).exp_()
        merged = reduced(torch.cat([share[None], rows[OTHERS + 1 :]]), group)
        ctx.save_for_backward(share.div_(merged[OTHERS]))
        merged[OTHERS].log_().add_(top)
        if len(predicted):
            predicted = reduced(predicted.masked_fill(rows[BEST] < best, 2**62), group, dist.ReduceOp.MIN)
        ctx.mark_non_differentiable(predicted)
        return merged, predicted

    @staticmethod
    def backward(ctx: Any, d_merged: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return torch.cat([(d_merged[OTHERS] * ctx.saved_tensors[0])[None], d_merged[OTHERS + 1 :]]), None, None


@_compat.disable_compile
def sharded_loss(
    loss: Callable[[Tensor, Tensor, dict[str, Any], Subset], HeadResult],
    x: Tensor,
    weight: Tensor,
    labels: Labels,
    options: dict[str, Any],
    shard: Shard,
    group: Group,
) -> HeadResult:
    """Statistics, and losses that are not reduced, come back for this rank's rows."""
    if options.get("classes") is not None:
        raise ValueError("classes= needs a head that is not sharded; use sample_rate")
    per_row = [name for name in ("margin", "m2", "m3") if _is_per_row(options.get(name), x)]

    def checked() -> list[Tensor]:
        checks.embeddings("x", x)
        checks.vectors("W", weight, x, sub_centers=True)
        if len(weight) != shard.size:
            raise ValueError(f"weight must have {shard.size} rows, for {shard}, got {len(weight)}; build a new head")
        margins = [
            checks.number(name, options[name], x, checks.FINITE, per_row=True, learnable=True) for name in per_row
        ]
        return [x, checks.labels("labels", labels, x).long(), *margins]  # type: ignore[list-item]

    # Every rank sees every label, so a bad one stops them all.
    (_, own_labels, *margins), (rows, label_rows, *margin_rows) = agree(group, checked)
    whole = rows.gather(x, gradient_factor=group.size())
    options = options | {name: r.gather(m) for name, m, r in zip(per_row, margins, margin_rows, strict=True)}
    subset = Subset(
        first_class=shard.first,
        num_classes=shard.num_classes,
        merge=lambda statistics, predicted: _Merged.apply(statistics, predicted, group),
        share=partial(shared, group=group),
        group=group,
    )
    result = loss(whole, label_rows.gather(own_labels), options, subset)
    value, stats = result if isinstance(result, tuple) else (result, None)
    value = rows.keep_own(value) if value.dim() else value
    return value if stats is None else (value, HeadStats(*(field[rows.own] for field in stats)))


def _is_per_row(margin: object, x: Tensor) -> bool:
    """A parameter of shape [1] is one learned number, even where this rank has one row."""
    if not isinstance(margin, Tensor) or not margin.dim():
        return False
    return margin.shape != (1,) or (x.shape[:1] == (1,) and not isinstance(margin, torch.nn.Parameter))


@_compat.disable_compile
def over_mesh(function: Callable[..., HeadResult], x: Tensor, W: Tensor, labels: Labels, **options: Any) -> HeadResult:
    """A head's function, for a `W` that is a DTensor."""
    shard, group = split_of(W)
    weight = local(W)
    if isinstance(options.get("bias"), Tensor) and options["bias"].numel() > 1:  # SphereFace2's is one number
        if not checks.is_dtensor(options["bias"]) or split_of(options["bias"]) != (shard, group):
            raise ValueError("bias must be a DTensor that is sharded as W is")
        options["bias"] = local(options["bias"])

    def loss(x: Tensor, labels: Tensor, options: dict[str, Any], subset: Subset) -> HeadResult:
        return function(x, weight, labels, **options | {"classes": subset})

    return sharded_loss(loss, x, weight, labels, options, shard, group)


def spread_overflow(parameter: Tensor, group: Group) -> None:
    """If one rank's gradient is not finite, make every rank's so: GradScaler then skips the step on all."""
    if (deferred := deferred_gradient(parameter)) is not None and deferred.settle():
        values = deferred.values(formed=False)
    else:
        assert parameter.grad is not None
        values = _compat.sparse_values(parameter.grad) if parameter.grad.is_sparse else parameter.grad
    zero_or_nan = values.sum(dtype=torch.promote_types(values.dtype, torch.float32)) * 0.0
    values[(0,) * values.dim()].add_(reduced(zero_or_nan, group))
