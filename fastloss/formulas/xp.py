"""What a formula may call, on tensors or NumPy arrays. `kernels.xp` has the same names for Triton."""

from fastloss.arrays import (
    above,
    abs,
    atan2,
    cos,
    floor,
    log,
    maximum,
    minimum,
    row_dot,
    row_norm,
    sigmoid,
    sin,
    softplus,
    sqrt,
    where,
    zeros_like,
)

__all__ = [
    "above",
    "abs",
    "atan2",
    "cos",
    "floor",
    "log",
    "maximum",
    "minimum",
    "row_dot",
    "row_norm",
    "sigmoid",
    "sin",
    "softplus",
    "sqrt",
    "where",
    "zeros_like",
]
