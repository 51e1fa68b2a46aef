"""The cases of `gpu_check.py` that use the losses with a feature of PyTorch's that only a GPU shows in full."""

import copy
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fastloss
from fastloss.core import checks
from support import pair_reference, reference
from support.compare import LIMITS, differentiate, place, relative_error

_FEATURES = 512


def _batch(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(64, _FEATURES, device=device, requires_grad=True), torch.arange(64, device=device) // 4


def _step(module: nn.Module, x: Tensor, labels: Tensor) -> list[Tensor]:
    value = module(x, labels)
    return [value.detach(), *torch.autograd.grad(value, [x, *module.parameters()])]


def _assert_near(found: list[Tensor], wanted: list[Tensor], dtype: torch.dtype = torch.float32) -> dict:
    errors = [relative_error(a, b) for a, b in zip(found, wanted, strict=True)]
    assert all(error <= LIMITS[dtype] for error in errors), errors
    return {"summary": f"error {max(errors):.1e}"}


MODULES: dict[str, Callable[[], nn.Module]] = {
    "arcface": partial(fastloss.nn.ArcFace, 1000, _FEATURES, sample_rate=0.5),
    "curricularface": partial(fastloss.nn.CurricularFace, 1000, _FEATURES),
    "sphereface2": partial(fastloss.nn.SphereFace2, 1000, _FEATURES),
    "inter-top-k": partial(fastloss.nn.ArcFace, 1000, _FEATURES, hard_k=5, hard_margin=0.06),
    "proxy_anchor": partial(fastloss.nn.ProxyAnchor, 100, _FEATURES),
    "circle": fastloss.nn.Circle,
    "memory bank": lambda: fastloss.nn.MemoryBank(fastloss.nn.Triplet(), 100),
}


def captured_graph(name: str, device: torch.device) -> dict:
    """A captured step follows new inputs, a new margin and the module's own state."""
    module = MODULES[name]().to(device)
    twin, (x, labels), found = copy.deepcopy(module), _batch(device), []

    def replay() -> None:
        found[:] = _step(module, x, labels)

    _step(module, x, labels), _step(twin, x, labels)
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replay()
        replay = graph.replay
    for margin in (0.1, 0.3):
        x.data.normal_()
        getattr(module, "loss", module).margin = getattr(twin, "loss", twin).margin = margin
        replay()
        torch.testing.assert_close(found, _step(twin, x, labels))
    return {"summary": "replays agree"}


def compiled(name: str, device: torch.device) -> dict:
    """One graph, which follows a new margin."""
    torch.compiler.reset()
    module = MODULES[name]().to(device)
    twin, (x, labels) = copy.deepcopy(module), _batch(device)
    module.compile(fullgraph=True)
    for margin in (0.1, 0.3):
        module.margin = twin.margin = margin
        result = _assert_near(_step(module, x, labels), _step(twin, x, labels))
    return result


def grad_scaler(device: torch.device) -> dict:
    """A scaled float16 step is right, and one that overflows changes nothing but the scale."""
    head, (x, labels) = fastloss.nn.ArcFace(1000, _FEATURES, device=device), _batch(device)
    optimizer, scaler = torch.optim.SGD(head.parameters(), 1.0), torch.amp.GradScaler(device.type)
    start = head.weight.detach().clone()

    def step(factor: float) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = head(x, labels)
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        return start - head.weight.detach()

    assert not step(factor=1e38).any(), "a step that overflowed changed the weights"
    assert scaler.get_scale() == 2**15
    arguments = place({"x": x, "W": start.clone().requires_grad_(), "labels": labels}, "cpu", torch.float64)
    return _assert_near([step(factor=1.0)], [differentiate(reference.arcface, arguments)["W"]], torch.float16)


def tf32(device: torch.device) -> dict:
    """A head follows PyTorch's switch both ways, and distances keep their accuracy."""
    x, labels = _batch(device)
    pairs = {"x": x, "labels": labels}
    head = pairs | {"W": torch.randn(1000, _FEATURES, device=device, requires_grad=True)}

    def error(fused: Callable, dense: Callable, arguments: dict) -> float:
        found, exact = differentiate(fused, arguments), differentiate(dense, place(arguments, "cpu", torch.float64))
        return float(torch.tensor([relative_error(found[key], exact[key]) for key in exact]).max())

    torch.set_float32_matmul_precision("high")
    try:
        allowed = error(fastloss.arcface, reference.arcface, head)
        distances = error(fastloss.contrastive, pair_reference.contrastive, pairs)
    finally:
        torch.set_float32_matmul_precision("highest")
    forbidden = error(fastloss.arcface, reference.arcface, head)
    summary = f"error {allowed:.1e} with TF32 and {forbidden:.1e} without; of distances {distances:.1e}"
    assert 10 * forbidden < allowed <= LIMITS[torch.float16], summary
    assert distances <= LIMITS[torch.float32], summary
    return {"summary": summary}


def bad_label(loss: str, device: torch.device) -> dict:
    """It trips the assert, and nothing else. The device prints the cause, and is of no use to this process after."""
    x, labels = _batch(device)
    labels[5] = 2**40
    try:
        with patch.object(torch, "_assert_async", wraps=torch._assert_async) as device_assert:
            getattr(fastloss, loss)(x, torch.randn(100, _FEATURES, device=device), labels).item()
    except RuntimeError as error:
        if ("device-side assert" if device.type == "cuda" else checks.BAD_LABEL) not in str(error):
            raise
        assert device_assert.call_args.args[1] == checks.BAD_LABEL
        return {"summary": str(error), "spoils_process": device.type == "cuda"}
    raise AssertionError("a label outside the classes raised nothing")


def one_rank(device: torch.device) -> dict:
    """A sharded head and gathered pairs make all their collective calls, on NCCL, and give the plain results."""
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        (x, labels), group = _batch(device), dist.group.WORLD
        sharded, plain = (
            fastloss.nn.ArcFace(1000, _FEATURES, device=device, process_group=given) for given in (group, None)
        )
        plain.weight.data.copy_(sharded.weight)
        found = _step(sharded, x, labels) + _step(fastloss.nn.Circle(process_group=group), x, labels)
        return _assert_near(found, _step(plain, x, labels) + _step(fastloss.nn.Circle(), x, labels))
    finally:
        dist.destroy_process_group()
