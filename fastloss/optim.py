"""Optimizers whose step costs what was sampled, and that can form a head's gradient as they apply it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.capture import refuse_host_tensor
from fastloss.core.plans import RowUpdate, accumulator
from fastloss.formulas import updates
from fastloss.formulas.updates import Coefficients
from fastloss.ops.deferred import DeferredGradient, deferred_gradient, own_rows
from fastloss.ops.grad_attribute import accumulated
from fastloss.ops.update import update_rows

__all__ = ["SparseAdamW", "SparseSGD"]

Group = dict[str, Any]
Rule = tuple[Callable[..., Any], list[str], Coefficients]  # the formula, the keys of its state, and its numbers


class _RowOptimizer(torch.optim.Optimizer):
    """Steps sparse and deferred gradients itself, and leaves dense ones to its `torch.optim` namesake."""

    fused_gradients: tuple[DeferredGradient, ...] = ()

    def _fuse(self, fuse: Tensor | Iterable[Tensor]) -> None:
        if self.defaults["differentiable"]:
            raise ValueError(f"{type(self).__name__} updates rows in place, so differentiable must be False")
        weights = [fuse] if isinstance(fuse, Tensor) else fuse
        if not isinstance(weights, Iterable):
            raise TypeError(f"fuse must be a list of weights, got {type(fuse).__name__}")
        weights, own = list(weights), {id(p) for group in self.param_groups for p in group["params"]}
        for weight in weights:
            if id(weight) not in own:
                came = f"a tensor of shape {list(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
                raise ValueError(f"fuse must list parameters of this optimizer, such as head.weight, got {came}")
        self.fused_gradients = tuple(map(DeferredGradient.fuse, weights))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for deferred in self.fused_gradients:  # a gradient of zeros would make the next step an unfused one
            deferred.parameter.grad = None
        super().zero_grad(set_to_none)

    @_compat.disable_compile
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            by_rows = [
                (group, parameter, gradient)
                for group in self.param_groups
                for parameter in group["params"]
                if (gradient := _row_gradient(group, parameter)) is not None
            ]
            self._step_dense(hidden={p: gradient for _, p, gradient in by_rows if isinstance(gradient, Tensor)})
            for group, parameter, gradient in by_rows:
                self._step_rows(group, parameter, gradient)
        return loss

    def _step_dense(self, hidden: dict[Tensor, Tensor]) -> None:
        for parameter in hidden:
            parameter.grad = None
        try:
            inspect.unwrap(super().step.__func__)(self)  # type: ignore[attr-defined]  # the wrappers would rerun hooks
        finally:
            for parameter, gradient in hidden.items():
                parameter.grad = gradient

    def _step_rows(self, group: Group, parameter: Tensor, gradient: Tensor | DeferredGradient) -> None:
        # With `fused=True`, GradScaler leaves these two rather than wait for the device.
        skip, scale = (_beside(parameter, getattr(self, name, None)) for name in ("found_inf", "grad_scale"))
        rule, keys, coefficients = self._advance(group, parameter, skip)
        state = self.state[parameter] if keys else {}
        for key in keys:
            if state.get(key) is None:
                state[key] = torch.zeros_like(parameter)
            elif parameter.is_contiguous():  # a loaded state may not be, and a head's view is taken of both alike
                state[key] = state[key].contiguous()
        tensors = (parameter, *(state[key] for key in keys))
        update = RowUpdate(rule=rule, tensors=tensors, coefficients=coefficients, skip=skip)
        factor = (-1.0 if group["maximize"] else 1.0) / (1.0 if scale is None else scale)
        scaled = group["maximize"] or scale is not None
        if isinstance(gradient, Tensor):
            update_rows(update, gradient * factor if scaled else gradient)
        else:
            if scaled:
                gradient.values(formed=False).mul_(factor)
            gradient.apply(update)
        torch.autograd.graph.increment_version([parameter, own_rows(parameter)])  # a kernel's stores go unseen

    def _advance(self, group: Group, parameter: Tensor, skip: Tensor | None) -> Rule:
        """Count a step for this parameter, and say how its rows move."""
        raise NotImplementedError


def _row_gradient(group: Group, parameter: Tensor) -> Tensor | DeferredGradient | None:
    """A gradient that is deferred or sparse. Raises before anything has changed if it cannot be applied."""
    deferred = deferred_gradient(parameter)
    gradient = deferred if deferred is not None and deferred.settle() else accumulated(parameter)
    if isinstance(gradient, DeferredGradient):
        gradient.check()
    elif gradient is None or not gradient.is_sparse:
        return None
    elif gradient.sparse_dim() != 1 or gradient.dim() > 3:
        raise ValueError("a sparse gradient must hold whole rows of a parameter with at most 3 dimensions")
    if isinstance(group["lr"], Tensor) and group["lr"].device != parameter.device:
        refuse_host_tensor("lr")
    return gradient


def _beside(parameter: Tensor, value: Any) -> Any:
    """A tensor as 0-d on the parameter's device, or as a number if the host has it."""
    if not isinstance(value, Tensor):
        return value
    if value.is_cpu and not parameter.is_cpu:
        return value.item()
    return own_rows(value).to(parameter.device).reshape(())


