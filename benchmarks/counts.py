"""What the Triton path costs, counted with no GPU: python -m benchmarks.counts [PATTERN ...]

Each case is compiled at its true size on meta tensors, and run in the emulator with few classes. A case whose builds
and launches have not changed since it was saved is not run again. docs/benchmarks.md has the method.
"""

import argparse
import hashlib
import json
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import fastloss
from benchmarks.cells import RESHAPING
from benchmarks.contenders import DTYPES
from benchmarks.run import RESULTS, save, setting
from support.builds import build_of, builds_in, compiled, warming_up
from support.launches import Log, TorchOps
from support.memory import PeakMemory
from support.ptxsim import emulated

# Classes, or rows of a pair loss, in the emulator. They are whole tiles, and enough for two chunks.
_SIZES = (512, 768)


class Step(NamedTuple):
    phases: list[Callable[[], None]]  # forward, backward and any optimizer's step
    inputs: list[Tensor]

    def __call__(self) -> None:
        for phase in self.phases:
            phase()


def _fused(name: str, W: Tensor) -> tuple[torch.optim.Optimizer, list[Tensor]]:
    """An optimizer that is past its first step, and its state."""
    options, keys = ({"momentum": 0.9}, ["momentum_buffer"]) if name == "SGD" else ({}, ["exp_avg", "exp_avg_sq"])
    optimizer = getattr(fastloss.optim, f"Sparse{name}")([W], weight_decay=5e-4, fuse=[W], **options)
    optimizer.state[W] = {key: torch.zeros_like(W) for key in keys}
    return optimizer, list(optimizer.state[W].values())


class Case(NamedTuple):
    loss: str = "arcface"
    batch: int = 512
    classes: int = 1_000_000  # in use; 0 for a pair loss
    features: int = 512
    dtype: str = "bf16"  # of autocast; the inputs are fp32
    sub_centers: int = 0
    one_class_in: int = 1  # sampling
    sparse_grad: bool = False
    transposed: bool = False
    label_smoothing: float = 0.0
    learned_scale: bool = False
    optimizer: str = ""  # with `fuse=`
    workspace: int | None = None

    @property
    def size(self) -> int:
        return self.classes or self.batch

    def resized(self, size: int) -> "Case":
        return self._replace(classes=size) if self.classes else self._replace(batch=size)

    def _call(self) -> tuple[Callable[[], Tensor], list[Tensor]]:
        """The loss, and what needs its gradient."""
        x, labels = torch.randn(self.batch, self.features, requires_grad=True), torch.arange(self.batch) // 4
        if self.loss == "infonce":
            keys = torch.randn_like(x, requires_grad=True)
            return partial(fastloss.infonce, x, keys), [x, keys]
        if not self.classes:
            return partial(getattr(fastloss, self.loss), x, labels), [x]
        if self.one_class_in > 1:
            head = fastloss.nn.ArcFace(
                self.classes * self.one_class_in,
                self.features,
                sample_rate=1 / self.one_class_in,
                sparse_grad=self.sparse_grad,
            )
            return partial(head, x, labels % _SIZES[0] * self.one_class_in), [x, head.weight]
        W = torch.randn(self.classes, *[self.sub_centers] if self.sub_centers else [], self.features)
        W = (W.T.contiguous().T if self.transposed else W).requires_grad_()
        learned = {"scale": torch.full((), 64.0, requires_grad=True)} if self.learned_scale else {}
        options = dict(RESHAPING.get(self.loss, {"label_smoothing": self.label_smoothing}))
        if "bias" in options:
            learned["bias"] = torch.full((), options["bias"], requires_grad=True)
        loss = partial(getattr(fastloss, self.loss.split()[0]), x, W, labels % _SIZES[0], **options | learned)
        return loss, [x, W, *learned.values()]

    @contextmanager
    def step(self, device: str) -> Iterator[Step]:
        torch.manual_seed(0)
        with torch.device(device):
            (loss, leaves), sampled, losses = self._call(), torch.arange(self.classes) * self.one_class_in, []

        def forward() -> None:
            with torch.autocast("cpu", DTYPES[self.dtype], self.dtype != "fp32"):
                losses.append(loss())

        def backward() -> None:
            losses.pop().backward()

        def clear() -> None:
            for leaf in leaves:
                leaf.grad = None

        optimizer, states = _fused(self.optimizer, leaves[1]) if self.optimizer else (None, [])
        phases = [forward, backward, *([optimizer.step] if optimizer else []), clear]
        fastloss.set_workspace_limit(self.workspace)
        with fastloss.use_backend("triton"), patch("fastloss.sampling.sample_classes", lambda *_, **__: sampled):
            yield Step(phases, leaves + states)
        fastloss.set_workspace_limit(None)


