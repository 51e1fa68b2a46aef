"""The record of a step's launches, which the interpreter, the emulator and the compiler all write.

A PyTorch operator counts as one launch that moves all its arguments, which flatters `sort` and wrongs `index_add_`.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SYNCING_OPS = {
    "_local_scalar_dense", "_unique2", "bincount", "equal", "is_nonzero", "masked_select",
    "nonzero", "unique_consecutive", "unique_dim",
}  # fmt: skip
FREE_OPS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
POISON = 0x7FA5  # repeated, it is a NaN in bf16, fp16 and fp32, and a huge integer
POISON_LIMIT = 2**28  # bytes; larger tensors stay untouched, for the tests of offsets past 2**31
_keys = count()


class Use(NamedTuple):
    """What one launch did with one storage, in bytes."""

    storage: int
    size: int
    read: int = 0
    written: int = 0


@dataclass
class Log:
    """One row per launch. `bytes` counts each address once for reads and once for writes."""

    launches: list[dict[str, Any]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def total(self, column: str) -> int:
        return sum(launch.get(column, 0) for launch in self.launches)

    def __str__(self) -> str:
        rows = ["  ".join(f"{key}={value}" for key, value in row.items() if key != "uses") for row in self.launches]
        return "\n".join(rows + [f"FAULT {fault}" for fault in self.faults])


def storage_of(tensor: torch.Tensor) -> int:
    """A key that meta tensors have too, and that no later storage takes over, as it may an address."""
    return vars(tensor.untyped_storage()).setdefault("key", next(_keys))


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    """A kernel's tensors, among them those behind its descriptors."""
    leaves = (getattr(leaf, "base", leaf) for leaf in tree_leaves(arguments))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def storage_sizes(arguments: Any) -> dict[int, int]:
    return {storage_of(tensor): tensor.untyped_storage().nbytes() for tensor in tensors_in(arguments)}


class TorchOps(TorchDispatchMode):
    """Logs the PyTorch operators between kernels: on a GPU each is at least one launch."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        with self:  # step into custom and composite operators, to see the launches inside them
            if op.namespace != "aten":
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return op.redispatch(cpu, *args, **(kwargs or {}))
            if (result := op.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        result = op(*args, **(kwargs or {}))
        if "empty" in name and name in FREE_OPS and result.is_cpu and result.nbytes <= POISON_LIMIT:
            torch.empty(0, dtype=torch.int16).set_(result.untyped_storage()).fill_(POISON)
        indexes = name == "index" or (name in {"index_put", "index_put_"} and args[2].numel() > 1)
        by_mask = indexes and any(i is not None and i.dtype == torch.bool for i in args[1])
        unsized = name == "repeat_interleave" and (kwargs or {}).get("output_size") is None
        if name in SYNCING_OPS or by_mask or unsized:
            self.log.faults.append(f"aten.{name} makes the host wait for the device")
        if not op.is_view and name not in FREE_OPS:
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor) and not t.is_sparse]
            if name in {"index", "index_select", "gather"}:
                tensors = [result, result]
            elif name in {"zero_", "fill_", "zeros_like", "ones_like", "full_like", "new_zeros"}:
                tensors = [result]
            elif name.startswith("_sparse_coo_tensor"):  # which only wraps its values
                return result
            row = {"op": name, "bytes": sum(t.nbytes for t in tensors)}
            row["uses"] = [Use(storage_of(t), t.nbytes, read=t.nbytes) for t in tensors]
            if name in {"mm", "addmm", "addmm_", "bmm"}:
                row["flops"] = 2 * result.numel() * args[int("add" in name)].shape[-1]
            self.log.launches.append(row)
        return result
