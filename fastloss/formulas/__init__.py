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
    if FORMULAS.get(function.__name__, function).__module__ != function.__module__:
        raise ValueError(f"{FORMULAS[function.__name__].__module__} has a formula named {function.__name__} already")
    FORMULAS[function.__name__] = function
    return function
