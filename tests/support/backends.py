"""Running a test's calls on one back end, on the device that suits it."""

from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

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
        self.device = "cpu" if name == "torch" else KERNEL_DEVICE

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
        if self.name != "triton" and self.device == "cpu":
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


def _widening_mm(a, b, *, out_dtype=None, mm=torch.mm):
    return mm(a, b) if out_dtype is None else mm(a.to(out_dtype), b.to(out_dtype))


@contextmanager
def _cpu_as_gpu():
    """CPU tensors take the PyTorch back end's branches for CUDA: no look at a value, and half-precision operands."""
    with (
        patch("fastloss.fallback.common._HOST", "none"),
        patch("fastloss.fallback.products._HALF_DEVICES", ("cpu",)),
        patch("torch.mm", _widening_mm),
    ):
        yield


@contextmanager
def running_on(name):
    """The name is a back end's, or "torch-gpu" for the PyTorch back end as it runs on a GPU."""
    if name == "triton":
        pytest.importorskip("triton")
        import_module("support.interpreter")
    with (
        fastloss.use_backend(name.removesuffix("-gpu")),
        _cpu_as_gpu() if name == "torch-gpu" and not HAS_GPU else nullcontext(),
        np.errstate(all="ignore"),  # the interpreter is written in NumPy
    ):
        yield Backend(name)


def backend_fixture(*names):
    """Runs a test on each. Kernels run on the GPU if there is one, else audited in the interpreter."""

    @pytest.fixture(params=names)
    def running(request):
        with running_on(request.param) as backend:
            yield backend

    return running
