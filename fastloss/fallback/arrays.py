"""Operations that take tensors or NumPy arrays alike.

On small inputs the time is in the calls, and NumPy's cost a fraction of PyTorch's. So the formulas and
the PyTorch back end use only operators and these functions, and small work on the CPU is handed to NumPy.
A function follows its first argument's library. Reductions keep their axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any  # a Tensor or an ndarray, whose stubs share too little to check

_HOST = "cpu"
_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


def on_host(a: Array) -> bool:
    """Whether the values may steer the code. Elsewhere, reading them would wait for the device."""
    return not isinstance(a, Tensor) or a.device.type == _HOST


def shared(a: Array, numpy: bool) -> Array:
    """A buffer of our own as an array or as a tensor, on the same memory."""
    if isinstance(a, Tensor):
        return a.numpy() if numpy else a
    return a if numpy or a is None else torch.from_numpy(a)


def given(a: Array, dtype: torch.dtype, numpy: bool = False) -> Array:
    """An input, or None, to read. With `numpy` a tensor is copied: memory that NumPy has seen can never be resized."""
    if isinstance(a, Tensor):
        return a.to(dtype, copy=True).numpy() if numpy else a.to(dtype)
    return a if a is None else a.astype(_NUMPY_DTYPES[dtype], copy=False)


def beside(a: Array, like: Array) -> Array:
    """`shared`, in the library of `like`."""
    return shared(a, not isinstance(like, Tensor))


def number(value: float | Tensor, like: Array) -> Array:
    """An option, in the library and dtype of `like`."""
    if isinstance(like, Tensor):
        return value.to(like.dtype) if isinstance(value, Tensor) else like.new_full((), value)
    return like.dtype.type(value.tolist() if isinstance(value, Tensor) else value)  # a [B] option stays an array


def _either(for_tensors: Callable[..., Any], for_arrays: Callable[..., Any]) -> Callable[..., Any]:
    def call(first: Array, *rest: Any, **options: Any) -> Array:
        return (for_tensors if isinstance(first, Tensor) else for_arrays)(first, *rest, **options)

    return call


def _fused(for_tensors: Callable[[Tensor], Tensor], for_arrays: Callable[[Array], Array]) -> Callable[..., Any]:
    """For what PyTorch does in one vectorised pass and NumPy does not: only the shortest arrays stay NumPy's."""
    return _either(for_tensors, lambda a: for_arrays(a) if a.size < 1024 else for_tensors(torch.from_numpy(a)).numpy())


abs = _either(torch.abs, np.abs)
atan2 = _either(torch.atan2, np.arctan2)
cos = _either(torch.cos, np.cos)
exp2 = _either(torch.exp2, np.exp2)
floor = _either(torch.floor, np.floor)
log = _either(torch.log, np.log)
log2 = _either(torch.log2, np.log2)
sin = _either(torch.sin, np.sin)
sqrt = _either(torch.sqrt, np.sqrt)
sigmoid = _fused(torch.sigmoid, lambda z: np.reciprocal(np.exp(-z) + 1.0))
softplus = _fused(lambda z: torch.nn.functional.softplus(z, threshold=40), lambda z: np.logaddexp(z, 0.0))

add = _either(torch.add, np.add)
subtract = _either(torch.sub, np.subtract)
multiply = _either(torch.mul, np.multiply)
divide = _either(torch.div, np.divide)
negative = _either(torch.neg, np.negative)
maximum = _either(torch.clamp_min, np.maximum)
minimum = _either(torch.clamp_max, np.minimum)
just_below = _either(lambda a: a.nextafter(a.new_full((), -np.inf)), lambda a: np.nextafter(a, -np.inf))

# With `out` these give ones and zeros. On CPU, multiplying by those is ten times as fast as `where`.
equal = _either(torch.eq, np.equal)
greater = _either(torch.gt, np.greater)
at_most = _either(torch.le, np.less_equal)
where = _either(torch.where, np.where)

