"""Formulas as Triton functions."""

from functools import cache
from types import FunctionType, GenericAlias
from typing import Any

import triton
import triton.language as tl

from fastloss.formulas import FORMULAS, Formula
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant

# Triton evaluates the annotations of the arguments too, and takes only its own types there.
_TRITON_NAMES = {"xp": xp, "tl": tl, "Tensor": tl.tensor, "Formula": tl.constexpr, "bool": tl.constexpr}


@cache
def lowered(function: Formula) -> Any:
    """The same code, with Triton's `xp`, its constants and the formulas it calls in scope."""
    scope = function.__globals__ | _TRITON_NAMES
    scope |= {name: tl.tuple for name, value in scope.items() if isinstance(value, GenericAlias)}
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, (int, float)):
            scope[name] = Constant(value)
        elif isinstance(value, FunctionType) and value is FORMULAS.get(value.__name__):
            scope[name] = lowered(value)
    return triton.jit(FunctionType(function.__code__, scope, function.__name__))


def named(name: str) -> Any:
    return lowered(FORMULAS[name])
