"""The branches that only CUDA tensors reach, on fake ones. Reading a fake tensor's value raises."""

from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastloss
from fastloss import nn
from support.backends import HAS_GPU, needs_triton
from support.pair_variants import PAIRS, pair_inputs
from support.variants import HEADS, head_inputs

pytestmark = [needs_triton, pytest.mark.skipif(HAS_GPU, reason="the other tests use real ones")]


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.fill_.Tensor:  # `tensor[:] = 0` passes its number as a CPU tensor, and copies nothing
            return result
        assert len({t.device for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)}) <= 1, op
        return result


@pytest.fixture
def launches():
    found = []

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            assert min(grid) > 0
            assert all(t.is_cuda for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
            assert "enable_fp_fusion" in kwargs  # Triton's default changes between releases
            found.append(kernel)

        return launch

    with (
        patch("triton.KernelInterface.__getitem__", launcher),
        patch("torch.cuda.get_device_capability", lambda _: (9, 0)),
        patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132)),
        patch("fastloss.kernels.common.device.INTERPRETER_KNOWS_BFLOAT16", True),  # nothing is run
        patch("torch.cuda.device_of", lambda _: nullcontext()),
    ):
        yield found


@torch.no_grad()
def backward(loss):
    """By hand, since autograd's engine asks the driver for a stream."""
    order = []

    def visit(node):
        if node is not None and node not in order and not hasattr(node, "variable"):
            for following, _ in node.next_functions:
                visit(following)
            order.append(node)

    visit(loss.grad_fn)
    gradients = defaultdict(dict, {loss.grad_fn: {loss.output_nr: torch.ones_like(loss)}})
    for node in reversed(order):
        given, edges = [gradients[node].get(place) for place in range(len(node._input_metadata))], node.next_functions
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            results = [value for value, needed in zip(node.apply(*given), node.needs_input_grad, strict=True) if needed]
            edges = [edge for edge in edges if edge[0] is not None]
        else:
            results = tree_leaves(node(*given))
        for (following, place), value in zip(edges, results, strict=True):
            if following is not None and value is not None:
                gradients[following][place] = value.sum_to_size(following._input_metadata[place].shape)


def step(function, **arguments):
    with OneDevice():
        result = function(**arguments)
        loss = result[0] if isinstance(result, tuple) else result
        backward(loss)
    assert loss.is_cuda


def on_cuda(value):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(
        value.shape, value.stride(), dtype=value.dtype, device="cuda", requires_grad=value.requires_grad
    )


@pytest.mark.parametrize("forced", [None, "torch"])
@pytest.mark.parametrize("name", [*HEADS, *PAIRS])
def test_variant(launches, name, forced):
    variant = (HEADS | PAIRS)[name]
    arguments = (head_inputs if name in HEADS else pair_inputs)(variant, torch.bfloat16)
    with FakeTensorMode(allow_non_fake_inputs=True), fastloss.use_backend(forced) if forced else nullcontext():
        step(getattr(fastloss, variant.loss), **{key: on_cuda(value) for key, value in arguments.items()})
    assert bool(launches) == (forced is None)


@pytest.mark.parametrize(("dtype", "capability"), [(torch.float64, (9, 0)), (torch.float32, (7, 5))], ids=str)
def test_what_the_kernels_cannot_take_goes_to_pytorch(launches, dtype, capability):
    with FakeTensorMode(), patch("torch.cuda.get_device_capability", lambda _: capability):
        x = torch.empty(8, 16, dtype=dtype, device="cuda", requires_grad=True)
        step(fastloss.triplet, x=x, labels=torch.empty(8, dtype=torch.int64, device="cuda"))
    assert not launches


def test_modules(launches):
    margin, sampled = torch.tensor(0.3), nn.ArcFace(100, 16, sample_rate=0.5)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x, labels = (
            torch.empty(8, 16, device="cuda", requires_grad=True),
            torch.empty(8, dtype=torch.int64, device="cuda"),
        )
        for tensors in (sampled._parameters, sampled._buffers):
            tensors.update({name: on_cuda(value) for name, value in tensors.items()})
        bank = nn.MemoryBank(nn.Triplet(), 20)
        bank(x, labels)
        annealed = nn.SphereFace(100, 16, blend_start=10.0, device="cuda")
        for module in (sampled, bank, annealed, nn.Center(100, 16, alpha=0.5, device="cuda")):
            step(module, x=x, labels=labels)
    assert launches
    assert isinstance(fastloss.core.checks.number("margin", margin, x, fastloss.core.checks.FINITE), float)
