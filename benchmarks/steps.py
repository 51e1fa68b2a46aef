"""Whole training steps of a large head (forward, backward, SGD with momentum), beside a plain Partial FC."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

import fastloss
from benchmarks.baselines import partial_fc
from fastloss import measure, sampling
from fastloss.dropin import insightface


class Training(NamedTuple):
    classes: int
    batch: int
    features: int
    rate: float
    heads: tuple[str, ...]


ON_CPU = [
    Training(1_000_000, 128, 512, 0.1, ("sparse_grad", "dense", "plain")),
    Training(1_000_000, 128, 128, 0.1, ("sparse_grad",)),
    Training(10_000_000, 128, 128, 0.01, ("sparse_grad",)),
    Training(85_742, 512, 512, 1.0, ("PartialFC_V2", "dense", "plain")),
]
ON_GPU = [
    Training(2_059_906, 512, 512, 0.2, ("sparse_grad", "dense", "plain")),
    Training(10_000_000, 512, 512, 0.1, ("sparse_grad",)),
]


def _step(kind: str, case: Training, device: torch.device) -> tuple[measure.Step, int]:
    """Also returns the bytes of the weights and their momentum."""
    sparse = kind == "sparse_grad"
    with device:
        if kind == "plain":
            head = partial_fc.PartialFC(case.classes, case.features, case.rate)
        elif kind == "PartialFC_V2":
            head = insightface.PartialFC_V2(insightface.CosFace(), case.features, case.classes, case.rate).to(device)
        else:
            head = fastloss.nn.CosFace(
                case.classes, case.features, margin=0.4, sample_rate=case.rate, sparse_grad=sparse
            )
        x = torch.randn(case.batch, case.features, requires_grad=True)
        labels = torch.randint(case.classes, (case.batch,))
    kinds: dict[bool, Callable] = {True: fastloss.optim.SparseSGD, False: torch.optim.SGD}
    optimizer = kinds[sparse](head.parameters(), 0.1, 0.9, weight_decay=5e-4)

    def step() -> None:
        head(x, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, 2 * head.weight.nbytes


def measured(case: Training, device: torch.device, rounds: int = 2) -> dict:
    """One head at a time, as they do not fit in memory together. The peak counts weights and momentum."""
    times, peaks = {}, {}
    for kind in case.heads:
        step, held = _step(kind, case, device)
        times[kind] = float(f"{measure.milliseconds({kind: step}, device, rounds)[kind]:.4g}")
        peaks[kind] = round((held + (measure.peak_bytes(step, device) or 0)) / 2**20)
        del step
    shape = f"B {case.batch:,}, C {case.classes:,}, D {case.features}, rate {case.rate:g}"
    return {"loss": "cosface step", "shape": shape, "ms": times, "peak_mib": peaks}


def sampler(classes: int, wanted: int, device: torch.device) -> dict:
    labels, state = torch.randint(classes, (min(512, wanted),), device=device), sampling.new_state().to(device)
    steps = {
        "fastloss": partial(sampling.sample_classes, labels, state, -100, 0, classes, wanted),
        "plain": partial(partial_fc.sample, labels, classes, wanted),
    }
    times = {name: float(f"{value:.4g}") for name, value in measure.milliseconds(dict(steps), device).items()}
    return {"loss": "sampler", "shape": f"{wanted:,} of {classes:,}", "ms": times, "peak_mib": {}}


def rows(device: torch.device) -> Iterator[dict]:
    yield from (sampler(2_000_000, wanted, device) for wanted in (200_000, 400_000))
    yield from (measured(case, device) for case in (ON_GPU if device.type == "cuda" else ON_CPU))
