"""Queries or gallery rows as an operand."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import Operand, SearchPlan
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Matrix, as_matrix, at, block
from fastloss.kernels.common.device import check_runnable
from fastloss.kernels.common.rows import divisor, row_block
from fastloss.kernels.gemm.operands import FLOAT16, Planes, as_planes, full_precision, store_rows


@triton.jit(do_not_specialize=["count"])
def search_operand_kernel(
    x: Matrix,
    operand: Planes,
    factors: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows, features = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, FEATURES)[None, :]
    values = tl.load(at(x, rows, features), (rows < count) & (features < D), 0.0).to(tl.float32)
    norm = xp.row_norm(values)
    factor = store_rows(operand, rows, features, values, norm, rows < count)
    if NORMALIZE:
        factor /= divisor(norm)
    tl.store(factors + rows, factor, rows < count)


def search_operand(plan: SearchPlan, x: Tensor, *, left: bool) -> Operand:
    """One float16 plane holds a half-precision row exactly."""
    check_runnable(x)
    (count, features), shape = x.shape, row_block(x.shape[1])
    precision = FLOAT16 if plan.product == torch.float16 else full_precision()
    values = precision.operand(x, count, features, forward=True, left=left)
    factors = x.new_empty(count, dtype=torch.float32)
    search_operand_kernel[shape.grid(count)](
        x=as_matrix(x),
        operand=as_planes(values),
        factors=factors,
        count=count,
        NORMALIZE=plan.normalize,
        **shape.options,
    )
    return Operand(values, factors)
