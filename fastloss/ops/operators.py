"""Back-end routines as operators that `torch.compile` calls without looking inside."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, get_type_hints

import torch
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.forcing import force_backend
from fastloss.core.plans import accumulator
from fastloss.formulas.tracing import Formula

_SCHEMA_TYPES = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    Formula | None: "str",
}

Routine = Callable[..., list[Tensor]]


@cache
def _formula(key: str) -> Formula:
    """It is kept from then on: a compiled backward pass holds only its key."""
    return Formula.by_key[key]


def backend_module(name: str) -> ModuleType:
    return import_module("fastloss.kernels" if name == "triton" else "fastloss.fallback")


def run_in_place(backend: str, name: str, like: Tensor, /, *arguments: Any, **options: Any) -> None:
    """A routine that returns nothing and is never traced, on the device of `like`."""
    with _compat.below_autograd(), _compat.without_autocast(), torch.cuda.device_of(like):
        getattr(backend_module(backend), name)(*arguments, **options)


def operator(name: str, plan_type: Any) -> Routine:
    """The routine `name` of whichever back end the plan names, called as `(plan, *tensors)`.

    A back end gives two functions: `allocate_<name>(plan, *tensors)` returns the empty outputs,
    which is all that tracing needs, and `<name>(plan, outputs, *tensors)` fills them.
    """
    fields = get_type_hints(plan_type)
    formula_fields = [field for field, kind in fields.items() if kind == Formula | None]

    @cache
    def routines(backend: str) -> tuple[Routine, Callable[..., None]]:
        return getattr(backend_module(backend), f"allocate_{name}"), getattr(backend_module(backend), name)

    def allocate(plan: Any, *tensors: Any) -> list[Tensor]:
        return routines(plan.backend)[0](plan, *tensors)

    def run(plan: Any, *tensors: Any) -> list[Tensor]:
        for field in formula_fields if name.endswith("forward") else ():
            if formula := getattr(plan, field):
                formula.require_unchanged()
        # Skipping autograd's bookkeeping saves a fifth of each small operation's time.
        with _compat.below_autograd(), _compat.without_autocast(), torch.cuda.device_of(tensors[0]):
            outputs = allocate(plan, *tensors)
            routines(plan.backend)[1](plan, outputs, *tensors)
            return outputs

    def unpacking(routine: Routine) -> Routine:
        def call(tensors: list[Tensor], present: list[bool], *values: Any) -> list[Tensor]:
            given, plan = iter(tensors), plan_type(*values)
            keys = {field: getattr(plan, field) for field in formula_fields}
            plan = plan._replace(**{field: _formula(key) if key else None for field, key in keys.items()})
            return routine(plan, *(next(given) if here else None for here in present))

        return call

    arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in fields.items())
    torch.library.define(f"fastloss::{name}", f"(Tensor[] tensors, bool[] present, {arguments}) -> Tensor[]")
    torch.library.impl(f"fastloss::{name}", "default", unpacking(run))
    torch.library.register_fake(f"fastloss::{name}", unpacking(allocate))
    traced = getattr(torch.ops.fastloss, name).default

    def call(plan: Any, *tensors: Any) -> list[Tensor]:
        if not torch.compiler.is_compiling():
            return run(plan, *tensors)
        # As a tensor, a number that changes does not recompile the graph.
        exact = torch.float64 if tensors[0].dtype == torch.float64 else torch.float32
        zero = tensors[0].new_zeros((), dtype=exact)
        given = [t if isinstance(t, Tensor) else zero + t for t in tensors if t is not None]
        values = [value.key if isinstance(value, Formula) else "" if value is None else value for value in plan]
        return traced(given, [t is not None for t in tensors], *values)

    return call


def entry(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, in a form that `torch.compile` takes."""

    def call(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function.apply(*arguments)
        distinct: list[Any] = []
        for value in arguments:  # the compiler refuses one tensor in two places, so a repeat becomes a view
            repeats = isinstance(value, Tensor) and any(value is seen for seen in distinct if isinstance(seen, Tensor))
            distinct.append(value.view_as(value) if repeats else value)
        return function.apply(*distinct)

    return call


def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
    """What the forward pass saved, for a backward pass that cannot itself be differentiated."""
    if torch.compiler.is_compiling():
        return ctx.saved_tensors
    checks.first_derivative()
    previous = force_backend(ctx.plan.backend)  # activation checkpointing repeats the forward pass here
    try:
        return ctx.saved_tensors
    finally:
        force_backend(previous)


def needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def learned_first(numbers: dict[str, checks.Number]) -> tuple[dict[str, checks.Number], int]:
    """A formula's numbers in the order that a plan names them, and how many need gradients."""
    learned = {name: value for name, value in numbers.items() if needs_grad(value)}
    return {**learned, **numbers}, len(learned)


def number_table(numbers: dict[str, checks.Number], x: Tensor, product: torch.dtype) -> Tensor:
    """[N, B], with at least one row."""
    zeros = x.new_zeros(x.shape[0], dtype=accumulator(product))
    return torch.stack([(zeros + value).to(zeros.dtype) for value in numbers.values()] or [zeros])


def sparse_rows(rows: Tensor, values: Tensor, like: Tensor) -> Tensor:
    """A gradient for `like` that holds only these rows, which are ascending and distinct."""
    rows = rows[None].clone()  # autograd copies the values too, unless nothing else holds the indices
    return torch.sparse_coo_tensor(rows, values, like.shape, is_coalesced=True, check_invariants=False)
