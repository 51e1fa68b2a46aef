"""What code for both back ends may call, on Triton blocks. Names not defined here are `triton.language`'s.

The trigonometry is polynomial: the interpreter has no libdevice, and libdevice's sine keeps a stack
frame for huge arguments.
"""

from typing import Any

import triton
import triton.language as tl


def __getattr__(name: str) -> Any:
    return getattr(tl, name)  # looked up late, because the interpreter swaps these for each launch


@triton.jit
def row_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a * b, 1, keep_dims=True)


@triton.jit
def row_norm(a: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(tl.sum(a * a, 1, keep_dims=True))


@triton.jit
def constant(value: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.zeros_like(like) + value


@triton.jit
def log1p(z: tl.tensor) -> tl.tensor:
    rounded = (1.0 + z) - 1.0  # the ratio below undoes this rounding
    return tl.where(rounded == 0.0, z, tl.log(1.0 + z) * tl.where(rounded == z, 1.0, z / rounded))


@triton.jit
def pow(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    exponent += tl.zeros_like(base)
    size = tl.where(exponent == 0.0, 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
    sign = tl.where(exponent == tl.floor(exponent), _alternating(exponent), float("nan"))
    return tl.where(base < 0.0, sign * size, size)


@triton.jit
def above(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a > b, 1.0, 0.0)


@triton.jit
def add_scaled(a: tl.tensor, b: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return a + factor * b


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(z))
    return tl.where(z > 0.0, 1.0, small) / (1.0 + small)


@triton.jit
def softplus(z: tl.tensor) -> tl.tensor:
    # log(1 + t) = 2 atanh(u) with u = t / (2 + t) <= 1/3, which keeps the digits of a tiny t.
    small = tl.exp(-tl.abs(z))
    u = small / (2.0 + small)
    series = tl.zeros_like(u)
    for n in tl.static_range(8):
        series = series * (u * u) + 1.0 / (15 - 2 * n)
    return tl.maximum(z, 0.0) + 2.0 * u * series


@triton.jit
def _sine_of_remainder(angle: tl.tensor, half_turns: tl.tensor) -> tl.tensor:
    """sin(angle - pi * half_turns), where that difference is within [-pi/2, pi/2]."""
    r = (angle - half_turns * 3.140625) - half_turns * 9.67653589793e-4  # the first product is exact
    series = tl.zeros_like(r) + 1.0
    for n in tl.static_range(6):
        series = 1.0 - series * (r * r) * (1.0 / ((12 - 2 * n) * (13 - 2 * n)))
    return r * series


@triton.jit
def _alternating(n: tl.tensor) -> tl.tensor:
    return 1.0 - 2.0 * (n - 2.0 * tl.floor(n * 0.5))


@triton.jit
def sin(angle: tl.tensor) -> tl.tensor:
    n = tl.floor(angle * 0.3183098861837907 + 0.5)
    return _alternating(n) * _sine_of_remainder(angle, n)


@triton.jit
def cos(angle: tl.tensor) -> tl.tensor:
    n = tl.floor(angle * 0.3183098861837907)
    return -_alternating(n) * _sine_of_remainder(angle, n + 0.5)


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """For a point on the upper unit half circle: a rough guess, then two steps that each cube the error."""
    angle = 1.5707963267948966 * (1.0 - x / tl.maximum(tl.abs(x) + y, 1e-30))
    for _ in tl.static_range(2):
        angle += y * cos(angle) - x * sin(angle)
    return angle


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    return atan2(tl.sqrt((1.0 - x) * (1.0 + x)), x)
