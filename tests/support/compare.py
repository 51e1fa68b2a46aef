"""Values and gradients against the float64 reference."""

import math
from typing import Any, NamedTuple

import torch

import fastloss
from support import reference

LIMITS = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SMALLEST_ROW = 1e-6  # of the largest
ROW_SLACK = 2  # a row has fewer terms than the whole over which to average its rounding
_JITTERS = 8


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


def _row_norms(gradient):
    return gradient.reshape(-1, gradient.shape[-1] if gradient.dim() > 1 else 1).norm(dim=1)


class Comparison(NamedTuple):
    results: dict[str, torch.Tensor]
    dense: Any
    arguments: dict[str, Any]  # in float64
    upstream: torch.Tensor
    exact: dict[str, torch.Tensor]
    dtype: torch.dtype

    def errors(self):
        return {key: relative_error(self.results[key], exact) for key, exact in self.exact.items()}

    def row_excess(self, limit):
        """For each gradient, its worst row's error over what that row is allowed. Above 1 is wrong.

        A row is allowed `ROW_SLACK * limit` of its own norm, and what its dtype loses to underflow. Where terms
        cancel, or a near tie decides which row gets them, no sum in this precision can promise that. So a row is
        allowed as much more as the exact one moves when the embeddings and weights move by one rounding unit.
        """
        wrong, allowed = {}, {}
        for key, exact in self.exact.items():
            if key != "value" and exact.dim() and exact.numel():
                norms, digits = _row_norms(exact), torch.finfo(self.results[key].dtype)
                floor = SMALLEST_ROW * norms.max()
                underflow = digits.smallest_normal * digits.eps * math.sqrt(exact.numel() / len(norms))
                wrong[key] = _row_norms(self.results[key].cpu().double() - exact).nan_to_num(math.inf)
                allowed[key] = torch.where(norms < floor, floor, ROW_SLACK * limit * norms) + underflow
        if any((wrong[key] > allowed[key]).any() for key in wrong):
            shifts = [{key: _row_norms(moved[key] - self.exact[key]) for key in wrong} for moved in self._jittered()]
            for key in wrong:
                allowed[key] += torch.stack([shift[key] for shift in shifts]).nan_to_num(0).amax(0)
        return {key: float(torch.where(wrong[key] > 0, wrong[key] / allowed[key], 0).max()) for key in wrong}

    def _jittered(self):
        generator = torch.Generator().manual_seed(0)
        unit = torch.finfo(self.dtype).eps * (1 if self.dtype.itemsize == 2 else 4)  # two halves hold 22 bits
        matrices = {key: t for key, t in self.arguments.items() if torch.is_tensor(t) and t.dim() > 1}
        matrices = {key: t for key, t in matrices.items() if t.is_floating_point()}
        for _ in range(_JITTERS):
            noise = {key: torch.rand(t.shape, generator=generator).double() * 2 - 1 for key, t in matrices.items()}
            for step in (unit, -unit):
                moved = {key: t * (1 + step * noise[key]) for key, t in matrices.items()}
                yield differentiate(self.dense, place(self.arguments | moved, "cpu"), self.upstream)

    def check(self, limit=None):
        limit, found = limit or LIMITS[self.dtype], self.errors()
        assert all(error <= limit for error in found.values()), found
        excess = self.row_excess(limit)
        assert all(times <= 1 for times in excess.values()), f"the worst rows, in multiples of their limit: {excess}"


def compared(backend, name, arguments, dtype=torch.float32, dense=None, fused=None):
    """The results with a random upstream gradient, under autocast to `dtype`, beside the exact ones."""
    dense, fused = dense or getattr(reference, name), fused or getattr(fastloss, name)
    wide = place(arguments, "cpu", torch.float64)
    with torch.no_grad():
        upstream = torch.rand(dense(**wide).shape) + 0.5
    inputs, given = place(arguments, backend.device), upstream.to(backend.device)
    with backend.audited():
        results = differentiate(under(backend.autocast(dtype), fused), inputs, given)
    for key, result in results.items():
        wanted = torch.float64 if dtype == torch.float64 else torch.float32
        assert result.dtype == (wanted if key == "value" else arguments[key].dtype)
    results = {key: result.to_dense() for key, result in results.items()}
    return Comparison(results, dense, wide, upstream, differentiate(dense, wide, upstream), dtype)


def errors(backend, name, arguments, dtype=torch.float32, **functions):
    return compared(backend, name, arguments, dtype, **functions).errors()


def assert_matches(backend, name, arguments, dtype=torch.float32, limit=None, **functions):
    compared(backend, name, arguments, dtype, **functions).check(limit)
