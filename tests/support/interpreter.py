"""Importing this mends a fault of Triton's interpreter, for the whole process.

It gives a comparison's result the type of its operands. A scalar one then broadcasts as integers,
which Triton 3.9 refuses as a mask.
"""

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_splat = InterpreterBuilder.create_splat


def _splat_keeping_booleans(builder, shape, scalar):
    return _splat(builder, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


InterpreterBuilder.create_splat = _splat_keeping_booleans
