"""Matrix products, and the dtype of their operands.

A logit must not be rounded to half precision, since scale 64 would turn that into an error of several percent.
So the forward pass takes half operands only on CUDA and ROCm, where PyTorch can return their product in float32.
"""

import math

import torch
from torch import Tensor

from fastloss.core.plans import accumulator
from fastloss.fallback import cpu
from fastloss.fallback.common import on_host

_HALF_DEVICES = ("cuda", "meta")  # meta tensors stand in for CUDA's when operations are counted
FLOAT16_HEADROOM = 14  # the largest value is moved to 2**14, which leaves 28 binary orders with all their digits


def operand_dtype(requested: torch.dtype, like: Tensor, *, normalized: bool) -> torch.dtype:
    """Unit vectors take float16 under either autocast: it is as fast as bfloat16, and has three more bits."""
    if requested.itemsize > 2 or like.device.type not in _HALF_DEVICES:
        return accumulator(requested)
    return torch.float16 if normalized else requested


def product(a: Tensor, b: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias. Half operands take no bias, and off the CPU give float32."""
    if a.itemsize == 2 and not on_host(a):
        return torch.mm(a, b, out_dtype=torch.float32) if _can_widen(a) else torch.mm(a.float(), b.float())
    if bias is None and cpu.is_better_transposed(a, b):
        return product(b.T.contiguous(), a.T).T
    if cpu.suits_onednn(a, b):
        return cpu.onednn_product(a, b, bias)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def _can_widen(half: Tensor) -> bool:
    """PyTorch refuses `out_dtype` in these three cases."""
    if torch.version.hip is not None and str(torch.backends.cuda.preferred_blas_library()).endswith(".Ck"):
        return False
    if half.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return not half.is_cuda or torch.cuda.get_device_capability(half.device)[0] >= 8


def fit_range(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Gradients of any size as an operand, and for float16 the factor that undoes their scaling."""
    if dtype != torch.float16:
        return values.to(dtype), None
    largest = torch.linalg.vector_norm(values, torch.inf).nan_to_num_(1.0, 1.0)
    factor = largest.mul_(2.0**-FLOAT16_HEADROOM).clamp_min_(torch.finfo(values.dtype).tiny)
    return torch.div(values, factor, out=torch.empty_like(values, dtype=dtype)), factor


def times(values: Tensor, *factors: Tensor | None) -> Tensor:
    """In place, and in one pass. The factors are small, and None stands for 1."""
    given = [factor for factor in factors if factor is not None]
    return values.mul_(math.prod(given[1:], start=given[0])) if given else values
