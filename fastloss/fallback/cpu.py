"""The two things that make large CPU calls faster than PyTorch's own operations do: huge pages and oneDNN's product."""

import ctypes
import mmap
import sys

from torch import Tensor

_HUGE_PAGE = 2**21


def on_huge_pages(empty: Tensor) -> Tensor:
    """Ask Linux to back a new tensor with huge pages: faulting in small ones costs more than filling them."""
    if sys.platform == "linux" and type(empty) is Tensor and empty.is_cpu and empty.nbytes >= 2 * _HUGE_PAGE:
        skipped = -empty.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(empty.data_ptr() + skipped), ctypes.c_size_t(empty.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return empty
