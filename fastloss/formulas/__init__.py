"""The mathematics, written once for both back ends.

A formula is a plain function of tensors that uses operators, `xp` and other formulas. The PyTorch
back end calls it as it is; `kernels.lowering` rebuilds it as a Triton function.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Formula = Callable[..., Any]
F = TypeVar("F", bound=Formula)

FORMULAS: dict[str, Formula] = {}


def formula(function: F) -> F:
    """Register a formula. Plans refer to it by name, as operators cannot take functions."""
    FORMULAS[function.__name__] = function
    return function
