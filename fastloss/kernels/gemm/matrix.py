"""A product of rows with rows that is stored whole: similarities, or logits."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss.kernels.common.arguments import Matrix, Vector, as_matrix, as_vector, at, ceil_div
from fastloss.kernels.gemm.loop import Window, gemm_arguments, product
from fastloss.kernels.gemm.tiles import fitted, tiles_for


@triton.jit
def row_products(
    left: tl.tuple,
    right: tl.tuple,
    row_factors: tl.tensor,
    column_factors: Vector,
    batch: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GEMM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's block of scaled dot products, with its rows and columns."""
    row_blocks = tl.cdiv(batch, GEMM.rows)
    row, column = tl.program_id(0) % row_blocks * GEMM.rows, tl.program_id(0) // row_blocks * GEMM.columns
    window = Window(row=row, column=column, rows=batch, columns=count, depth=WIDTH, right_offset=0)
    dots = product(left, right, window, 0, WIDTH, GEMM)
    rows, columns = row + tl.arange(0, GEMM.rows), column + tl.arange(0, GEMM.columns)
    dots *= tl.load(row_factors + rows, rows < batch, 0.0)[:, None]
    if column_factors is not None:
        dots *= tl.load(column_factors.data + columns * column_factors.stride, columns < count, 0.0)[None, :]
    return dots, rows, columns


@triton.jit(do_not_specialize=["row_factors", "batch", "count"])
def matrix_kernel(
    left: tl.tuple,
    right: tl.tuple,
    row_factors: tl.tensor,
    column_factors: Vector,
    out: Matrix,
    out_columns: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    dots, rows, columns = row_products(left, right, row_factors, column_factors, batch, count, WIDTH, GEMM)
    tl.store(at(out, rows[:, None], columns[None, :]), dots, (rows < batch)[:, None] & (columns < out_columns)[None, :])


def multiply_into_matrix(
    left: Tensor, right: Tensor, out: Tensor, *, row_factors: Tensor, column_factors: Tensor | None
) -> None:
    """out = left @ right.T, scaled. The column factors may be one number, and `out` may have padding columns."""
    (_, batch, width), count = left.shape, right.shape[1]
    tile = fitted(tiles_for(out).small, depth=width)
    matrix_kernel[(ceil_div(batch, tile.rows) * ceil_div(count, tile.columns),)](
        row_factors=row_factors,
        column_factors=as_vector(column_factors),
        out=as_matrix(out),
        out_columns=out.shape[1],
        batch=batch,
        count=count,
        WIDTH=width,
        **gemm_arguments(left, right, tile, right_transposed=True),
    )
