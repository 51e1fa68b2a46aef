"""The cases of `gpu_check.py` that train with `fuse=`. Each follows an unfused twin under `torch.optim`."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastloss
from support.compare import LIMITS, relative_error

# With a tiny eps, AdamW would magnify the rounding of a gradient's smallest elements.
OPTIONS = {"SGD": {"momentum": 0.9}, "AdamW": {"eps": 1e-3}}
_CLASSES, _FEATURES, _BATCH = 600, 512, 64


class Trainer(NamedTuple):
    head: nn.Module
    optimizer: torch.optim.Optimizer

    def step(self, x: Tensor, labels: Tensor) -> None:
        self.head(x, labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        found = {"weight": self.head.weight} | self.optimizer.state[self.head.weight]
        return {key: tensor.detach().clone() for key, tensor in found.items()}


def _twins(kind: str, device: torch.device, **options: object) -> tuple[Trainer, Trainer]:
    head = fastloss.nn.ArcFace(_CLASSES, _FEATURES, device=device)
    twin, options = copy.deepcopy(head), {"lr": 0.01, "weight_decay": 0.01} | OPTIONS[kind] | options
    fused = getattr(fastloss.optim, f"Sparse{kind}")(head.parameters(), **options, fuse=[head.weight])
    return Trainer(head, fused), Trainer(twin, getattr(torch.optim, kind)(twin.parameters(), **options))


def _batch(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(_BATCH, _FEATURES, device=device), torch.randint(_BATCH, (_BATCH,), device=device)


def _assert_alike(fused: Trainer, twin: Trainer, dtype: torch.dtype = torch.float32) -> dict:
    found = fused.tensors()
    errors = {key: relative_error(found[key], wanted) for key, wanted in twin.tensors().items()}
    assert all(error <= LIMITS[dtype] for error in errors.values()), errors
    return {"summary": f"error {max(errors.values()):.1e}"}


def graph(kind: str, device: torch.device) -> dict:
    """A captured step follows new inputs and a new learning rate, and AdamW goes on counting its steps."""
    rate, (x, labels) = torch.tensor(0.01, device=device), _batch(device)
    capturable = {"capturable": True} if kind == "AdamW" and device.type == "cuda" else {}
    fused, twin = _twins(kind, device, lr=rate, **capturable)

    def replay() -> None:
        fused.step(x, labels)

    replay(), twin.step(x, labels)
    if device.type == "cuda":
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            replay()
        replay = captured.replay
    for value in (0.02, 0.005):
        x.normal_(), rate.fill_(value)
        replay(), twin.step(x, labels)
    return _assert_alike(fused, twin)


def grad_scaler(kind: str, device: torch.device) -> dict:
    """A step that overflows changes nothing, whether the host waits to learn of it or, with `fused=True`, does not."""

    def step(trainer: Trainer, scaler: torch.amp.GradScaler, factor: float) -> None:
        with torch.autocast(device.type, torch.float16):
            loss = trainer.head(x, labels)
        scaler.scale(loss * factor).backward()
        scaler.step(trainer.optimizer)
        scaler.update()
        trainer.optimizer.zero_grad()

    x, labels = _batch(device)
    for on_device in (False, True):
        trainers = _twins(kind, device, fused=on_device)
        for trainer in trainers:
            scaler = torch.amp.GradScaler(device.type)
            step(trainer, scaler, factor=1.0)
            before = trainer.tensors()
            step(trainer, scaler, factor=1e38)
            torch.testing.assert_close(trainer.tensors(), before, rtol=0, atol=0)
            assert scaler.get_scale() == 2**15
            step(trainer, scaler, factor=1.0)
        result = _assert_alike(*trainers, torch.float16)
    return result


def compiled(kind: str, device: torch.device) -> dict:
    """A compiled head still leaves its gradient to the optimizer."""
    torch.compiler.reset()
    fused, twin = _twins(kind, device)
    fused.head.compile()
    for _ in range(2):
        x, labels = _batch(device)
        fused.head(x, labels).backward()
        assert fused.head.weight.grad is None
        fused.optimizer.step()
        fused.optimizer.zero_grad()
        twin.step(x, labels)
    return _assert_alike(fused, twin)
