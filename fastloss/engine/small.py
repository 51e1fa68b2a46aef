"""A small call on the CPU runs its autograd Function on NumPy arrays, from the inputs to the gradients.

Tensors are copied on the way in and out, since memory that NumPy has seen can never be resized.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastloss import checks

_WIDENED = {torch.bfloat16: torch.float32, torch.float16: torch.float32}  # autograd rounds their gradients back


class _Context:
    """What a Function asks of its `ctx`. It holds copies, so it need not watch for changes to the inputs."""

    constant: tuple[np.ndarray, ...] = ()

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *arrays: np.ndarray | None) -> None:
        self.saved_tensors = arrays

    def mark_non_differentiable(self, *arrays: np.ndarray) -> None:
        self.constant = arrays

    def set_materialize_grads(self, materialize: bool) -> None:
        pass


def _arrays(values: tuple[Any, ...]) -> list[Any]:
    return [
        (v.to(_WIDENED[v.dtype]) if v.dtype in _WIDENED else v.clone()).numpy() if isinstance(v, Tensor) else v
        for v in values
    ]


def _tensors(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([v if v is None or isinstance(v, Tensor) else torch.from_numpy(np.asarray(v)).clone() for v in values])


def on_numpy(function: Any) -> type[torch.autograd.Function]:
    """The same Function. Its `forward` returns a tuple, with any results that carry no gradient last."""

    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.inner = inner = _Context(ctx.needs_input_grad)
        with np.errstate(all="ignore"), torch._C._DisableAutocast():
            results = function.forward(inner, *_arrays(arguments))
        tensors = _tensors(results)
        if inner.constant:
            ctx.mark_non_differentiable(*tensors[-len(inner.constant) :])
        ctx.set_materialize_grads(False)
        return tensors

    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(backward)(ctx, *upstream)
        checks.first_derivative()
        if all(gradient is None for gradient in upstream):
            return (None,) * len(ctx.needs_input_grad)
        if (inner := ctx.inner) is None:
            raise RuntimeError("Trying to backward through the graph a second time: pass retain_graph=True the first")
        with np.errstate(all="ignore"), torch._C._DisableAutocast():
            gradients = _tensors(function.backward(inner, *_arrays(upstream)))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.inner = None
        return gradients

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"{function.__name__}OnNumpy", (torch.autograd.Function,), methods)
