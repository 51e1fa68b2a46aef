"""The forward product loop, which every sweep shares, and a guard for the backward ones."""

import triton
import triton.language as tl

from fastloss.kernels.access import Strided, at


@triton.jit
def tile_product(
    operand: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    weight: Strided,
    columns: tl.tensor,
    column_valid: tl.tensor,
    copy: Strided,
    slots: tl.tensor,
    write: tl.tensor,
    D: tl.constexpr,
    STEP: tl.constexpr,
    NORMS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """operand[rows] @ weight[columns].T. On the way it can take the norms of the rounded weights,
    and store them in copy[slots] where `write` holds."""
    dots = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    squares = tl.zeros([columns.shape[0], STEP], tl.float32)
    features = tl.arange(0, STEP)[None, :]
    left = operand + rows[:, None] * D + features
    right = at(weight, columns[:, None], features)
    for start in range(0, D, STEP):
        inside = features < (STEP if D % STEP == 0 else D - start)
        a = tl.load(left, row_valid[:, None] & inside, 0.0)
        b = tl.load(right, column_valid[:, None] & inside, 0.0).to(a.dtype)
        if NORMS:
            squares += b.to(tl.float32) * b.to(tl.float32)
        if copy is not None:
            tl.store(at(copy, slots[:, None], start + features), b, write[:, None] & inside)
        dots = tl.dot(a, tl.trans(b), dots, input_precision=PRECISION)
        left += STEP
        right += tl.full([], STEP, tl.int64) * weight[2]
    return dots, tl.sqrt_rn(tl.sum(squares, 1))


@triton.jit
def awaited(dots: tl.tensor, WAIT: tl.constexpr) -> tl.tensor:
    """With WAIT, a use of the product, so that the loop waits for it. The constant is -0.0, so it is free."""
    return tl.fma(dots, 1.0, tl.full([], -1e-50, tl.float32)) if WAIT else dots
