"""How kernels receive and address their arguments. Every offset is 64-bit before it is multiplied.

In a kernel, a tuple's `data` is a pointer. Triton specialises on every integer inside a tuple, so sizes that change
from call to call are passed on their own, under `do_not_specialize`. Triton 3.6 cannot compare a tuple
that holds None, so such a tuple is always passed, and its first field says whether it is there. It also loses the
constants of a tuple that is nested beside tensors, so a tuple holds either tuples or tensors.
"""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.checks import Number


class Constant(tl.constexpr):
    """A global for kernels. Each launch compares every global with a copy, and `tl.constexpr` is slow at that."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __ne__(self, other: object) -> bool:
        return self is not other and super().__ne__(other)


class Vector(NamedTuple):
    data: Any
    stride: int


class Matrix(NamedTuple):
    data: Any
    row_stride: int
    column_stride: int


class Weights(NamedTuple):
    """[C, K, D], or [C, D] with one sub-center."""

    data: Any
    class_stride: int
    center_stride: int
    feature_stride: int


class Option(NamedTuple):
    """A number, a 0-d tensor or one value a row."""

    data: Any
    stride: int | None
    number: float | None


def as_vector(tensor: Tensor | None) -> Vector | None:
    return None if tensor is None else Vector(tensor, tensor.stride(0) if tensor.dim() else 0)


def as_matrix(tensor: Tensor | None) -> Matrix | None:
    return None if tensor is None else Matrix(tensor, *tensor.stride())


def as_weights(tensor: Tensor | None) -> Weights | None:
    if tensor is None:
        return None
    strides = tensor.stride()
    return Weights(tensor, strides[0], strides[1] if len(strides) == 3 else 0, strides[-1])


def as_option(value: Number) -> Option:
    if isinstance(value, Tensor):
        return Option(value, value.stride(0) if value.dim() else 0, None)
    return Option(None, None, float(value))


def as_numbers(values: tuple[Number, ...]) -> tuple[tuple[Any, ...], ...] | None:
    """A formula's: each is a `Vector`, or a number alone. Triton 3.6 takes no tuple of `Option`s."""
    return tuple(as_vector(v) if isinstance(v, Tensor) else (float(v),) for v in values) or None  # type: ignore[misc]


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def padded(count: int, multiple: int = 16) -> int:
    """A row length that keeps rows aligned, so that no kernel is compiled again for another size."""
    return (count + multiple - 1) // multiple * multiple


def launch_options(*, warps: int, stages: int = 3, fuse_multiply_adds: bool) -> dict[str, int]:
    """Fusion changes a kernel's bits and Triton's default for it changes, so every launch states it.

    Without `maxnreg`, ptxas may spill to stay within 128 registers.
    """
    return {"num_warps": warps, "num_stages": stages, "maxnreg": 255, "enable_fp_fusion": fuse_multiply_adds}


@triton.jit
def block(number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return number.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def at(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers to matrix[rows, columns]; the indices broadcast."""
    return matrix.data + rows.to(tl.int64) * matrix.row_stride + columns.to(tl.int64) * matrix.column_stride


@triton.jit
def weight_at(weights: Weights, classes: tl.tensor, center: tl.tensor, features: tl.tensor) -> tl.tensor:
    rows = classes.to(tl.int64) * weights.class_stride + tl.cast(center, tl.int64) * weights.center_stride
    return weights.data + rows + features.to(tl.int64) * weights.feature_stride


@triton.jit
def field(table: tl.tensor, FIELD: tl.constexpr, rows: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Pointers to table[FIELD, rows], where the table is contiguous and has `count` entries a field."""
    return table + FIELD * count.to(tl.int64) + rows


@triton.jit
def read_option(option: Option, rows: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if option.data is None:
        values = tl.zeros(rows.shape, tl.float32) + option.number
    else:
        values = tl.load(option.data + rows * option.stride, valid, 1.0).to(tl.float32)
    return values


@triton.jit
def read_given_number(number: tl.tuple, rows: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if len(number) == 1:
        values = tl.zeros(rows.shape, tl.float32) + number[0]
    else:
        values = tl.load(number[0] + rows * number[1], valid, 1.0).to(tl.float32)
    return values