SUITES = {
    "counted": {
        f"B {batch:,}, {dtype}": Case(batch=batch, classes=classes, dtype=dtype)
        for batch, classes in ((512, 1_000_000), (4096, 51_000))
        for dtype in ("bf16", "fp16", "fp32")
    },
    "counted_steps": {
        **{optimizer: Case(optimizer=optimizer) for optimizer in ("SGD", "AdamW")},
        **{f"SGD, {dtype}": Case(dtype=dtype, optimizer="SGD") for dtype in ("fp16", "fp32")},
        "SGD, rate 0.2": Case(classes=200_000, one_class_in=5, optimizer="SGD"),
    },
    "counted_heads": {
        **{f"B 1,024, {dtype}": Case(batch=1024, dtype=dtype) for dtype in ("bf16", "fp16")},
        **{f"D {features:,}": Case(features=features) for features in (192, 256, 768, 2048)},
        "3 sub-centers, C 360,000": Case(classes=360_000, sub_centers=3),
        "rate 0.2": Case(classes=200_000, one_class_in=5),
        "rate 0.2, sparse_grad": Case(classes=200_000, one_class_in=5, sparse_grad=True),
        "weights stored [D, C]": Case(transposed=True),
        "label smoothing": Case(label_smoothing=0.1),
        "learned scale": Case(learned_scale=True),
    },
    "counted_reshaping": {f"{loss}, C 85,742": Case(loss, classes=85_742) for loss in ("arcface", *RESHAPING)},
    "counted_pairs": {
        f"{loss}, B {batch:,}": Case(loss, batch, classes=0)
        for loss in ("contrastive", "triplet", "npair", "multi_similarity", "circle")
        for batch in (1024, 16_384)
    },
    "counted_in_batch": {
        f"{loss}, B {batch:,}": Case(loss, batch, classes=0, features=features)
        for loss, features in (("infonce", 512), ("supcon", 128))
        for batch in (4096, 32_768)
    },
}


class Schedule(NamedTuple):
    log: Log
    kernels: list[set[str]]  # of each phase. What is chunked or recomputed shows as a kernel in a further phase.


def _compiled(case: Case, architecture: int = 90) -> Schedule:
    with case.step("meta") as step, compiled(architecture) as log:
        kernels = []
        for phase in step.phases:
            first = len(log.launches)
            phase()
            kernels.append({launch["kernel"] for launch in log.launches[first:] if "kernel" in launch})
    return Schedule(log, kernels)


def _peak_bytes(case: Case) -> int:
    """The inputs included."""
    with case.step("meta") as step, warming_up(90), PeakMemory() as memory:
        step()
    return memory.peak + sum(tensor.nbytes for tensor in step.inputs)


