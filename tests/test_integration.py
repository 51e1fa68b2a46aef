"""The losses among PyTorch's other machinery."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastloss
from support.backends import needs_triton, running_on
from support.compare import differentiate, place
from support.pair_variants import PAIRS, pair_inputs
from support.variants import HEADS, head_inputs

NAMES = ["arcface", "softmax-bias", "center", "similarity", "circle", "triplet", "proxy-anchor"]


def variant(name, backend, batch=9, **sizes):
    """Its function and its arguments."""
    if name in HEADS:
        loss, arguments = HEADS[name].loss, head_inputs(HEADS[name], batch=batch, classes=20, **sizes)
    else:
        loss, arguments = PAIRS[name].loss, pair_inputs(PAIRS[name], batch=batch, groups=2, **sizes)
    return getattr(fastloss, loss), place(arguments, backend.device)


def call(name, backend, **sizes):
    """A variant as a function of its first argument, and that argument."""
    loss, arguments = variant(name, backend, **sizes)
    first = arguments.pop(next(iter(arguments)))

    def function(x):
        result = loss(x, **arguments)
        return (result[0] if isinstance(result, tuple) else result).sum()

    return function, first


@pytest.mark.parametrize("name", NAMES)
def test_bits_repeat_and_backward_runs_twice(backend, name):
    function, x = call(name, backend)
    loss = function(x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(first, torch.autograd.grad(function(x), x)[0])


@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives_raise(backend, name):
    function, x = call(name, backend)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(function(x), x, create_graph=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, name, reentrant):
    function, x = call(name, backend)
    checkpoint(function, x, use_reentrant=reentrant).backward()
    assert torch.equal(x.grad, torch.autograd.grad(function(x), x)[0])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, name, mode):
    function, x = call(name, backend)
    with mode():
        loss = function(x)
    torch.testing.assert_close(loss, function(x))


@pytest.mark.parametrize("name", NAMES)
def test_grad_scaler_sees_an_overflow(backend, name):
    function, x = call(name, backend, features=128)
    optimizer, before = torch.optim.SGD([x], lr=0.1), x.detach().clone()
    for scale, steps in ((float("inf"), False), (1024.0, True)):
        scaler = torch.amp.GradScaler(backend.device, init_scale=scale)
        optimizer.zero_grad()
        with backend.autocast(torch.float16):
            loss = function(x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert torch.equal(x, before) != steps


@pytest.mark.parametrize("name", NAMES)
def test_backward_frees_the_graph(backend, name):
    function, x = call(name, backend)
    loss = function(x)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("batch", [9, 300])
@pytest.mark.parametrize("name", [*NAMES, "softmax-sampled", "cosface-learned", "contrastive-refs", "all-soft"])
def test_inputs_and_gradients_stay_resizable(name, batch):
    """`Tensor.numpy` would end that for good."""
    with running_on("torch") as backend:
        function, arguments = variant(name, backend, batch)
        _, *gradients = differentiate(function, arguments).values()
    tensors = [value for value in (*arguments.values(), *gradients) if isinstance(value, torch.Tensor)]
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


def test_small_calls_do_not_hide_from_a_dispatch_mode():
    with FlopCounterMode(display=False) as counter:
        fastloss.similarity(torch.randn(8, 16), torch.randn(10, 16))
    assert counter.get_total_flops() == 2 * 8 * 16 * 10


def test_center_takes_batched_upstream_gradients():
    x, centers = torch.randn(4, 3), torch.randn(4, 3)
    loss = partial(fastloss.center, centers=centers, labels=range(4), reduction="none")
    jacobian = torch.autograd.functional.jacobian(loss, x, vectorize=True)
    torch.testing.assert_close(jacobian.sum(0), x - centers)


@pytest.mark.parametrize("name", ["arcface", "circle"])
def test_compiled_autograd_after_an_eager_forward(name):
    with running_on("torch") as backend:
        function, x = call(name, backend)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        function(x).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(function(x), x)[0])


def test_non_contiguous_upstream(backend):
    arguments = place(head_inputs(HEADS["cosface"]), backend.device)
    upstream = torch.randn(37, 2, device=backend.device)[:, 0]
    found, wanted = (differentiate(fastloss.cosface, arguments, u) for u in (upstream, upstream.contiguous()))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@needs_triton
@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_keeps_the_forced_backend(checkpointed):
    with running_on("triton") as backend:
        function, x = call("arcface", backend)
        wanted = torch.autograd.grad(function(x), x)[0]
        loss = checkpoint(function, x, use_reentrant=False) if checkpointed else function(x)
    with running_on("torch"):
        assert torch.equal(torch.autograd.grad(loss, x)[0], wanted)


@pytest.mark.parametrize(
    "name",
    [
        *NAMES,
        "lsoftmax",
        "cosface-learned",
        "psi",
        "arcface-everything",
        "arcface-transposed",
        "arcface-hard-everything",
        "curricularface",
        "sphereface2",
        "margin-logits",
        "all-euclidean",
        "contrastive-refs",
        "proxy-nca",
    ],
)
def test_compile(backend, name):
    torch.compiler.reset()
    function, _ = variant(name, backend)
    compiled = torch.compile(
        function, fullgraph=True, backend="inductor" if name in ("arcface", "triplet") else "aot_eager"
    )
    for batch in (9, 5):
        _, arguments = variant(name, backend, batch)
        torch.testing.assert_close(differentiate(compiled, arguments), differentiate(function, arguments))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, labels: fastloss.similarity(x).sum(),
        lambda x, labels: fastloss.circle(x, labels, refs=x, ref_labels=labels),
        lambda x, labels: fastloss.center(x, x, labels),
        lambda x, labels: fastloss.paired.npair(x, x),
    ],
)
def test_compile_with_one_tensor_in_two_places(function):
    arguments = {"x": torch.randn(6, 3, requires_grad=True), "labels": torch.arange(6) % 3}
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(differentiate(compiled, arguments), differentiate(function, arguments))


def test_import_and_run_without_triton():
    script = "import sys; sys.modules['triton'] = None; import torch, fastloss; "
    script += "print(fastloss.cosface(torch.eye(2), torch.eye(2), [1, 0]).item())"
    assert float(subprocess.check_output([sys.executable, "-c", script])) == pytest.approx(86.4)


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (1.5, TypeError)])
def test_bad_workspace_limit(limit, error):
    with pytest.raises(error, match="limit"):
        fastloss.set_workspace_limit(limit)


def test_bad_backend():
    with pytest.raises(ValueError, match="'triton', 'torch'"), fastloss.use_backend("cuda"):
        pass
