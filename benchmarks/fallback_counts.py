"""What the PyTorch back end asks of a GPU, counted beside plain PyTorch: python -m benchmarks.fallback_counts

The tensors hold no values, so nothing is timed, and a step that waited for the device would fail.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastloss
from benchmarks.baselines import heads, pairs
from benchmarks.cells import Cell
from benchmarks.contenders import DTYPES
from benchmarks.run import RESULTS, save, setting

CELLS = [
    Cell("arcface", 512, 512, 85_742, dtype="fp16"),
    Cell("arcface", 512, 512, 1_000_000, dtype="fp16"),
    Cell("arcface", 4096, 512, 1_000_000, dtype="fp16"),
    Cell("arcface", 512, 512, 1_000_000),
    Cell("proxy_anchor", 180, 512, 11_318, dtype="fp16"),
    *(Cell(loss, 4096, 512, dtype="fp16") for loss in ("multi_similarity", "circle")),
    *(Cell(loss, 4096, 512) for loss in ("contrastive", "triplet semihard", "triplet batch_hard")),
]
_ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view")
_GATHERS = ("gather", "index", "index_select")
_SCATTERS = ("scatter_", "scatter_add_", "index_put_", "_index_put_impl_", "index_add_")
_OVERWRITES = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def _bytes(tensors: object) -> int:
    """An expanded dimension counts once."""
    return sum(
        tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tree_leaves(tensors)
        if isinstance(tensor, Tensor)
    )


class Counts(TorchDispatchMode):
    """Views and allocations are free. Any other operation reads its inputs and writes its outputs once."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.bytes = 0
        self.multiply_adds = {2: 0, 4: 0}  # by the bytes in an operand's element

    def __torch_dispatch__(self, op: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "aten" and op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if op.is_view or name in _ALLOCATIONS or not _bytes(result):
            return result
        self.operations += 1
        if name in ("mm", "addmm"):
            left, right = args[1:3] if name == "addmm" else args[:2]
            self.multiply_adds[left.itemsize] += left.numel() * right.shape[1]
        if name in _GATHERS:
            self.bytes += _bytes(args[1:]) + 2 * _bytes(result)
        elif name in _SCATTERS:
            self.bytes += 2 * _bytes(args[1:])
        else:
            self.bytes += _bytes(args[name in _OVERWRITES :]) + _bytes(result)
        return result


class _HalfProducts(TorchFunctionMode):
    """Autocast at its cheapest: it rounds a product's operands, and widens nothing."""

    def __torch_function__(self, function: Callable, types: object, args: tuple = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("linear", "matmul"):
            args = tuple(operand.half() for operand in args)
        return function(*args, **(kwargs or {}))


def _counted(cell: Cell, *, plain: bool) -> dict:
    device, half = "cpu" if plain else "meta", cell.dtype != "fp32"
    options = {"mining": cell.mining} if cell.mining else {}
    sizes = (cell.batch, cell.classes) if cell.classes else (cell.batch,)
    with FakeTensorMode() if plain else fastloss.use_backend("torch"):
        leaves = [torch.empty(rows, cell.features, device=device, requires_grad=True) for rows in sizes]
        labels = torch.empty(cell.batch, dtype=torch.int64, device=device)
        with Counts() as counts:
            if not plain:
                with torch.autocast("cpu", DTYPES[cell.dtype], enabled=half):  # which meta tensors follow
                    loss = getattr(fastloss, cell.function)(*leaves, labels, **options)
            else:
                batch = pairs.Batch(leaves[0], labels, refs=None, ref_labels=None, largest=cell.group)
                module, arguments = (heads, (*leaves, labels)) if cell.classes else (pairs, (batch,))
                with _HalfProducts() if half else nullcontext():
                    loss = getattr(module, cell.function)(*arguments, **options)
            torch.autograd.grad(loss, leaves)
    product = cell.batch * (cell.classes or cell.batch) * cell.features
    return {
        "operations": counts.operations,
        "half_products": round(counts.multiply_adds[2] / product, 2),
        "fp32_products": round(counts.multiply_adds[4] / product, 2),
        "gb": float(f"{counts.bytes / 1e9:.3g}"),
    }


def counted(cell: Cell) -> dict:
    ways = {"fastloss": _counted(cell, plain=False), "plain": _counted(cell, plain=True)}
    return {"loss": cell.loss, "shape": cell.shape, **ways}


def main() -> None:
    rows = [counted(cell) for cell in CELLS]
    print(*rows, sep="\n")
    save(RESULTS / "fallback.json", "fallback", setting(torch.device("cpu")) | {"rows": rows})


if __name__ == "__main__":
    main()
