"""Where the CPU has something much faster than PyTorch's own operation."""

import ctypes
import mmap
import sys

import numpy as np
import torch
from torch import Tensor

from fastloss import _compat

_ONEDNN = torch.backends.mkldnn.is_available()
HAS_BFLOAT16 = _ONEDNN and _compat.cpu_has_bfloat16()

_HUGE_PAGE = 2**21
_WORTH_A_COPY = 96  # multiply-adds that oneDNN must do on an element to earn back copying it
_CACHED_SCORES = 2**17  # fit the second-level cache with their masks
_NARROW = 16  # columns that fill a vector register


def on_huge_pages(empty: Tensor) -> Tensor:
    """Ask Linux to back a new tensor with huge pages: faulting in small ones costs more than filling them."""
    if sys.platform == "linux" and type(empty) is Tensor and empty.is_cpu and empty.nbytes >= 2 * _HUGE_PAGE:
        skipped = -empty.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(empty.data_ptr() + skipped), ctypes.c_size_t(empty.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return empty


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    """In float32 its product is up to twice as fast as `mm` on AMD processors, unless it is very small."""
    return _ONEDNN and a.is_cpu and a.dtype == torch.float32 and min(a.shape) >= 8 and b.numel() >= 256


def onednn_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if not _is_dense(b):  # other layouts take its reference loops
        b = b.T.contiguous().T if b.stride(0) == 1 else b.contiguous()
    return _compat.onednn_linear(a, b.T, bias)


def is_better_transposed(a: Tensor, b: Tensor) -> bool:
    """Where `a` is stored by columns, and `b` and the result are less to transpose than it is."""
    columns = b.shape[1]
    smaller = a.is_cpu and not a.is_contiguous() and columns * sum(a.shape) < a.numel()
    return smaller and not _NARROW <= columns < _WORTH_A_COPY


def first_minimum(values: Tensor) -> Tensor:
    """Along the last dimension, which is kept. NumPy's search is vectorised, and PyTorch's is not."""
    return torch.from_numpy(values.numpy().argmin(-1, keepdims=True))


def sorted_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort of non-negative float32 rows, and its permutation.

    Such floats order as their bits do, and NumPy sorts plain integers ten times as fast as PyTorch sorts anything.
    """
    keys = values.view(torch.int32).long()
    torch.add(torch.arange(values.shape[1]), keys, alpha=2**32, out=keys).numpy().sort()
    return (keys >> 32).int().view(torch.float32), keys.bitwise_and_(2**32 - 1)


def sorted_values(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.numpy()))


def sifted(scores: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """How many scores are above each window, and those within any. PyTorch's masks are several times as slow."""
    above, inside, matrix, bounds = np.zeros(len(windows), np.int64), [], scores.numpy(), windows.tolist()
    rows = max(_CACHED_SCORES // matrix.shape[1], 1)
    for first in range(0, len(matrix), rows):
        values = matrix[first : first + rows].ravel()
        for window, (low, high) in enumerate(bounds):
            over = values >= high
            inside.append(values[((values >= low) ^ over).nonzero()])
            above[window] += (count := np.count_nonzero(over))
            if count * 16 < len(values):  # the windows ascend
                values = values[over.nonzero()]
    return torch.from_numpy(above), torch.from_numpy(np.concatenate(inside))


def _is_dense(matrix: Tensor) -> bool:
    return matrix.is_contiguous() or matrix.T.is_contiguous()
