"""Activation checkpointing runs a call again in the backward pass, when the module's state has moved on.

So a first run leaves what it saw on the checkpoint's own object, which frees it with the graph, and the
repeat takes it from there.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastloss import _compat
from fastloss.core import callers

Value = TypeVar("Value")

_RUNS = frozenset(_compat.CHECKPOINT_FIRST_RUNS + _compat.CHECKPOINT_REPEATS)


class Call:
    """One call of a module, which is a first run or a repeat."""

    def __init__(self, module: nn.Module) -> None:
        self.checkpointed = self.repeats = False
        self._seen: dict[str, Any] = {}
        if not torch.compiler.is_compiling() and _may_be_checkpointed():
            self._join_checkpoints(id(module))
        self.training: bool = self._seen.setdefault("training", module.training)
        self.advances = self.training and not self.repeats  # whether it is to move the module's state on

    def _join_checkpoints(self, module: int) -> None:
        first_runs = []
        for frame in callers.named(_RUNS):
            if (log := _log_of(frame)) is None:
                continue
            if frame.f_code.co_qualname in _compat.CHECKPOINT_FIRST_RUNS:
                first_runs.append(log)
                continue
            if (seen := log.next_repeat(module)) is not None:
                self._seen, self.repeats = seen, True
            break
        for log in first_runs:  # a checkpoint inside one that is repeating makes a first run again
            log.calls.setdefault(module, []).append(self._seen)
        self.checkpointed = self.repeats or bool(first_runs)

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        """What `compute` gave on the first run. It must not be changed afterwards."""
        if name not in self._seen:
            self._seen[name] = compute()
        return self._seen[name]

    def read(self, state: Tensor) -> Tensor:
        """For a small tensor that a first run depends on. Raises in a repeat that has no record of that run."""
        if self.training and torch.compiler.is_compiling():
            return _outside_backward(state)
        if self.training:
            _refuse_backward()
        return state


class _Log:
    """What each module's calls within one checkpoint saw, in order."""

    def __init__(self) -> None:
        self.calls: dict[int, list[dict[str, Any]]] = {}
        self._repeated: dict[tuple[int, int], int] = {}

    def next_repeat(self, module: int) -> dict[str, Any] | None:
        key = module, _compat.backward_pass_id()  # each backward pass starts again
        place = self._repeated[key] = self._repeated.get(key, -1) + 1
        calls = self.calls.get(module, [])
        return calls[place] if place < len(calls) else None


def _log_of(frame: FrameType) -> _Log | None:
    owner = _compat.checkpoint_of(frame)
    return None if owner is None else vars(owner).setdefault("_fastloss_log", _Log())


def _in_backward() -> bool:
    return _compat.backward_pass_id() != -1


def _may_be_checkpointed() -> bool:
    """The reentrant form runs first without gradients, and the other under hooks on saved tensors."""
    return _compat.saved_tensors_are_hooked() or not torch.is_grad_enabled() or _in_backward()


def _refuse_backward() -> None:
    if _in_backward():
        raise RuntimeError(
            "this loss keeps state between steps, and the backward pass is running it again with no record of its "
            "first run: call it outside the checkpointed function, or use torch.utils.checkpoint without torch.compile"
        )


@torch.library.custom_op("fastloss::outside_backward", mutates_args=())
def _outside_backward(state: Tensor) -> Tensor:
    """A compiled graph runs none of the module's Python, so the refusal is one of its operators."""
    _refuse_backward()
    return state.clone()


_outside_backward.register_fake(torch.empty_like)
