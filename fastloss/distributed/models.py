"""Sharding, clipping and gathering a model that holds a sharded head. Every rank makes each of these calls."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastloss.core import checks
from fastloss.distributed.exchange import Rows, reduced
from fastloss.distributed.shards import PlainShard, Shard, mesh_group, split_state
from fastloss.ops.deferred import deferred_gradient


def shard_classes(head: nn.Module, mesh: Any) -> set[nn.Parameter]:
    """Split a head's classes over ranks, by turning its `weight` and `bias` into DTensors with `Shard(0)`.

    Every rank makes the call, before it builds the optimizer. All take the values of the mesh's first rank.

    Args:
        head: A classification head that is not sharded yet. One too large for a rank can be on the meta device.
        mesh: A 1-D `DeviceMesh`.

    Returns:
        Those parameters. Pass them to `fully_shard` as `ignored_params`, so that FSDP2 never gathers them.

    Example:
        >>> from torch.distributed.fsdp import fully_shard
        >>> mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), fastloss.nn.ArcFace(1000, 64))
        >>> model = fully_shard(model, mesh=mesh, ignored_params=fastloss.distributed.shard_classes(model[1], mesh))
    """
    from torch.distributed.tensor import Shard as Split  # slow to import
    from torch.distributed.tensor import distribute_tensor

    own: Any = head
    if not hasattr(head, "shard") or own.process_group is not None or checks.is_dtensor(own.weight):
        raise ValueError(f"head must be a classification head that is not sharded yet, got {head!r}")
    Shard.check_mesh(own.num_classes, mesh)
    for name, whole in own.class_parameters().items():
        setattr(head, name, nn.Parameter(distribute_tensor(whole.detach(), mesh, [Split(0)]), whole.requires_grad))
    if (state := getattr(head, "sampler_state", None)) is not None and not state.is_meta:
        own.sampler_state = state.to(own.weight.device)
        dist.broadcast(own.sampler_state, group=mesh.get_group(), group_src=0)
    return set(own.class_parameters().values())


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for a model with a sharded head. Every rank makes the call.

    Each rank's classes count once towards the norm, and so does the backbone, under DDP or FSDP2. The gradient of
    a weight in an optimizer's `fuse=` is formed here, so that step costs as much as an unfused one.

    Args:
        parameters: The backbone's and the head's together.
        max_norm: Gradients are scaled in place so that their norm is at most this.
        norm_type: The p of the p-norm.

    Returns:
        The whole model's norm before clipping, the same on every rank.

    Example:
        >>> head = fastloss.nn.ArcFace(1000, 64, process_group=torch.distributed.group.WORLD)
        >>> head(torch.randn(8, 64), torch.arange(8)).backward()
        >>> norm = fastloss.distributed.clip_grad_norm_(head.parameters(), 5.0)
    """
    checks.constant("max_norm", max_norm, checks.Rule("at least 0", lambda value: value >= 0))
    checks.constant("norm_type", norm_type, checks.Rule("positive", lambda value: value > 0))
    by_layout: dict[Any, list[Any]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        layout = getattr(parameter, "process_group" if isinstance(parameter, PlainShard) else "device_mesh", None)
        if (deferred := deferred_gradient(parameter)) is not None and deferred.settle():
            layout = mesh_group(parameter) if checks.is_dtensor(parameter) else layout
            values = deferred.values(formed=True)
            parameter = values.detach()  # stands in, so that the weight's own `grad` stays None
            parameter.grad = values
        by_layout.setdefault(layout, []).append(parameter)

    norms = []
    for layout, members in by_layout.items():
        gradients = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in members if p.grad is not None]
        norm: Any = nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()], norm_type)
        norm = (norm.full_tensor() if checks.is_dtensor(norm) else norm).to(members[0].device, torch.float32)
        if isinstance(layout, dist.ProcessGroup):
            ranks = torch.arange(layout.size(), device=norm.device)
            norm = reduced(torch.where(ranks == layout.rank(), norm, 0.0), layout)
        norms.append(norm.flatten())
    total = torch.linalg.vector_norm(torch.cat([n.to(norms[0].device) for n in norms] or [torch.zeros(1)]), norm_type)
    for members in by_layout.values():
        nn.utils.clip_grads_with_norm_(members, max_norm, total)
    return total


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """Gather the `state_dict` that the module would have in one process, on the CPU of every rank.

    Every rank makes the call. The result loads into an unsharded module, and into one sharded over any ranks.

    Args:
        module: A sharded head, or a model that holds one. DDP's and FSDP2's wrappers leave no trace in the keys.

    Example:
        >>> head = fastloss.nn.ArcFace(1000, 64, process_group=torch.distributed.group.WORLD)
        >>> fastloss.distributed.full_state_dict(head)["weight"].shape
        torch.Size([1000, 64])
    """
    state, shards = split_state(module)
    for key, value in state.items():
        if key in shards:
            group, classes = shards[key].process_group, shards[key].shard.num_classes
            sizes = [Shard.of(classes, rank, group.size()).size for rank in range(group.size())]
            value = Rows(group, sizes, differentiable=False).gather(value)
        elif checks.is_dtensor(value):
            value = value.full_tensor()
        state[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return state