def _likeness(case: Case, true: Schedule, size: int) -> Case:
    """The case at this size, under a workspace limit at which it keeps and recomputes what `true` does."""
    small = case.resized(size)
    if _compiled(small).kernels == true.kernels:
        return small
    most = 4 * _peak_bytes(small)
    for limit in (int(most * 0.9**power) for power in range(80)):
        found = _compiled(small._replace(workspace=limit))
        if found.kernels == true.kernels:
            break
    else:
        raise RuntimeError(f"no workspace limit makes {small} run as it does at its true size")

    def is_alike(limit: int) -> bool:
        other = _compiled(small._replace(workspace=limit))
        return other.kernels == found.kernels and len(other.log.launches) == len(found.log.launches)

    # The least such limit makes the chunks even, so that none ends in a part of a tile.
    limits = range(limit, limit // 2, -1024)[::-1]
    return small._replace(workspace=limits[bisect_left(limits, True, key=is_alike)])


def small_likeness(case: Case) -> Case:
    return _likeness(case, _compiled(case), _SIZES[0])


def _emulated(case: Case) -> Log:
    # The parts of a split sum stop growing once they fill the device, so they are no cost of a class.
    one_split = patch("fastloss.kernels.gemm.partials.multiprocessors", lambda _: 1)
    with case.step("cpu") as step, one_split, emulated(90, find_races=False) as log, TorchOps(log):
        step()
    return log


def _traffic(log: Log) -> int:
    return sum(use.read + use.written for launch in log.launches for use in launch["uses"])


def _passes(log: Log) -> float:
    """How often launches other than products go over a B x C matrix that one product writes and another reads."""
    by_products, by_others = [], []
    for launch in log.launches:
        build = build_of(launch)
        uses = [(launch.get("kernel"), use) for use in launch["uses"]]
        (by_products if build and build.matrix_unit else by_others).extend(uses)
    writers = {use.storage: kernel for kernel, use in by_products if use.written}
    matrices = {use.storage for kernel, use in by_products if use.read and writers.get(use.storage, kernel) != kernel}
    return round(sum(use.read / use.size for _, use in by_others if use.storage in matrices), 1)


def _from_the_emulator(case: Case, true: Schedule) -> dict:
    small = _likeness(case, true, _SIZES[0])
    log = _emulated(small)
    elements = small.batch * small.size * (case.sub_centers or 1)
    row = {"half_products": round(log.total("half_flops") / (2 * elements * case.features), 2)}
    if case.classes:
        more = _traffic(_emulated(_likeness(case, true, _SIZES[1]))) - _traffic(log)
        row |= {"kb_a_class": round(more / (_SIZES[1] - _SIZES[0]) / 1024, 2), "passes": _passes(log)}
    return row


def _machine_code(log: Log) -> dict:
    builds = builds_in(log).values()
    products = [build for build in builds if build.loops]
    return {
        "issue_rates": {build.kernel: round(max(loop.issue_rate for loop in build.loops), 2) for build in products},
        "drains": max((loop.drains for build in products for loop in build.loops), default=0),
        "spill_bytes": {build.kernel: build.spill_bytes for build in builds if build.spill_bytes},
    }


def _fingerprint(log: Log) -> str:
    launches = [
        (launch["op"] if "op" in launch else launch["compiled"].hash, [use.size for use in launch["uses"]])
        for launch in log.launches
    ]
    return hashlib.sha256((repr(launches) + Path(__file__).read_text()).encode()).hexdigest()[:16]


def counted(case: Case, earlier: dict) -> dict:
    true, older_card = _compiled(case), _compiled(case, 80)
    row = {"loss": case.loss, "fingerprint": _fingerprint(true.log) + _fingerprint(older_card.log)}
    if earlier.get("fingerprint") == row["fingerprint"]:
        row = dict(earlier)
    else:
        row |= {"sm_90": _machine_code(true.log), "sm_80": _machine_code(older_card.log)}
        row |= _from_the_emulator(case, true)
    row |= {"launches": len(true.log.launches)}
    return row | ({"peak_kb_a_class": round(_peak_bytes(case) / case.classes / 1024, 2)} if case.classes else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN", help="such as 'B 512*' or 'circle*'")
    patterns, path = parser.parse_args().patterns, RESULTS / "counted.json"
    names = [name for cases in SUITES.values() for name in cases]
    if not (chosen := [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]):
        parser.error(f"nothing matches; the cases are {'; '.join(names)}")
    rows = {row.get("name"): row for suite in json.loads(path.read_text()).values() for row in suite["rows"]}
    for suite, cases in SUITES.items():
        for name in (name for name in cases if name in chosen):
            rows[name] = counted(cases[name], rows.get(name, {})) | {"name": name}
            print(rows[name], flush=True)
            save(path, suite, setting(torch.device("cpu")) | {"rows": [rows[name] for name in cases if name in rows]})


if __name__ == "__main__":
    main()
