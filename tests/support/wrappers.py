"""What the tests of several ranks share."""

import copy

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def own_rows(sizes):
    start = sum(sizes[: dist.get_rank()])
    return slice(start, start + sizes[dist.get_rank()])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()


def world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def wrapped(model, wrapper):
    """A copy, under "ddp" or "fsdp"."""
    if wrapper == "ddp":
        return DistributedDataParallel(copy.deepcopy(model))
    from torch.distributed.fsdp import fully_shard

    return fully_shard(copy.deepcopy(model), mesh=world_mesh())
