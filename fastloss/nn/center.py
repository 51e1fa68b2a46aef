"""Center loss as a module."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastloss import _compat
from fastloss._compat import replaced
from fastloss.core import callers, checks
from fastloss.core.checks import Labels
from fastloss.core.plans import CenterPlan
from fastloss.distributed import guards
from fastloss.distributed.exchange import Group, whole_batch
from fastloss.distributed.shards import Shard, local, mesh_group
from fastloss.losses.center import center, plan_center
from fastloss.nn.recomputation import Call
from fastloss.nn.weighted import WeightedLoss
from fastloss.ops.center import center_loss, moved_centers


class Center(WeightedLoss):
    """Center loss (Wen et al., ECCV 2016), as a module that holds the centers.

    A row adds |x - weight[label]|^2 / 2. The call is `center(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        alpha: If given, the centers take no gradient. Each training call moves them by the paper's rule instead:
            c += alpha * sum(x - c) / (1 + n), over the n rows of the class.
        sparse_grad: Whether the gradient holds only the batch's classes.
        process_group: The ranks whose rows move the centers, by default all. Each of them must make the call.
        **options: Those of `fastloss.center`, which become attributes, and `device` and `dtype`.

    Example:
        >>> center = fastloss.nn.Center(1000, 64, alpha=0.5)
        >>> loss = center(torch.randn(8, 64), torch.arange(8))
    """

    function = center
    live_options = {"alpha": checks.FRACTION}
    optional = ("alpha",)
    alpha: float | None

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        alpha: float | None = None,
        sparse_grad: bool = False,
        process_group: "Group | None" = None,
        **options: Any,
    ) -> None:
        super().__init__((checks.integer("num_classes", num_classes, at_least=1),), embedding_size, options)
        self.alpha, self.sparse_grad, self.process_group = alpha, sparse_grad, process_group
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        switches = name == "alpha" and (value is None) != (getattr(self, name, None) is None)
        super().__setattr__(name, value)
        if switches:
            self.weight.requires_grad_(value is None)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and param is not None:
            if getattr(self, "alpha", None) is not None:
                param.requires_grad_(False)
            if checks.is_dtensor(param):  # during a call FSDP2 puts a gathered copy in its place, and then drops that
                vars(self)["_fsdp_shard"] = param

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        if self.alpha is not None and any(callers.named([guards.FSDP1])):
            raise RuntimeError("FullyShardedDataParallel would undo each move of the centers; use FSDP2's fully_shard")
        return super().named_modules(memo, prefix, remove_duplicate)

    def _draw(self, rows: Tensor, generator: torch.Generator | None) -> None:
        nn.init.zeros_(rows)

    def forward(self, x: Tensor, labels: Labels, **overrides: Any) -> Tensor:
        if self._option("alpha") is not None and dist.is_initialized():
            group = self.process_group or dist.group.WORLD
            if group is not None and group.size() > 1:
                return self._step_together(x, labels, overrides, group)
        return self._step(Call(self), x, labels, overrides, None)

    @_compat.disable_compile
    def _step_together(self, x: Tensor, labels: Labels, overrides: dict[str, Any], group: Group) -> Tensor:
        def checked() -> list[Tensor]:
            checks.embeddings("x", x)
            return [x.detach(), checks.labels("labels", labels, x).long()]

        call = Call(self)
        return self._step(call, x, labels, overrides, whole_batch(group, checked)[0] if call.advances else None)

    def _step(
        self, call: Call, x: Tensor, labels: Labels, overrides: dict[str, Any], all_ranks: list[Tensor] | None
    ) -> Tensor:
        centers = self.weight
        labels, plan = plan_center(x, centers, labels, **self._options(call, overrides))
        if self._option("alpha") is None:
            return center_loss(x, centers, labels, plan, self.sparse_grad)
        if call.advances:
            labels = call.read(labels)
        if call.checkpointed:  # by the repeat they will have moved
            own, places = call.once("centers", lambda: self._own_centers(labels.long(), plan.ignore_index))
            loss = center_loss(x, own.detach(), places, replaced(plan, ignore_index=-1), False)
        else:
            loss = center_loss(x, centers.detach(), labels, plan, False)
        if call.advances:
            rows, row_labels = all_ranks or (x, labels)
            self._move(rows, row_labels, plan)
        return loss

    def _own_centers(self, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """A copy of each row's center, and labels that point into it, with -1 for an ignored row."""
        checks.label_range(labels, self.num_classes, ignore_index)
        places = torch.arange(len(labels), device=labels.device).masked_fill_(labels == ignore_index, -1)
        return self.weight[labels.clamp(0, self.num_classes - 1)] if len(labels) else self.weight, places

    @torch.no_grad()
    def _move(self, x: Tensor, labels: Tensor, plan: CenterPlan) -> None:
        rate: Any = checks.number("alpha", self._option("alpha"), x, checks.FRACTION)
        classes, moved = moved_centers(x, self.weight, labels, plan, rate)
        self.weight[classes] = moved
        if (sharded := vars(self).get("_fsdp_shard")) is None:
            return
        # From its own rows, since the gathered copy may have been rounded.
        group, rows = mesh_group(sharded), local(sharded)
        first, size, _ = Shard.chunk(len(sharded), group.rank(), group.size())
        held = (labels >= first) & (labels < first + size) & (labels != plan.ignore_index)
        if size:
            x, places = x.to(rows.device), torch.where(held, labels.long() - first, -1).to(rows.device)
            classes, moved = moved_centers(
                x, rows, places, plan_center(x, rows, places, "mean", -1)[1], self.alpha or 0.0
            )
            rows[classes] = moved

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.alpha is None else f", alpha={self.alpha}")
