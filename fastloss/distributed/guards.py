"""Wrappers and trainers take a plain tensor to be the same on every rank. These stop or correct them.

Each is called from `named_modules`, through which a wrapper finds the tensors that it is about to take over.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastloss import _compat
from fastloss.core import callers
from fastloss.distributed.exchange import Group

ADVICE = (
    "holds different classes on each rank. In a loop of your own, wrap the backbone alone and call the head on its "
    "output. Where the whole model is wrapped, build the head without process_group, and use FSDP2 with "
    "fastloss.distributed.shard_classes"
)
FSDP1 = "FullyShardedDataParallel.__init__"
_DDP = "DistributedDataParallel.__init__"


class ShardNote(torch.Tensor):
    """Says in a `state_dict` which block it holds. It is pickled as a plain tensor."""

    __torch_function__ = _compat.no_torch_function

    def __create_write_items__(self, *_: object) -> None:
        raise RuntimeError(
            "torch.distributed.checkpoint would take a sharded head's blocks for copies, and keep one: "
            "use fastloss.distributed.save"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, _: object) -> torch.Tensor:
        return self.clone().as_subclass(ShardNote)


def refuse_ddp(group: Group) -> None:
    """Even with the head on its list to ignore: whatever saves a DDP model saves rank 0's."""
    for frame in callers.named([_DDP]):
        theirs = getattr(frame.f_locals["self"], "process_group", group)
        if len(set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(theirs))) > 1:
            raise RuntimeError(f"DistributedDataParallel cannot wrap a sharded head, which {ADVICE}")


def refuse_trainers() -> None:
    """Lightning's, Hugging Face's and the first FSDP, none of which can save a plain shard."""
    for frame in callers.named(["Trainer.fit", "Trainer.train", FSDP1]):
        raise RuntimeError(f"{frame.f_code.co_qualname.split('.')[0]} cannot wrap a sharded head, which {ADVICE}")


def hide_buffers_from_ddp(names: Iterable[str], prefix: str) -> None:
    """It would overwrite them with rank 0's before each call."""
    for frame in callers.named([_DDP]):
        ignored: set[str] = getattr(frame.f_locals["self"], "parameters_to_ignore", set())
        ignored.update(f"{prefix}.{name}".removeprefix(".") for name in names)


def declare_sparse_to_ddp(parameters: dict[str, nn.Parameter], prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """DDP expects a sparse gradient only of an embedding's parameters, so it is shown one that holds these."""
    if any(callers.named([_compat.DDP_REDUCER])):
        embedding = nn.Embedding(0, 0, sparse=True)
        del embedding.weight
        _compat.own_parameters(embedding).update(parameters)
        yield prefix, embedding
