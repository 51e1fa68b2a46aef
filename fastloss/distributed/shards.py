"""Which classes a rank holds."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastloss import _compat
from fastloss.core import callers, checks
from fastloss.distributed.exchange import Group
from fastloss.distributed.guards import ShardNote
from fastloss.ops.deferred import may_be_fused

_CLIPPING = ("clip_grad_norm_", "Accelerator.clip_grad_norm_")


class Shard(NamedTuple):
    """A rank's contiguous block of classes, as `head.shard` gives it: `size` of the `num_classes`, from `first` on."""

    first: int
    size: int
    num_classes: int

    @classmethod
    def of(cls, num_classes: int, rank: int, ranks: int) -> "Shard":
        """The first `num_classes % ranks` ranks hold one class more."""
        if num_classes < ranks:
            raise ValueError(f"num_classes must be at least the number of ranks, {ranks}, got {num_classes}")
        size, larger = divmod(num_classes, ranks)
        return cls(rank * size + min(rank, larger), size + (rank < larger), num_classes)

    @classmethod
    def chunk(cls, num_classes: int, rank: int, ranks: int) -> "Shard":
        """DTensor's split, which is `torch.chunk`'s: the last ranks hold what is left."""
        size = math.ceil(num_classes / ranks)
        first = min(rank * size, num_classes)
        return cls(first, min(size, num_classes - first), num_classes)

    @classmethod
    def check_mesh(cls, num_classes: int, mesh: Any) -> None:
        if mesh.ndim != 1:
            raise ValueError(f"a head's classes must be sharded over a 1-D mesh, got {mesh}")
        if not cls.chunk(num_classes, mesh.size() - 1, mesh.size()).size:
            raise ValueError(f"DTensor's split of {num_classes} classes leaves one of {mesh.size()} ranks with none")

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + self.size)

    def __str__(self) -> str:
        return f"classes {self.first} to {self.first + self.size - 1} of {self.num_classes}"


def mesh_group(dtensor: Any) -> Group:
    """The ranks that share out its rows. FSDP2's hybrid meshes replicate over the dimension before theirs."""
    return dtensor.device_mesh.get_group(dtensor.device_mesh.ndim - 1)


def split_of(dtensor: Any) -> tuple[Shard, Group]:
    """This rank's classes of a DTensor, and the group that holds them all."""
    mesh, num_classes = dtensor.device_mesh, dtensor.shape[0]
    Shard.check_mesh(num_classes, mesh)
    if not dtensor.placements[0].is_shard(0):
        raise ValueError(f"a head's DTensor must have Shard(0), got {dtensor.placements[0]!r}")
    return Shard.chunk(num_classes, mesh.get_local_rank(), mesh.size()), mesh.get_group()


class _OwnRows(torch.autograd.Function):
    """`to_local`, which in PyTorch 2.11 turns the missing gradient of a fused weight into zeros."""

    @staticmethod
    def forward(ctx: Any, dtensor: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = {name: getattr(dtensor, name) for name in ("device_mesh", "placements", "shape")}
        ctx.layout["stride"] = dtensor.stride()
        return dtensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        from torch.distributed.tensor import DTensor  # slow to import

        return None if gradient is None else DTensor.from_local(gradient, **ctx.layout)


def local(tensor: Any) -> Any:
    """A DTensor's own rows, with their gradient. Anything else is returned as it is."""
    if not checks.is_dtensor(tensor):
        return tensor
    return _OwnRows.apply(tensor) if may_be_fused(tensor) else tensor.to_local()


class PlainShard(nn.Parameter):
    """An ordinary parameter that says which classes it holds, and refuses to be clipped as if it held them all."""

    shard: Shard
    process_group: Group

    @property
    def grad(self) -> Tensor | None:
        if not torch.compiler.is_compiling() and any(callers.named(_CLIPPING)):
            raise RuntimeError(
                "clip_grad_norm_ would find another norm on each rank, as a sharded head's gradients differ, and the "
                "backbones would drift apart: use fastloss.distributed.clip_grad_norm_"
            )
        return Tensor.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        Tensor.grad.__set__(self, value)  # type: ignore[union-attr]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.data, self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = super().__deepcopy__(memo)
        vars(copied).update(vars(self))
        return copied


_compat.allow_foreach(PlainShard)


def split_state(module: nn.Module) -> tuple[dict[str, Any], dict[str, PlainShard]]:
    """Its `state_dict` without wrappers' prefixes, and the plain shards among the entries.

    A head's note of its own block is left out: it would not hold on another number of ranks.
    """
    from torch.distributed.checkpoint.state_dict import get_model_state_dict  # slow to import

    by_address = {p.data_ptr(): p for p in module.parameters() if isinstance(p, PlainShard)}
    state: dict[str, Any] = {k: v for k, v in get_model_state_dict(module).items() if not isinstance(v, ShardNote)}
    addresses = {key: value.data_ptr() for key, value in state.items() if type(value) is Tensor and value.numel()}
    return state, {key: by_address[address] for key, address in addresses.items() if address in by_address}
