"""Wrappers that would take a rank's shard for a copy of everyone's weights."""

import inspect
from collections.abc import Iterable

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fastloss.distributed.exchange import Group

ADVICE = "holds different classes on each rank. Wrap the backbone alone, and call the head on its output"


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
