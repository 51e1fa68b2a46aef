"""`W.grad` while its gradient is deferred.

PyTorch's own code skips a parameter whose `grad` is None. So for that time the parameter has a subclass whose `grad`
looks at who is asking, and gives each the effect that a real gradient would have had.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

from torch import Tensor

from fastloss import _compat
from fastloss.core import callers, checks

_ZEROING = ("Module.zero_grad", "Optimizer.zero_grad")
_CLIPPING = ("clip_grad_norm_", _compat.CLIP_BY_NORM_CALL, "clip_grad_value_")
_READERS = frozenset([*_ZEROING, *_CLIPPING, *_compat.UNSCALING_CALLS, _compat.STEP_CALL])
_KEY = "deferred_gradient"


class Gradient(Protocol):
    def discard(self) -> None: ...
    def release(self) -> None: ...
    def settle(self) -> bool: ...
    def values(self, *, formed: bool) -> Tensor: ...


def accumulated(parameter: Tensor) -> Tensor | None:
    """What autograd has put in `grad`."""
    return Tensor.grad.__get__(parameter)  # type: ignore[union-attr]


def watch(parameter: Tensor, gradient: Gradient) -> None:
    if _KEY not in vars(parameter):
        parameter.__class__ = _watched_class(type(parameter))
    vars(parameter)[_KEY] = gradient


def unwatch(parameter: Tensor) -> None:
    if vars(parameter).pop(_KEY, None) is not None:
        parameter.__class__ = type(parameter).__bases__[0]


@cache
def _watched_class(base: type[Tensor]) -> type[Tensor]:
    members = {"__slots__": (), "__module__": base.__module__, "grad": property(_get_grad, _set_grad)}
    members |= {name: _unwatched(name) for name in ("__deepcopy__", "__reduce_ex__")}
    if base is Tensor:  # or the results of its operations would be of this class too
        members["__torch_function__"] = _compat.no_torch_function
    return type(base.__name__, (base,), members)


def _unwatched(name: str) -> Callable[..., Any]:
    def method(parameter: Tensor, *arguments: Any) -> Any:
        gradient = vars(parameter)[_KEY]
        unwatch(parameter)
        try:
            return getattr(parameter, name)(*arguments)
        finally:
            parameter.__dict__ = dict(vars(parameter))  # pickle has yet to write the old one
            watch(parameter, gradient)

    return method


@_compat.disable_compile
def _set_grad(parameter: Tensor, value: Tensor | None) -> None:
    Tensor.grad.__set__(parameter, value)  # type: ignore[union-attr]
    if value is None:
        vars(parameter)[_KEY].discard()


@_compat.disable_compile
def _get_grad(parameter: Tensor) -> Tensor | None:
    gradient: Gradient = vars(parameter)[_KEY]
    frame = next(callers.named(_READERS), None)
    if frame is None:
        return accumulated(parameter)
    reader = frame.f_code.co_qualname
    if reader in _ZEROING:
        gradient.discard()
    elif reader in _compat.UNSCALING_CALLS and gradient.settle():
        return _beside(parameter, gradient.values(formed=False))
    elif reader in _CLIPPING and frame.f_locals.get("max_norm") != math.inf:  # trainers log the norm in that way
        raise RuntimeError(
            "a weight in fuse= has no grad to clip: clip the other parameters alone, or the whole model with "
            "fastloss.distributed.clip_grad_norm_"
        )
    elif reader == _compat.STEP_CALL and not hasattr(frame.f_locals["args"][0], "fused_gradients"):
        gradient.release()
    return accumulated(parameter)


def _beside(parameter: Any, values: Tensor) -> Tensor:
    """GradScaler takes a group's gradients in one operation, which cannot mix DTensors with plain tensors."""
    if not checks.is_dtensor(parameter):
        return values
    dtensor: Any = type(parameter).__bases__[0]
    return dtensor.from_local(values, parameter.device_mesh, parameter.placements)
