"""What the launchers need to know of the device that runs their kernels."""

from functools import cache

import torch
import triton
from torch import Tensor

INTERPRETED_CAPABILITY = 90  # whose tiles the interpreter takes
INTERPRETER_KNOWS_BFLOAT16 = False  # the tests mend Triton's interpreter, and then set this
_H100_MULTIPROCESSORS = 132


@cache
def _gpu_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def capability(like: Tensor) -> int:
    """90 for an H100."""
    if like.is_cuda:
        return _gpu_capability(like.device)
    if triton.knobs.runtime.interpret:
        return INTERPRETED_CAPABILITY
    try:
        return triton.runtime.driver.active.get_current_target().arch
    except RuntimeError as error:
        raise RuntimeError(
            "the triton back end runs CPU tensors only in Triton's interpreter: start Python with TRITON_INTERPRET=1"
        ) from error


def multiprocessors(like: Tensor) -> int:
    return (
        torch.cuda.get_device_properties(like.device).multi_processor_count if like.is_cuda else _H100_MULTIPROCESSORS
    )


def check_runnable(like: Tensor, *arguments: object) -> None:
    """Raise before the first launch if the kernels could not run, or not rightly, on these tensors and dtypes."""
    if not triton.knobs.runtime.interpret:
        capability(like)
    elif not INTERPRETER_KNOWS_BFLOAT16 and torch.bfloat16 in [getattr(a, "dtype", a) for a in (like, *arguments)]:
        raise RuntimeError(
            "Triton's interpreter computes wrong values in bfloat16: use float32 or float16, or unset TRITON_INTERPRET"
        )
