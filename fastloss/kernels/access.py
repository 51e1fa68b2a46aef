"""How kernels receive and address their arguments. Every offset is 64-bit before it is multiplied."""

from functools import lru_cache
from typing import Self, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from fastloss.checks import Number

# A tensor followed by its strides. In a kernel the tensor is a pointer.
Strided: TypeAlias = tl.tuple
# (tensor or None, stride, value): an option that is a number, a 0-d tensor or one value a row.
Option: TypeAlias = tl.tuple


class Constant(tl.constexpr):
    """A global for kernels. Each launch compares every global with a copy, and `tl.constexpr` is slow at that."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __ne__(self, other: object) -> bool:
        return self is not other and super().__ne__(other)


def strided(tensor: Tensor | None) -> Strided:
    return None if tensor is None else (tensor, *tensor.stride())


@lru_cache
def _constants(values: tuple[int, ...]) -> tuple[tl.constexpr, ...]:
    return tuple(map(tl.constexpr, values))


def vectors(tensor: Tensor | None) -> Strided:
    """`strided` for rows of features. Where each row is contiguous the strides depend on the model
    alone, so they are compiled in, which frees the registers that would hold a pointer to each row."""
    if tensor is None or tensor.stride(-1) != 1:
        return strided(tensor)
    return tensor, *_constants(tensor.stride())


def option(value: Number) -> Option:
    if isinstance(value, Tensor):
        return value, value.stride(0) if value.dim() else 0, 0.0
    return None, 0, float(value)


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def padded(count: int, multiple: int = 16) -> int:
    """A leading dimension that keeps rows aligned, so that no kernel is compiled again for another size."""
    return ceil_div(count, multiple) * multiple


@triton.jit
def block(number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return number.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def within(features: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """features < D, inside an aligned block. It compiles to nothing where the blocks divide D."""
    return tl.full(features.shape, 1, tl.int1) if D % BLOCK == 0 else features < D


@triton.jit
def at(matrix: Strided, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers to matrix[rows, columns]; the indices broadcast."""
    return matrix[0] + rows.to(tl.int64) * matrix[1] + columns.to(tl.int64) * matrix[2]


@triton.jit
def read_option(value: Option, rows: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if value[0] is None:
        result = tl.zeros(rows.shape, tl.float32) + value[2]
    else:
        result = tl.load(value[0] + rows * value[1], valid, 1.0).to(tl.float32)
    return result


@triton.jit
def class_rows(classes: tl.tensor, slots: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The weight's rows at these places in the list of classes in use, and which of them exist."""
    valid = slots < count
    if classes is not None:
        slots = tl.load(classes + slots, valid, -1)
        valid = slots >= 0
    return slots, valid