class SparseSGD(_RowOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with its arguments and `state_dict`, that leaves alone the rows that a step did not use.

    Rows outside a sparse gradient get no momentum and no decay in that step. Dense gradients take the ordinary step.

    Args:
        fuse: Parameters that heads take as `W`. Their `grad` stays None, and `step()` forms the gradient and applies it
            in one pass. If the head samples, only the classes in use move.

    Example:
        >>> head = fastloss.nn.ArcFace(1000, 64)
        >>> optimizer = fastloss.optim.SparseSGD(head.parameters(), lr=0.1, momentum=0.9, fuse=[head.weight])
        >>> head(torch.randn(8, 64), torch.arange(8)).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        fuse: Tensor | Iterable[Tensor] = (),
    ) -> None:
        for name, value in {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}.items():
            checks.constant(name, float(value) if isinstance(value, Tensor) else value, checks.NON_NEGATIVE)
        if checks.flag("nesterov", nesterov) and not momentum:
            raise ValueError("nesterov needs a momentum above 0, got 0")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        self._fuse(fuse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("dampening", 0.0)  # format 1 has none

    def _advance(self, group: Group, parameter: Tensor, skip: Tensor | None) -> Rule:
        by = Coefficients(step=-_beside(parameter, group["lr"]), decay=_beside(parameter, group["weight_decay"]))
        if not group["momentum"]:
            return updates.sgd, [], by
        first = self.state[parameter].get("momentum_buffer") is None
        by = by._replace(momentum=group["momentum"], share=1.0 if first else 1.0 - group["dampening"])
        return updates.nesterov_sgd if group["nesterov"] else updates.momentum_sgd, ["momentum_buffer"], by


class SparseAdamW(_RowOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and `state_dict`, that leaves alone the rows that a step did not use.

    Rows outside a sparse gradient keep their values and their moments. The bias corrections count the parameter's
    steps, not a row's, as `torch.optim.SparseAdam`'s do. Dense gradients take the ordinary step.

    Args:
        fuse: As for `SparseSGD`.

    Example:
        >>> head = fastloss.nn.ArcFace(1000, 64, sample_rate=0.1)
        >>> optimizer = fastloss.optim.SparseAdamW(head.parameters(), fuse=[head.weight])
        >>> head(torch.randn(8, 64), torch.arange(8)).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        fuse: Tensor | Iterable[Tensor] = (),
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        self._fuse(fuse)

    def _advance(self, group: Group, parameter: Tensor, skip: Tensor | None) -> Rule:
        state, on_device = self.state[parameter], group["capturable"] or group["fused"]
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device if on_device else "cpu")
        state["step"] += 1 if skip is None else skip == 0
        steps = state["step"].to(accumulator(parameter.dtype)) if on_device else state["step"].item()
        rate, beta1, beta2 = (_beside(parameter, value) for value in (group["lr"], *group["betas"]))
        by = Coefficients(
            step=-rate / (1 - beta1**steps),
            decay=-rate * group["weight_decay"],
            momentum=beta1,
            share=1 - beta1,
            square_momentum=beta2,
            square_share=1 - beta2,
            root_correction=(1 - beta2**steps) ** -0.5,
            eps=group["eps"],
        )
        if group["amsgrad"]:
            return updates.amsgrad_adamw, ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], by
        return updates.adamw, ["exp_avg", "exp_avg_sq"], by
