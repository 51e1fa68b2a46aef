"""Refusals for the tools that would take a rank's shard for a copy of everyone's weights."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fastloss.distributed.exchange import Group

ADVICE = "holds different classes on each rank. Wrap the backbone alone, and call the head on its output"


class ShardNote(torch.Tensor):
    """Says in a `state_dict` which block it holds. It is pickled as a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __create_write_items__(self, *_: object) -> None:
        raise RuntimeError(
            "torch.distributed.checkpoint would take a sharded head's blocks for copies, and keep one: "
            "use fastloss.distributed.save"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, _: object) -> torch.Tensor:
        return self.clone().as_subclass(ShardNote)


def refuse_ddp(names: Iterable[str], group: Group) -> None:
    """Raise if DDP's constructor is listing these parameters: its next act is to overwrite them with rank 0's.

    DDP gives a submodule no hook before that, so this looks up the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        wrapper = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(wrapper, DistributedDataParallel) and hasattr(wrapper, "parameters_to_ignore"):
            common = set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(wrapper.process_group))
            if len(common) > 1 and not wrapper.parameters_to_ignore.issuperset(names):
                raise RuntimeError(f"DistributedDataParallel cannot wrap a sharded head, which {ADVICE}")
        frame = frame.f_back
