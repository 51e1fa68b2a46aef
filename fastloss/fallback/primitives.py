"""Products, sorts and scatter, each in the way that is fastest and repeatable on its device."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array, on_host
from fastloss.formulas.geometry import divisor
from fastloss.plans import accumulator

_ONEDNN = torch.backends.mkldnn.is_available()
_ONEDNN_MIN_WORK = 2**21  # multiply-adds; below this its set-up costs more than it saves
_NUMPY_MAX_WORK = 2**17  # past this NumPy's BLAS starts threads of its own, beside PyTorch's
_NATIVE_BF16 = _ONEDNN and torch.cpu._is_avx512_bf16_supported()
_HIGH_WORD = int(sys.byteorder == "little")
_FRESH_BYTES = 2**25  # glibc maps a block this large anew every time
_STRIP = 128  # columns of a symmetric product at a time
_NARROW = 16  # columns that fill a vector register
_WORTH_A_COPY = 96  # multiply-adds that oneDNN must do on an element to earn back copying it


def product(a: Array, b: Array, bias: Array = None, room: Array = None) -> Array:
    """a @ b + bias. It is written to `room`, which has the operands' dtype, where that saves a copy."""
    if not isinstance(a, Tensor):
        if a.shape[0] * b.size <= _NUMPY_MAX_WORK:
            result = np.matmul(a, b, out=room)
        else:
            result = torch.mm(torch.from_numpy(a), torch.from_numpy(b)).numpy()
        return result if bias is None else np.add(result, bias, out=result)
    if bias is None and not a.is_contiguous() and b.shape[1] * sum(a.shape) < a.numel():
        # b and the result are less to transpose than a. Between these widths `mm` does well as it is.
        if not _NARROW <= b.shape[1] < _WORTH_A_COPY:
            return product(b.T.contiguous(), a.T).T
    if _suits_onednn(a, b, room):
        return linear(a, b, bias)
    if bias is not None:
        return torch.addmm(bias, a, b, out=room)
    return (torch.mul if a.shape[1] == 1 else torch.mm)(a, b, out=room)


def symmetric_product(a: Array, b: Array, bias: Array = None) -> Array:
    """`product`, where a @ b is symmetric. With long enough rows, mirroring costs less than multiplying."""
    if not (isinstance(a, Tensor) and a.is_cpu and min(a.shape) >= 2 * _STRIP):
        return product(a, b, bias)
    out = a.new_empty((a.shape[0], a.shape[0]))
    for first in range(0, a.shape[0], _STRIP):
        own, rest = slice(first, first + _STRIP), slice(first + _STRIP, None)
        strip = product(a[first:], b[:, own])
        out[first:, own], out[own, rest] = strip, strip[_STRIP:].T
    return out if bias is None else out.add_(bias)


def _suits_onednn(a: Tensor, b: Tensor, room: Tensor | None) -> bool:
    """In float32 it is up to twice as fast as `mm` on AMD processors, but it copies what `mm` takes as it is."""
    (rows, inner), columns = a.shape, b.shape[1]
    return (
        rows * inner * columns >= _ONEDNN_MIN_WORK
        and min(rows, inner) >= 8
        and (a.is_contiguous() or min(rows, columns // 2) >= _WORTH_A_COPY)
        and (_is_dense(b) or rows >= _WORTH_A_COPY)
        and (room is None or (inner >= _WORTH_A_COPY and room.nbytes < _FRESH_BYTES))
        and (_ONEDNN and a.is_cpu and a.dtype == torch.float32)
    )


def _is_dense(matrix: Tensor) -> bool:
    return matrix.is_contiguous() or matrix.T.is_contiguous()


def linear(a: Tensor, b: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    """activation(a @ b + bias) by oneDNN, which rounds to the operands' dtype only at the end."""
    if not _is_dense(b):  # other layouts take its reference loops
        b = b.T.contiguous().T if b.stride(0) == 1 else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a, b.T, bias, activation, [], "")


def gradient_dtype(requested: torch.dtype, like: Array) -> torch.dtype:
    """The dtype of a head's kept exponentials and backward products: bfloat16 where it is asked for and is faster."""
    if requested == torch.bfloat16 and isinstance(like, Tensor) and like.is_cpu and _NATIVE_BF16:
        return requested
    return accumulator(requested)


def add_rows(out: Array, rows: Array, values: Array) -> None:
    """out[rows] += values, with the same bits every time, and one rounding for a repeated row."""
    out, rows, values = xp.shared(out, False), xp.shared(rows, False), xp.shared(values, False)
    if out.dtype != values.dtype:
        slots = torch.searchsorted(rows.sort().values, rows)
        sums = torch.zeros_like(values)
        add_rows(sums, slots, values)
        out[rows] = (out[rows] + sums[slots]).to(out.dtype)
    elif out.is_cpu:
        out.index_add_(0, rows, values)
    else:  # on CUDA this sorts, where index_add_ uses atomics
        out.index_put_((rows,), values, accumulate=True)


def first_minimum(values: Array) -> Array:
    """Along the last axis, which is kept. NumPy's is vectorised, and PyTorch's is not."""
    if on_host(values):
        return xp.beside(xp.shared(values, numpy=True).argmin(-1, keepdims=True), values)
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


def length_of(vectors: Array, normalize: bool = True) -> Array:
    """[N, 1]: what each row is divided by. NaN for a row that is not finite."""
    norm = xp.row_norm(vectors)
    return divisor(norm) if normalize else norm - norm + 1.0


def marked(mask: Array) -> Array:
    """The mask, or None where the host can see that it marks nothing."""
    if isinstance(mask, Tensor):
        return mask if not on_host(mask) or mask.numpy().any() else None
    return mask if np.count_nonzero(mask) else None


def without(values: Array, dropped: Array) -> Array:
    """Zeros in the dropped rows, even where they held NaN. None drops no row."""
    if dropped is None:
        return values
    return xp.where(dropped.reshape(-1, *[1] * (values.ndim - 1)), 0.0, values)


def tile_elements(like: Array) -> int:
    """How large a tile should be: within the cache on CPU, and worth a launch elsewhere."""
    return 2**25 if isinstance(like, Tensor) and not like.is_cpu else 2**20
