"""Products, sorts and scatter, each in the way that is fastest and repeatable on its device."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fastloss.checks import Number
from fastloss.formulas.geometry import divisor
from fastloss.plans import accumulator

_ONEDNN = torch.backends.mkldnn.is_available()
_ONEDNN_MIN_WORK = 2**21  # multiply-adds; below this its set-up costs more than it saves
_NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()
_HOST = "cpu"
_HIGH_WORD = int(sys.byteorder == "little")
_WORTH_A_TRANSPOSITION = 192  # columns of the product; with fewer, oneDNN does not earn back its copy

# glibc returns freed memory to the system unless it has seen a larger block freed, so in a young
# process every tile would be paged in afresh, at up to twice the time. This block is never touched.
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def on_host(tensor: Tensor) -> bool:
    """Whether the values may steer the code. Elsewhere, reading them would wait for the device."""
    return tensor.device.type == _HOST


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias. In float32 oneDNN is up to twice as fast as `mm` on AMD processors."""
    large = a.shape[0] * b.numel() >= _ONEDNN_MIN_WORK and min(a.shape) >= 8
    if large and bias is None and not a.is_contiguous() and b.shape[1] * sum(a.shape) < a.numel():
        return product(b.T.contiguous(), a.T).T  # b and the result are less to transpose than a
    large = large and (a.is_contiguous() or b.shape[1] >= _WORTH_A_TRANSPOSITION)
    if not (large and _ONEDNN and a.is_cpu and a.dtype == torch.float32):
        return a @ b if bias is None else torch.addmm(bias, a, b)
    if not (b.is_contiguous() or b.T.is_contiguous()):  # other layouts take its reference loops
        b = b.T.contiguous().T if b.stride(0) == 1 else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a, b.T, bias, "none", [], "")


def gradient_dtype(requested: torch.dtype, like: Tensor) -> torch.dtype:
    """The dtype of the backward products: bfloat16 where it is asked for and is faster.

    Forward products stay in float32, because `mm` would round each cosine to the operands' dtype.
    """
    if requested == torch.bfloat16 and like.is_cpu and _NATIVE_BF16:
        return requested
    return accumulator(requested)


def add_rows(out: Tensor, rows: Tensor, values: Tensor) -> None:
    """out[rows] += values, with the same bits every time, and one rounding for a repeated row."""
    if out.dtype != values.dtype:
        slots = torch.searchsorted(rows.sort().values, rows)
        sums = torch.zeros_like(values)
        add_rows(sums, slots, values)
        out[rows] = (out[rows] + sums[slots]).to(out.dtype)
    elif out.is_cpu:
        out.index_add_(0, rows, values)
    else:  # on CUDA this sorts, where index_add_ uses atomics
        out.index_put_((rows,), values, accumulate=True)


def first_minimum(values: Tensor) -> Tensor:
    """Along the last axis, which is kept. NumPy's is vectorised, and PyTorch's is not."""
    if on_host(values):
        return torch.from_numpy(values.numpy().argmin(-1, keepdims=True))
    return values.argmin(-1, keepdim=True)


def sorted_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort of each row of non-negative numbers, and its permutation."""
    if not (on_host(values) and values.dtype == torch.float32):
        return values.sort(dim=1, stable=True)
    # Such floats order as their bits do, and NumPy sorts plain integers several times as fast.
    keys = values.view(torch.int32).long()
    torch.add(torch.arange(values.shape[1]), keys, alpha=2**32, out=keys)
    own, *others = np.array_split(keys.numpy(), min(torch.get_num_threads(), 1 + keys.numel() // 2**16))
    with ThreadPoolExecutor(max(len(others), 1)) as threads:
        sorting = threads.map(np.ndarray.sort, others)
        own.sort()
        list(sorting)
    return keys.view(torch.float32)[:, _HIGH_WORD::2].contiguous(), keys.bitwise_and_(2**32 - 1)


def length_of(norm: Tensor, normalize: bool = True) -> Tensor:
    """`divisor`, or without `normalize` 1 and NaN for what is not finite. Ordinary norms are their own divisors."""
    if not normalize:
        return (norm - norm).add_(1.0)
    if on_host(norm) and norm.numel() and 1e-6 < (values := norm.numpy()).min() and values.max() < math.inf:
        return norm
    return divisor(norm)


def as_tensor(value: Number, like: Tensor) -> Tensor:
    return value.to(like.dtype) if isinstance(value, Tensor) else like.new_full((), value)


def tile_elements(like: Tensor) -> int:
    """How large a tile should be: within the cache on CPU, and worth a launch elsewhere."""
    return 2**19 if like.is_cpu else 2**25
