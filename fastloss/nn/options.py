"""Module options: attributes that are checked whenever they are set, and may change between steps."""

import copy
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.capture import Capturable, LiveNumber
from fastloss.core.checks import Checked, Rule
from fastloss.distributed.exchange import check_group
from fastloss.nn.recomputation import Call

_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "ignore_index": checks.integer,
    "label_smoothing": partial(checks.constant, rule=checks.FRACTION),
    "filter_above": checks.constant,
    "psi": checks.function,
    "class_weight": checks.floats,
    "hard_k": partial(checks.integer, at_least=0),
    "process_group": lambda _, group: check_group(group),
    **dict.fromkeys(("return_stats", "easy_margin", "straight_through", "include_positive"), checks.flag),
    **dict.fromkeys(("normalize", "soft", "sparse_grad", "symmetric"), checks.flag),
}
_ALWAYS_OPTIONAL = ("filter_above", "psi", "process_group", "class_weight")


class SharesGroup(nn.Module):
    """A deep copy shares the process group, which cannot be copied."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        group = getattr(self, "process_group", None)
        memo[id(group)], memo[id(self)] = group, type(self).__new__(type(self))
        memo[id(self)].__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return memo[id(self)]


class LossModule(Capturable, SharesGroup):
    """A loss function with its keyword options as attributes. Options are not state: the `state_dict` omits them."""

    function: ClassVar[Any]
    live_options: ClassVar[dict[str, Rule]] = {}  # a new value compiles nothing, and reaches a captured CUDA graph
    choices: ClassVar[dict[str, Collection[str]]] = {"reduction": checks.REDUCTIONS}
    optional: ClassVar[tuple[str, ...]] = ()  # those of the above that may be None
    call_only: ClassVar[tuple[str, ...]] = ()  # keywords of the function that are inputs, not options

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[str, LiveNumber] = {}

    def _set_options(self, options: dict[str, Any]) -> None:
        defaults = {k: v for k, v in type(self).function.__kwdefaults__.items() if k not in self.call_only}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}; it has {', '.join(defaults)}")
        self._option_names = tuple(defaults)
        for name, value in (defaults | options).items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self.live_options and name in self._live:
            return self._live[name].value
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        absent = value is None and name in self.optional + _ALWAYS_OPTIONAL
        if name in self.live_options:
            self._set_live(name, value if absent or isinstance(value, Tensor) else self._constant(name, value))
            return
        if name in self.choices and not absent:
            checks.choice(name, value, self.choices[name])
        elif name in _CHECKS and not absent:
            _CHECKS[name](name, value)
        super().__setattr__(name, value)

    def _constant(self, name: str, value: Any) -> float:
        return checks.constant(name, value, self.live_options[name])

    def _set_live(self, name: str, value: float | Tensor | None) -> None:
        if isinstance(value, float) and name in self._live:
            self._live[name].set(value)
            return
        self._refuse_stale(name, value)
        self._live.pop(name, None)
        vars(self).pop(name, None)
        if not isinstance(value, nn.Parameter):
            _compat.own_parameters(self).pop(name, None)  # a learned option can be fixed again
        if isinstance(value, float):
            self._live[name] = LiveNumber(value)
            self._place_options(_compat.own_parameters(self).get("weight"))
        else:
            super().__setattr__(name, value)

    def _place_options(self, like: Tensor | None) -> None:
        """Ahead of the first call, which cannot do it if it is compiled or captured."""
        if like is not None and not (like.is_cpu or like.is_meta):
            for number in self._live.values():
                number.place(like.device, like.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._place_options(fn(torch.empty(0, device="cpu")))
        return super()._apply(fn, recurse)

    def _option(self, name: str) -> Any:
        return Checked(self._live[name], self.live_options[name]) if name in self._live else getattr(self, name)

    def _options(self, call: Call, overrides: dict[str, Any]) -> dict[str, Any]:
        self._note_capture()
        options = {name: self._option(name) for name in self._option_names}
        if call.checkpointed:
            now = {name: getattr(self, name) for name in self._option_names}
            for name, first in call.once("options", lambda: now).items():
                if isinstance(first, float) and name in self.live_options:
                    if isinstance(now[name], Tensor) or now[name] != first:
                        options[name] = Checked(LiveNumber(first), self.live_options[name])
                else:
                    options[name] = first
        return {**options, **overrides}

    def extra_repr(self) -> str:
        defaults = type(self).function.__kwdefaults__
        values = {name: getattr(self, name) for name in self._option_names}
        shown = self.live_options.keys() - {"hard_margin"}  # even at their defaults
        return ", ".join(
            f"{name}={value!r}"
            for name, value in values.items()
            if not isinstance(value, Tensor) and (name in shown or value != defaults[name])
        )