empty_like = _either(torch.empty_like, np.empty_like)
zeros_like = _either(torch.zeros_like, lambda a: np.zeros(a.shape, a.dtype))
contiguous = _either(Tensor.contiguous, np.ascontiguousarray)
copy = _either(Tensor.clone, np.ndarray.copy)
stable_order = _either(lambda a: a.argsort(stable=True), lambda a: a.argsort(kind="stable"))
take = _either(lambda a, rows: a.index_select(0, rows), lambda a, rows: a.take(rows, 0))
finite_or_zero = _either(lambda a: a.nan_to_num_(0.0, 0.0, 0.0), lambda a: fill(a, ~np.isfinite(a), 0.0))

sum = _either(lambda a, axis: a.sum(axis, True), lambda a, axis: np.add.reduce(a, axis, keepdims=True))
amax = _either(lambda a, axis: a.amax(axis, True), lambda a, axis: np.maximum.reduce(a, axis, keepdims=True))
amin = _either(lambda a, axis: a.amin(axis, True), lambda a, axis: np.minimum.reduce(a, axis, keepdims=True))


def above(a: Array, b: Array | float) -> Array:
    """1.0 where a > b, else 0.0."""
    return greater(a, b, out=empty_like(a))


def fill(a: Array, mask: Array, value: float) -> Array:
    """In place."""
    if isinstance(a, Tensor):
        return a.masked_fill_(mask, value)
    np.copyto(a, value, where=mask)
    return a


def empty(like: Array, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Array:
    if isinstance(like, Tensor):
        return like.new_empty(shape, dtype=dtype)  # type: ignore[arg-type]
    return np.empty(shape, like.dtype if dtype is None else _NUMPY_DTYPES[dtype])


def arange(like: Array, count: int) -> Array:
    return torch.arange(count, device=like.device) if isinstance(like, Tensor) else np.arange(count)


def cast(a: Array, like: Array) -> Array:
    return a.to(like.dtype) if isinstance(a, Tensor) else a.astype(like.dtype, copy=False)


def concatenate(parts: list[Array], axis: int) -> Array:
    return (torch.cat if isinstance(parts[0], Tensor) else np.concatenate)(parts, axis)


def add_product(a: Array, b: Array, c: Array | float, out: Array = None) -> Array:
    """a + b * c, which PyTorch does in one pass."""
    if not isinstance(a, Tensor):
        return np.add(a, b * c, out=out)
    return torch.addcmul(a, b, c, out=out) if isinstance(c, Tensor) else torch.add(a, b, alpha=c, out=out)


def row_dot(a: Array, b: Array) -> Array:
    """[N, D] and [N, D] to [N, 1]."""
    return (a * b).sum(-1, keepdim=True) if isinstance(a, Tensor) else (a[..., None, :] @ b[..., None])[..., 0]


def row_norm(a: Array) -> Array:
    if not isinstance(a, Tensor):
        return np.sqrt(row_dot(a, a))
    if a.stride(-1) != 1 and not a.requires_grad:  # `vector_norm` is five times slower across memory
        return row_dot(a, a).sqrt_()
    return torch.linalg.vector_norm(a, dim=-1, keepdim=True)


def gather(a: Array, index: Array) -> Array:
    """a[i, index[i, k]]."""
    return a.gather(1, index) if isinstance(a, Tensor) else a.take(_flat(a, index))


def scatter_add(out: Array, index: Array, values: Array) -> Array:
    """out[i, index[i, k]] += values[i, k], in a contiguous `out`."""
    if isinstance(out, Tensor):
        return out.scatter_add_(1, index, values)
    np.add.at(out.reshape(-1), _flat(out, index).ravel(), values.ravel())
    return out


def _flat(a: np.ndarray, index: np.ndarray) -> np.ndarray:
    return index + np.arange(0, a.size, a.shape[1])[:, None]
