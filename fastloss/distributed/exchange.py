"""Rows gathered from every rank, and sums over ranks, with their gradients.

As under DDP, what is minimised is the mean over the ranks of what each one calls `backward` on.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fastloss.core import checks
from fastloss.ops.operators import needs_grad

Group: TypeAlias = "dist.ProcessGroup"
_MOST_TENSORS = 4
_DTYPES = (*checks.FLOATS, torch.int64)
_host_groups: "WeakKeyDictionary[Group, Any]" = WeakKeyDictionary()


def check_group(group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a group that holds this rank, such as dist.group.WORLD, got {group!r}")


def gather_on_host(local: Tensor, group: Group) -> Tensor:
    """[ranks, ...] of a CPU tensor. It travels over gloo, where a wait does not drain the GPU's queue."""
    carrier = group if "gloo" in dist.get_backend_config(group) else _gloo_beside(group)
    gathered = local.new_empty((group.size(), *local.shape))
    carrier.allgather([list(gathered)], [local]).wait()
    return gathered


def _gloo_beside(group: Group) -> Any:
    """Not from `new_group`, which numbers its groups: ranks outside this one would lose count, and hang in the next."""
    if group not in _host_groups:
        store = dist.PrefixStore("fastloss", group.get_group_store())
        _host_groups[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), dist.default_pg_timeout)
    return _host_groups[group]


class Rows(NamedTuple):
    """How many rows of one tensor each rank has."""

    group: Group
    sizes: list[int]
    differentiable: bool  # on any rank; all must then join the backward pass

    @property
    def own(self) -> slice:
        start = sum(self.sizes[: self.group.rank()])
        return slice(start, start + self.sizes[self.group.rank()])

    def gather(self, local: Tensor, gradient_factor: float = 1.0) -> Tensor:
        """Every rank's rows. Their gradients are summed over the ranks."""
        if self.differentiable and not local.requires_grad:
            local = local.detach().requires_grad_()
        return _Linear.apply(local, self._all_gather, lambda whole: self._reduce_scatter(whole, gradient_factor))

    def keep_own(self, whole: Tensor) -> Tensor:
        """This rank's rows of what every rank has computed."""
        return _Linear.apply(
            whole, lambda rows: rows[self.own].clone(), lambda own: self._all_gather(own) / len(self.sizes)
        )

    def _padded(self, rows: Tensor) -> Tensor:
        missing = max(self.sizes) - len(rows)
        return torch.cat([rows, rows.new_zeros((missing, *rows.shape[1:]))]) if missing else rows

    def _all_gather(self, local: Tensor) -> Tensor:
        parts = local.new_empty((len(self.sizes), max(self.sizes), *local.shape[1:]))
        if parts.numel():
            dist.all_gather(list(parts), self._padded(local).contiguous(), self.group)
        if min(self.sizes) == max(self.sizes):
            return parts.flatten(0, 1)
        return torch.cat([part[:size] for part, size in zip(parts, self.sizes, strict=True)])

    def _reduce_scatter(self, whole: Tensor, factor: float) -> Tensor:
        exact = whole.to(torch.promote_types(whole.dtype, torch.float32))
        parts = [self._padded(part).contiguous() for part in exact.split(self.sizes)]
        own = torch.empty_like(parts[0])
        if own.numel():
            dist.reduce_scatter(own, parts, group=self.group)
        return own[: self.sizes[self.group.rank()]].mul_(factor).to(whole.dtype)


class _Linear(torch.autograd.Function):
    """A linear map and its adjoint."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.adjoint = backward
        return forward(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None


def reduced(value: Tensor, group: Group, op: Any = None) -> Tensor:
    value = value.clone(memory_format=torch.contiguous_format)
    if value.numel():
        dist.all_reduce(value, dist.ReduceOp.SUM if op is None else op, group)
    return value


def summed(local: Tensor, group: Group) -> Tensor:
    """The sum over ranks, for a loss that every rank then returns."""
    return _Linear.apply(local, lambda value: reduced(value, group), lambda gradient: gradient * group.size())


def shared(value: Tensor, group: Group) -> Tensor:
    """A value that all ranks have, and whose gradient each finds a part of."""
    return _Linear.apply(value, torch.clone, lambda gradient: reduced(gradient, group))


def agree(group: Group, checked: Callable[[], Sequence[Tensor]]) -> tuple[Sequence[Tensor], list[Rows]]:
    """Run a call's checks, and learn the other ranks' sizes. If they fail on one rank, all raise."""
    header = torch.zeros((1 + _MOST_TENSORS, 4), dtype=torch.int64, device="cpu")
    try:
        tensors = checked()
        described = [[len(t), needs_grad(t), t.shape[1:].numel(), 1 + _DTYPES.index(t.dtype)] for t in tensors]
        header[: 1 + len(tensors)] = torch.tensor([[1, 0, 0, 0], *described], device="cpu")
    finally:
        table = gather_on_host(header, group).numpy()
    if not table[:, 0, 0].all():
        raise ValueError(f"rank {table[:, 0, 0].argmin()} of the process group was given bad input; see its error")
    if (table[..., 2:] != table[0, :, 2:]).any():
        raise ValueError("every rank must pass the same arguments, with the same widths and dtypes")
    columns = [table[:, 1 + place] for place in range(len(tensors))]
    return tensors, [Rows(group, column[:, 0].tolist(), bool(column[:, 1].any())) for column in columns]


def whole_batch(group: Group, checked: Callable[[], Sequence[Tensor]]) -> tuple[list[Tensor], slice]:
    """Every rank's rows of the tensors that `checked` returns, and where this rank's are among them."""
    tensors, rows = agree(group, checked)
    return [spread.gather(tensor) for tensor, spread in zip(tensors, rows, strict=True)], rows[0].own
