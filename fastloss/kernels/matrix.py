"""The whole matrix of scaled cosines."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.access import Strided, at, block, ceil_div, strided, vectors
from fastloss.kernels.product import tile_product
from fastloss.kernels.tiles import fitted, precision, tiles_for


@triton.jit(do_not_specialize=["batch", "count"])
def matrix_kernel(
    operand: tl.tensor,
    row_factors: tl.tensor,
    weight: Strided,
    column_factors: tl.tensor,
    out: Strided,
    width: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row_blocks = tl.cdiv(batch, ROWS)
    rows, columns = block(tl.program_id(0) % row_blocks, ROWS), block(tl.program_id(0) // row_blocks, COLUMNS)
    row_valid, valid = rows < batch, columns < count
    dots, _ = tile_product(
        operand, rows, row_valid, weight, columns, valid, None, None, None, D, STEP, False, PRECISION
    )
    dots *= (
        tl.load(row_factors + rows, row_valid, 0.0)[:, None] * tl.load(column_factors + columns, valid, 0.0)[None, :]
    )
    tl.store(at(out, rows[:, None], columns[None, :]), dots, row_valid[:, None] & (columns < width)[None, :])


def matrix(operand: Tensor, row_factors: Tensor, weight: Tensor, column_factors: Tensor, out: Tensor) -> None:
    (batch, features), count = operand.shape, len(weight)
    shape = tiles_for(operand, operand.dtype).sweep
    if (out.shape[1] | out.stride(0)) % 16:  # unaligned stores hold an address for each element
        shape = shape._replace(rows=64)
    matrix_kernel[(ceil_div(batch, shape.rows) * ceil_div(count, shape.columns),)](
        *(operand, row_factors, vectors(weight), column_factors, strided(out), out.shape[1], batch, count, features),
        *(shape.rows, shape.columns, fitted(shape.step, features), precision(operand.dtype)),
        **shape.options,
    )
