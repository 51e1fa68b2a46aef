"""The two settings: which back end runs, and how much scratch memory it may use."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.forcing import force_backend, forced_backend

HAS_TRITON = find_spec("triton") is not None
TRITON_MAX_FEATURES = 4096  # the row kernels hold a whole embedding in registers

_workspace_limit: int | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end for this thread's calls within the block, and for their backward passes.

    Otherwise CUDA tensors on sm_80 or newer take Triton, and all others take PyTorch.

    Args:
        name: "triton" or "torch". Triton takes CPU tensors if Python was started with TRITON_INTERPRET=1.

    Example:
        >>> with fastloss.use_backend("torch"):
        ...     loss = fastloss.circle(torch.randn(8, 64), torch.arange(8) // 2)
    """
    checks.choice("backend", name, ("triton", "torch"))
    if name == "triton" and not HAS_TRITON:
        raise RuntimeError("the triton back end needs the triton package, which is not installed")
    previous = force_backend(name)
    try:
        yield
    finally:
        force_backend(previous)


@cache
def _builds_launcher() -> bool:
    """Triton compiles its launcher from C on first use, which needs a compiler, Python's headers and libcuda."""
    import triton

    try:
        one_for_all_kernels = hasattr(triton.runtime.driver.active.utils, "launch")
        compiler = triton.knobs.build.impl or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        if not (one_for_all_kernels or compiler):  # Triton 3.6 may have its driver cached, and not each launcher
            raise RuntimeError("Failed to find C compiler.")
    except Exception as error:
        warnings.warn(
            "fastloss takes its slower PyTorch back end, because Triton cannot build its launcher. That needs a C "
            f"compiler (gcc, clang or $CC) and Python's headers. {type(error).__name__}: {error}",
            stacklevel=1,
        )
        return False
    return True


@_compat.assume_constant_result
def _triton_launches() -> bool:
    import triton

    return triton.knobs.runtime.interpret or _builds_launcher()


def backend_for(x: Tensor, product: torch.dtype) -> str:
    """The back end that a call on the embeddings `x`, multiplied in `product`, takes."""
    suits_triton = product != torch.float64 and x.shape[-1] <= TRITON_MAX_FEATURES
    if (forced := forced_backend()) == "triton" and not suits_triton:
        raise ValueError(
            f"the triton back end takes float32, bfloat16 or float16 and up to {TRITON_MAX_FEATURES} "
            f"features, got {product} and {x.shape[-1]}"
        )
    if forced is not None:
        return forced
    on_nvidia = x.is_cuda and torch.version.hip is None
    if HAS_TRITON and suits_triton and on_nvidia and torch.cuda.get_device_capability(x.device)[0] >= 8:
        return "triton" if _triton_launches() else "torch"
    return "torch"


def set_workspace_limit(limit: int | None) -> None:
    """Bound the memory that a call uses beyond its inputs, its gradients and a few vectors.

    Work that does not fit is computed again in the backward pass, as accurately.

    Args:
        limit: In bytes. None restores the default, which is 1 GiB plus the size of the weights.

    Example:
        >>> fastloss.set_workspace_limit(256 * 2**20)
        >>> fastloss.set_workspace_limit(None)
    """
    global _workspace_limit
    if limit is not None:
        checks.integer("limit", limit, at_least=1)
    _workspace_limit = None if limit is None else int(limit)


def workspace_limit(weight: Tensor | None = None) -> int:
    """The limit in force for a call with these weights."""
    if _workspace_limit is not None:
        return _workspace_limit
    return 2**30 + (0 if weight is None else weight.numel() * weight.element_size())
