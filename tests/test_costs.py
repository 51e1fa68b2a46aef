"""What a call costs, counted rather than timed: bytes, products, launches and memory."""

import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import fastloss
from support.backends import HAS_GPU, running_on
from support.calls import every_call
from support.compare import differentiate, place, under
from support.memory import PeakMemory
from support.pair_variants import PAIRS, pair_inputs

interpreter_only = pytest.mark.skipif(HAS_GPU, reason="the interpreter does the counting")


def step(batch, classes, features, device="cpu", dtype=torch.bfloat16):
    x, W = (torch.randn(rows, features, device=device, requires_grad=True) for rows in (batch, classes))
    labels, one = torch.arange(batch, device=device) % 100, torch.ones((), device=device)

    def run():
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = fastloss.arcface(x, W, labels)
        return torch.autograd.grad(loss, [x, W], one)

    return run


@interpreter_only
@pytest.mark.parametrize(("batch", "kilobytes"), [(128, 9), pytest.param(512, 11.5, marks=pytest.mark.exhaustive)])
def test_traffic_products_and_launches(batch, kilobytes):
    logs = []
    for run in (step(batch, classes, 512) for classes in (128, 256)):
        with running_on("triton") as backend, backend.audited() as log:
            run()
        logs.append(log)
    assert (logs[1].total("bytes") - logs[0].total("bytes")) / 128 <= kilobytes * 1024
    assert logs[1].total("flops") == 3 * 2 * batch * 256 * 512
    assert len(logs[1].launches) <= 12  # autograd adds one, to fill the upstream gradient


@interpreter_only
@pytest.mark.parametrize("frozen", ["x", "W"])
def test_no_product_for_a_gradient_that_nobody_needs(frozen):
    x, W = (torch.randn(rows, 32, requires_grad=name != frozen) for name, rows in (("x", 128), ("W", 256)))
    labels = torch.arange(128)
    with running_on("triton") as backend, backend.audited() as log:
        fastloss.arcface(x, W, labels).backward()
    assert log.total("flops") == 2 * 3 * 2 * 128 * 256 * 32  # a float32 product is three in half precision


@contextmanager
def no_launches():
    """Yields the names of the kernels that would have run."""
    names = []
    with (
        patch("triton.KernelInterface.__getitem__", lambda kernel, _: lambda **_: names.append(kernel.fn.__name__)),
        patch("fastloss.kernels.common.device.INTERPRETER_KNOWS_BFLOAT16", True),
    ):
        yield names


@pytest.mark.parametrize(("batch", "dtype"), [(1024, torch.bfloat16), (1024, torch.float16), (512, torch.float32)])
def test_a_million_classes_are_not_recomputed(batch, dtype):
    with running_on("triton"), no_launches() as kernels:
        step(batch, 1_000_000, 512, "meta", dtype)()
    assert kernels.count("lse_kernel") == kernels.count("merge_kernel") > 0


def test_the_compiled_calls_reach_every_kernel():
    sources = (path.read_text() for path in Path(fastloss.__file__).parent.glob("kernels/**/*.py"))
    defined = {name for source in sources for name in re.findall(r"def (\w+_kernel)\(", source)}
    with running_on("triton") as backend, no_launches() as kernels, patch("torch._assert_async"):
        for call in every_call():
            device = "cpu" if call.waits else "meta"
            with call.prepared(device) as (fused, _, arguments):
                differentiate(under(backend.autocast(call.dtype), fused), place(arguments, device))
    assert set(kernels) == defined


def workspace(run, batch, classes, features):
    """Peak bytes beyond the gradients and a generous allowance for vectors."""
    with PeakMemory() as memory:
        run()
    assert memory.peak > 4 * classes * features
    return memory.peak - 4 * (classes + batch) * features - 4 * (16 * batch * features + 2 * classes)


@pytest.mark.parametrize(
    ("batch", "limit"), [(512, None), (1024, None), (20_000, None), (512, 100 * 2**20), (1, 2**20)]
)
def test_kernels_stay_within_the_workspace(batch, limit):
    fastloss.set_workspace_limit(limit)
    run = step(batch, 1_000_000, 512, "meta")
    with running_on("triton"), no_launches():
        assert workspace(run, batch, 1_000_000, 512) <= (limit or 2**30 + 4 * 512_000_000)


@pytest.mark.parametrize("limit", [2**21, 2**24])
@pytest.mark.exhaustive
def test_pytorch_stays_within_the_workspace(limit):
    fastloss.set_workspace_limit(limit)
    assert workspace(step(512, 100_000, 16), 512, 100_000, 16) <= limit


@interpreter_only
@pytest.mark.parametrize(
    ("name", "most"),
    {
        "circle": 9,
        "triplet": 9,
        "contrastive-refs": 14,
        "all-euclidean": 14,
        "proxy-anchor": 14,
        "proxy-nca": 14,
    }.items(),
)
def test_pair_launches(name, most):
    """Refs and proxies have an operand and a gradient of their own."""
    arguments = pair_inputs(PAIRS[name], batch=5) | ({"return_stats": False} if name == "all-euclidean" else {})
    with running_on("triton") as backend, backend.audited() as log:
        differentiate(getattr(fastloss, PAIRS[name].loss), arguments)
    assert len([launch for launch in log.launches if launch.get("op") != "sort"]) <= most, log


def pair_workspace(name, batch, refs, device):
    x, others = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (batch, refs))
    arguments = {"x": x, "labels": torch.arange(batch, device=device) % 2} | PAIRS[name].options
    arguments |= {"refs": others, "ref_labels": torch.arange(refs, device=device) % 2} if refs else {}
    with PeakMemory() as memory:
        differentiate(getattr(fastloss, PAIRS[name].loss), arguments)
    return memory.peak - 4 * 16 * (batch + refs) * 8


@pytest.mark.parametrize("name", ["circle", "triplet"])
@pytest.mark.parametrize(("batch", "refs"), [(32_768, 0), (512, 60_000)])
@pytest.mark.parametrize("limit", [2**26, 2**30])
def test_pair_kernels_stay_within_the_workspace(name, batch, refs, limit):
    fastloss.set_workspace_limit(limit)
    with running_on("triton"), no_launches():
        assert pair_workspace(name, batch, refs, "meta") <= limit


@pytest.mark.parametrize("name", ["circle", "contrastive", "npair", "triplet", "nearest_semihard", "batch_hard"])
@pytest.mark.parametrize(("batch", "refs"), [(1500, 0), (64, 20_000)])
def test_pairs_in_pytorch_stay_within_the_workspace(name, batch, refs):
    fastloss.set_workspace_limit(2**23)
    assert pair_workspace(name, batch, refs, "cpu") <= 2**23
