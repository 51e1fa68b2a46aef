"""Sum a loss's row terms, in one launch and a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import field, launch_options

_LAUNCH = launch_options(warps=4, fuse_multiply_adds=False)


@triton.jit
def store_terms(
    terms: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    valid: tl.tensor,
    first_part: tl.tensor,
    second_part: tl.tensor,
    first_count: tl.tensor,
    second_count: tl.tensor,
) -> None:
    """`terms` is [4, B]: each row's two parts of the loss, then what each part adds to its divisor."""
    tl.store(field(terms, 0, rows, batch), first_part, valid)
    tl.store(field(terms, 1, rows, batch), second_part, valid)
    tl.store(field(terms, 2, rows, batch), first_count, valid)
    tl.store(field(terms, 3, rows, batch), second_count, valid)


@triton.jit(do_not_specialize=["batch", "mean"])
def reduce_kernel(
    terms: tl.tensor,
    loss: tl.tensor,
    divisors: tl.tensor,
    batch: tl.tensor,
    mean: tl.tensor,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    parts, stride = tl.arange(0, 2), batch.to(tl.int64)
    losses = tl.zeros([2, ROWS], tl.float32)
    counts = tl.zeros([2, ROWS], tl.float32)
    for start in range(0, batch, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        pointers, valid = terms + parts[:, None] * stride + rows[None, :], rows < batch
        values = tl.load(pointers, valid[None, :], 0.0)
        losses += values
        counts += tl.load(pointers + 2 * stride, valid[None, :], 0.0)
        if PER_ROW:
            tl.store(loss + rows, tl.sum(values, 0), valid)
    divisor = tl.where(mean != 0, tl.maximum(tl.sum(counts, 1), 1.0), 1.0)
    tl.store(divisors + parts, divisor)
    if not PER_ROW:
        tl.store(loss, tl.sum(tl.sum(losses, 1) / divisor))


def reduce_terms(reduction: str, terms: Tensor, loss: Tensor, divisors: Tensor) -> None:
    if terms.shape[1]:
        reduce_kernel[(1,)](
            terms=terms,
            loss=loss,
            divisors=divisors,
            batch=terms.shape[1],
            mean=int(reduction == "mean"),
            PER_ROW=reduction == "none",
            ROWS=512,
            **_LAUNCH,
        )
    else:
        loss.zero_()
        divisors.fill_(1.0)
