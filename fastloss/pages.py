"""Large CPU buffers that are cheap to write for the first time.

A first write to fresh memory costs more than the arithmetic that fills it. So these buffers come
from NumPy, which asks Linux for huge pages where PyTorch does not, and a step reuses the last one's.
"""

import weakref

import numpy as np
import torch
from torch import Tensor

from fastloss import settings

_MIN_BYTES = 2**22
_MOST_IDLE_BYTES = 2**29
_LINE = 64
_idle: dict[int, np.ndarray] = {}  # by id; each access is one atomic operation


def release() -> None:
    _idle.clear()


def idle_bytes() -> int:
    return sum(memory.size for memory in _idle.copy().values())


def _keep(memory: np.ndarray) -> None:
    if idle_bytes() + memory.size <= min(_MOST_IDLE_BYTES, settings.workspace_limit()):
        _idle[id(memory)] = memory


def _take(size: int) -> np.ndarray | None:
    for key, memory in _idle.copy().items():
        if memory.size == size and _idle.pop(key, None) is not None:  # or another thread took it
            return memory
    return None


def warm(empty: Tensor) -> Tensor:
    """An empty tensor like this one."""
    if type(empty) is not Tensor or not empty.is_cpu or empty.nbytes < _MIN_BYTES:
        return empty
    size, layout = empty.nbytes, (empty.shape, empty.stride())
    empty.set_(torch.UntypedStorage(device="cpu"))  # gives its own memory back first
    if (memory := _take(size + _LINE)) is None:
        release()  # the sizes have changed
        memory = np.empty(size + _LINE, np.uint8)
    start = -memory.ctypes.data % _LINE
    view = memory[start : start + size]
    weakref.finalize(view, _keep, memory)
    return empty.set_(torch.from_numpy(view).untyped_storage(), 0, *layout)
