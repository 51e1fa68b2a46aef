"""Whole training steps of a large ArcFace head: forward, backward and the optimizer, beside the strongest baselines."""

import gc
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import fastloss
from benchmarks import contenders
from benchmarks.baselines import partial_fc
from benchmarks.kernel_times import kernel_times
from fastloss import measure, plain, sampling
from fastloss.dropin import insightface

OURS = ("fuse", "sparse_grad", "dense")
_OPTIONS = {"SGD": {"lr": 0.1, "momentum": 0.9}, "AdamW": {"lr": 1e-3}}
_STATES = {"SGD": 1, "AdamW": 2}  # tensors the size of the weights
_TOGETHER_BYTES = 8 * 2**30


class Training(NamedTuple):
    classes: int
    batch: int
    rate: float
    ways: tuple[str, ...]
    optimizer: str = "SGD"
    dtype: str = "fp32"  # of autocast
    features: int = 512

    @property
    def shape(self) -> str:
        sizes = f"B {self.batch:,}, C {self.classes:,}, D {self.features}"
        return f"{sizes}, rate {self.rate:g}, {self.dtype}, {self.optimizer}"

    @property
    def held_bytes(self) -> int:
        return (1 + _STATES[self.optimizer]) * 4 * self.classes * self.features


_FULL = ("fuse", "dense", "compiled")
_SAMPLED = ("fuse", "sparse_grad", "compiled", "Partial FC")
ON_CPU = [
    Training(360_232, 512, 1.0, _FULL),
    Training(85_742, 128, 1.0, _FULL, "AdamW"),
    *(Training(360_232, 128, 0.1, _SAMPLED, optimizer) for optimizer in _OPTIONS),
]
ON_GPU = [
    *(Training(1_000_000, 512, 1.0, _FULL, optimizer, "bf16") for optimizer in _OPTIONS),
    *(Training(2_059_906, 512, 0.2, _SAMPLED, optimizer, "bf16") for optimizer in _OPTIONS),
    Training(1_000_000, 512, 1.0, _FULL),
    Training(10_000_000, 512, 0.1, ("fuse",), dtype="bf16"),
]


class Trainer(NamedTuple):
    step: measure.Step
    head: torch.nn.Module
    optimizer: torch.optim.Optimizer
    x: Tensor
    labels: Tensor


def torch_optimizer(case: Training, parameters: Iterable[Tensor], weight_decay: float) -> torch.optim.Optimizer:
    kind = getattr(torch.optim, case.optimizer)
    return kind(parameters, **_OPTIONS[case.optimizer], weight_decay=weight_decay, fused=True)


def _head(way: str, case: Training) -> torch.nn.Module:
    if way == "compiled":
        loss = torch.compile(plain.arcface, fullgraph=True, dynamic=False)
        return partial_fc.SampledRows(case.classes, case.features, case.rate, loss)
    if way == "Partial FC":
        return partial_fc.PartialFC(case.classes, case.features, case.rate, angle=0.5, margin=0.0)
    if way == "drop-in":
        return insightface.PartialFC_V2(insightface.ArcFace(), case.features, case.classes, case.rate)
    sparse = way == "sparse_grad" and case.rate < 1
    return fastloss.nn.ArcFace(case.classes, case.features, sample_rate=case.rate, sparse_grad=sparse)


def build(way: str, case: Training, device: torch.device, weight_decay: float = 5e-4) -> Trainer:
    gc.collect()  # an earlier head may hold half the device
    torch.manual_seed(0)
    with device:
        x = torch.randn(case.batch, case.features, requires_grad=True)
        labels = torch.randint(case.classes, (case.batch,))
        head = _head(way, case)
    if way in ("fuse", "sparse_grad"):
        kind, fuse = getattr(fastloss.optim, f"Sparse{case.optimizer}"), [head.weight] if way == "fuse" else []
        optimizer = kind(head.parameters(), **_OPTIONS[case.optimizer], weight_decay=weight_decay, fuse=fuse)
    else:
        optimizer = torch_optimizer(case, head.parameters(), weight_decay)
    update = partial(head.step, optimizer) if way == "compiled" else optimizer.step

    def step() -> None:
        x.grad = None
        with torch.autocast(device.type, contenders.DTYPES[case.dtype], enabled=case.dtype != "fp32"):
            loss = head(x, labels)
        loss.backward()
        update()
        optimizer.zero_grad()

    return Trainer(step, head, optimizer, x, labels)


def measured(case: Training, device: torch.device, rounds: int = 1) -> dict:
    """The ways take turns where they fit in memory together. The peak counts the weights and the optimizer's state."""
    torch.compiler.reset()
    row: dict = {"loss": "arcface step", "shape": case.shape, "ms": {}, "peak_mib": {}}
    together = len(case.ways) * case.held_bytes <= _TOGETHER_BYTES
    for group in [case.ways] if together else [(way,) for way in case.ways]:
        steps = {way: build(way, case, device).step for way in group}
        if too_large := contenders.out_of_memory(steps, ours=(*OURS, "drop-in")):
            row.setdefault("out_of_memory", []).extend(too_large)
        steps = {way: step for way, step in steps.items() if way not in too_large}
        for way, time in measure.milliseconds(steps, device, rounds).items():
            row["ms"][way] = float(f"{time:.4g}")
            row["peak_mib"][way] = round((case.held_bytes + (measure.peak_bytes(steps[way], device) or 0)) / 2**20)
        if device.type == "cuda":
            row.setdefault("kernels_ms", {}).update({way: kernel_times(step) for way, step in steps.items()})
        del steps
    return row


def speed_up(row: dict) -> float | None:
    """Of the row's first way, over the fastest baseline if there is one."""
    baselines = [time for way, time in row["ms"].items() if way in ("compiled", "Partial FC")]
    return min(baselines) / next(iter(row["ms"].values())) if baselines else None


def sampler(classes: int, wanted: int, device: torch.device) -> dict:
    labels, state = torch.randint(classes, (min(512, wanted),), device=device), sampling.new_state().to(device)
    steps = {
        "fastloss": partial(sampling.sample_classes, labels, state, -100, 0, classes, wanted),
        "plain": partial(partial_fc.sample, labels, classes, wanted),
    }
    times = {name: float(f"{value:.4g}") for name, value in measure.milliseconds(dict(steps), device).items()}
    return {"loss": "sampler", "shape": f"{wanted:,} of {classes:,}", "ms": times, "peak_mib": {}}


def rows(device: torch.device) -> Iterator[dict]:
    yield sampler(2_000_000, 200_000, device)
    yield from (measured(case, device) for case in (ON_GPU if device.type == "cuda" else ON_CPU))
