"""The peak of live tensor memory, counted exactly, on any device and on meta tensors."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _is_dense(value):
    return isinstance(value, torch.Tensor) and not value.is_sparse


class PeakMemory(TorchDispatchMode):
    """`peak` is the most bytes that were held at once by storages made inside the block."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if _is_dense(t)}
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if _is_dense(tensor) and (key := id(storage := tensor.untyped_storage())) not in self.live:
                if key not in given or op is torch.ops.aten.lift_fresh.default:
                    self.live[key] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, key)
        self.peak = max(self.peak, sum(self.live.values()))
        return result
