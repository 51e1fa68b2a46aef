"""An optimizer whose step costs what was sampled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from fastloss import _compat, settings
from fastloss.core import checks
from fastloss.ops.operators import backend_module

__all__ = ["SparseSGD"]


class SparseSGD(torch.optim.Optimizer):
    """`torch.optim.SGD` that leaves alone the rows a sparse gradient does not hold: they get no
    momentum and no decay in that step. Parameters with dense gradients take the ordinary step."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in options.items():
            checks.constant(name, float(value) if isinstance(value, Tensor) else value, checks.NON_NEGATIVE)
        if checks.flag("nesterov", nesterov) and not momentum:
            raise ValueError("nesterov needs a momentum above 0, got 0")
        super().__init__(params, options | {"nesterov": nesterov})

    @_compat.disable_compile
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        if any(g.is_sparse and (g.sparse_dim() != 1 or g.dim() > 3) for g in gradients):
            raise ValueError("a sparse gradient must hold whole rows of a parameter with at most 3 dimensions")
        for group in self.param_groups:
            stepped = [p for p in group["params"] if p.grad is not None]
            dense = [p for p in stepped if not p.grad.is_sparse]
            options = {name: group[name] for name in ("lr", "momentum", "weight_decay", "nesterov")}
            if dense:
                velocities = [self._velocity(p, group) for p in dense]
                sgd(dense, [p.grad for p in dense], velocities, dampening=0.0, maximize=False, **options)
            for parameter in stepped:
                if parameter.grad.is_sparse:
                    _step_rows(parameter, self._velocity(parameter, group), **options)
        return loss

    def _velocity(self, parameter: Tensor, group: dict[str, Any]) -> Tensor | None:
        if not group["momentum"]:
            return None
        if self.state[parameter].get("momentum_buffer") is None:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return self.state[parameter]["momentum_buffer"]


def _as_3d(tensor: Tensor) -> Tensor:
    return tensor[(slice(None), *[None] * (3 - tensor.dim()))]


def _step_rows(
    parameter: Tensor, velocity: Tensor | None, lr: float | Tensor, momentum: float, weight_decay: float, nesterov: bool
) -> None:
    gradient = parameter.grad
    assert gradient is not None
    rows = _compat.sparse_indices(gradient)[0]
    # Autograd forgets that a gradient's rows are distinct, and coalescing would copy them all.
    if not (gradient.is_coalesced() or (rows[1:] > rows[:-1]).all()):
        gradient = gradient.coalesce()
    if not _compat.sparse_values(gradient).numel():
        return
    weight, rate = _as_3d(parameter), lr.to(parameter.device).reshape(()) if isinstance(lr, Tensor) else lr
    with torch.cuda.device_of(weight):
        backend_module(settings.backend_for(weight, weight.dtype)).sgd_rows(
            *(weight, None if velocity is None else _as_3d(velocity)),
            *(
                _compat.sparse_indices(gradient)[0].contiguous(),
                _as_3d(_compat.sparse_values(gradient)),
                (rate, momentum, weight_decay),
                nesterov,
            ),
        )
    torch.autograd.graph.increment_version(parameter)  # a kernel's stores go unseen
