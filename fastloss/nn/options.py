"""Module options: plain attributes that are checked when set, and may change between steps."""

import copy
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fastloss import checks
from fastloss.checks import Checked, Rule


class LossModule(nn.Module):
    """A loss function with its keyword options as attributes.

    The options in `live_options` also sit in device buffers, so that a new value compiles nothing
    and reaches a captured CUDA graph. Options are not state: they stay out of the `state_dict`.
    """

    function: ClassVar[Any]
    live_options: ClassVar[dict[str, Rule]] = {}
    numbers: ClassVar[dict[str, Rule]] = {}  # for modules with no weights, which users do not move to the device
    choices: ClassVar[dict[str, Collection[str]]] = {"reduction": checks.REDUCTIONS}
    call_only: ClassVar[tuple[str, ...]] = ()  # keywords of the function that are inputs, not options

    def __init__(self) -> None:
        super().__init__()
        self._buffered: set[str] = set()

    def _set_options(self, options: dict[str, Any]) -> None:
        """Call this once the parameters exist: the buffers go to their device."""
        defaults = {k: v for k, v in type(self).function.__kwdefaults__.items() if k not in self.call_only}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}; it has {', '.join(defaults)}")
        self._option_names = tuple(defaults)
        for name, value in (defaults | options).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.live_options:
            self._set_live(name, value)
        elif name in self.numbers and value is not None and not isinstance(value, Tensor):
            checks.constant(name, value, self.numbers[name])
        elif name in self.choices and value is not None:
            checks.choice(name, value, self.choices[name])
        super().__setattr__(name, value)

    def _set_live(self, name: str, value: Any) -> None:
        if value is None or isinstance(value, Tensor):
            self._buffered.discard(name)
        else:
            number = checks.constant(name, value, self.live_options[name])
            if (buffer := self._buffers.get(f"_{name}")) is None:
                self._make_buffer(name, number)
            else:
                buffer.fill_(number)
            self._buffered.add(name)
        if not isinstance(value, nn.Parameter):
            self._parameters.pop(name, None)  # a learned option can be fixed again

    def _make_buffer(self, name: str, value: float) -> None:
        like = next(self.parameters(), torch.empty(0))
        dtype = torch.promote_types(like.dtype, torch.float32)
        self.register_buffer(f"_{name}", torch.full((), value, dtype=dtype, device=like.device), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moved or cast buffers are made anew: `.half()` would round them, and `to_empty` lose them."""
        before = {name: self._buffers.get(f"_{name}") for name in self.live_options}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if (now := self._buffers.get(f"_{name}")) is buffer:
                continue
            assert now is not None
            assert buffer is not None
            if now.device == buffer.device and torch.promote_types(now.dtype, torch.float32) == buffer.dtype:
                self._buffers[f"_{name}"] = buffer  # a captured graph may hold its address
            else:
                self._make_buffer(name, getattr(self, name) if name in self._buffered else 0.0)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy shares the process group, which cannot be copied."""
        group = getattr(self, "process_group", None)
        memo[id(group)], memo[id(self)] = group, type(self).__new__(type(self))
        memo[id(self)].__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return memo[id(self)]

    def _option(self, name: str) -> Any:
        return Checked(getattr(self, f"_{name}")) if name in self._buffered else getattr(self, name)

    def _options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return {**{name: self._option(name) for name in self._option_names}, **overrides}

    def extra_repr(self) -> str:
        defaults = type(self).function.__kwdefaults__
        values = {name: getattr(self, name) for name in self._option_names}
        return ", ".join(
            f"{name}={value!r}"
            for name, value in values.items()
            if not isinstance(value, Tensor) and (name in self.live_options | self.numbers or value != defaults[name])
        )


def advances(module: nn.Module) -> bool:
    """Whether this call is a new training step, rather than activation checkpointing repeating one."""
    return module.training and (torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1)
