"""The functions of `fastloss.formulas` as Triton functions."""

from collections.abc import Callable
from functools import cache
from types import FunctionType, GenericAlias
from typing import Any

import triton
import triton.language as tl

from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant, Matrix

# Triton evaluates the annotations of the arguments too, and takes only its own types there.
_TRITON_NAMES = {"xp": xp, "tl": tl, "Tensor": tl.tensor, "Callable": tl.constexpr, "bool": tl.constexpr}


@cache
def lowered(function: Callable) -> Any:
    """The same code, with Triton's `xp`, its constants and the functions that it calls in scope."""
    scope = function.__globals__ | _TRITON_NAMES
    scope |= {name: tl.tuple for name, value in scope.items() if isinstance(value, GenericAlias)}
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, (int, float)):
            scope[name] = Constant(value)
        elif isinstance(value, FunctionType):
            scope[name] = lowered(value)
    return triton.jit(FunctionType(function.__code__, scope, function.__name__))


@triton.jit
def read_numbers(table: Matrix, rows: tl.tensor, valid: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A formula's `numbers` for these rows, from a [COUNT, B] table."""
    pointers = table.data + rows.to(tl.int64) * table.column_stride
    numbers = (tl.load(pointers, valid, 1.0),)
    for _ in tl.static_range(1, COUNT):
        pointers += table.row_stride
        numbers = numbers + (tl.load(pointers, valid, 1.0),)  # type: ignore[assignment]  # noqa: RUF005
    return numbers
