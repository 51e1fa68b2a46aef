"""Values and gradients against the float64 reference."""

import torch

import fastloss
from support import reference

LIMITS = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def relative_error(value, exact):
    value, exact = value.detach().cpu().double(), exact.detach().cpu().double()
    assert value.shape == exact.shape
    return float((value - exact).norm() / exact.norm().clamp(min=1e-300))


def placed(value, device, dtype=None):
    """A fresh leaf with the same strides. Floats that required a gradient still do."""
    if not isinstance(value, torch.Tensor):
        return value
    dtype = dtype if dtype and value.is_floating_point() else value.dtype
    copy = torch.empty_strided(value.shape, value.stride(), dtype=dtype, device=device)
    return copy.copy_(value.detach()).requires_grad_(value.requires_grad)


def place(arguments, device, dtype=None):
    return {name: placed(value, device, dtype) for name, value in arguments.items()}


def differentiate(function, arguments, upstream=None):
    """The result under the name "value", and the gradient of each argument that wants one."""
    result = function(**arguments)
    value = result[0] if isinstance(result, tuple) else result
    leaves = {name: t for name, t in arguments.items() if isinstance(t, torch.Tensor) and t.requires_grad}
    upstream = torch.ones_like(value) if upstream is None else upstream.to(value.dtype)
    gradients = torch.autograd.grad(value, list(leaves.values()), upstream, materialize_grads=True) if leaves else ()
    return {"value": value.detach(), **dict(zip(leaves, gradients, strict=True))}


def under(autocast, function):
    def call(**arguments):
        with autocast:
            return function(**arguments)

    return call


def errors(backend, name, arguments, dtype=torch.float32, dense=None, fused=None):
    """Each result's error, with a random upstream gradient, under autocast to `dtype`."""
    dense, fused = dense or getattr(reference, name), fused or getattr(fastloss, name)
    with torch.no_grad():
        upstream = torch.rand(dense(**place(arguments, "cpu", torch.float64)).shape) + 0.5
    exact = differentiate(dense, place(arguments, "cpu", torch.float64), upstream)
    inputs, upstream = place(arguments, backend.device), upstream.to(backend.device)
    with backend.audited():
        results = differentiate(under(backend.autocast(dtype), fused), inputs, upstream)
    for key, result in results.items():
        wanted = torch.float64 if dtype == torch.float64 else torch.float32
        assert result.dtype == (wanted if key == "value" else arguments[key].dtype)
    return {key: relative_error(results[key], exact[key]) for key in exact}


def assert_matches(backend, name, arguments, dtype=torch.float32, limit=None, **functions):
    found = errors(backend, name, arguments, dtype, **functions)
    assert all(error <= (limit or LIMITS[dtype]) for error in found.values()), found
