"""Running a test's calls on one back end, on the device that suits it."""

from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import fastloss

HAS_GPU = torch.cuda.is_available()
KERNEL_DEVICE = "cuda" if HAS_GPU else "cpu"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


class Backend:
    def __init__(self, name):
        self.name = name
        self.device = KERNEL_DEVICE if name == "triton" else "cpu"

    def tensor(self, values, dtype=torch.float32):
        return (
            torch.as_tensor(values, dtype=dtype)
            .detach()
            .to(self.device)
            .clone()
            .requires_grad_(dtype.is_floating_point)
        )

    @contextmanager
    def audited(self):
        """Fails on a stray access, a race, an atomic, a read of unwritten memory or a host wait."""
        if self.name != "triton":
            yield None
        elif HAS_GPU:
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield None
            finally:
                torch.cuda.set_sync_debug_mode("default")
        else:
            from support.audit import interpreted

            with interpreted() as log:
                yield log
            assert not log.faults
            assert log.total("atomic_bytes") == 0

    def autocast(self, dtype):
        return nullcontext() if dtype in (torch.float32, torch.float64) else torch.autocast(self.device, dtype)


@contextmanager
def running_on(name):
    if name == "triton":
        pytest.importorskip("triton")
        import_module("support.interpreter")
    with fastloss.use_backend(name), np.errstate(all="ignore"):  # the interpreter is written in NumPy
        yield Backend(name)
