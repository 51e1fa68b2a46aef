"""Compile kernels for a GPU that is not there, and read what each build needs and does.

with compiled(90) as log:    # in a process without TRITON_INTERPRET; meta tensors will do
    step()
builds_in(log)
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from support.launches import Log, TorchOps, Use, storage_sizes
from support.sass import Loop, early_writes, product_loops

SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_MULTIPROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 120: 170}


class Build(NamedTuple):
    kernel: str
    registers: int
    spill_bytes: int
    shared_kb: float
    atomics: int
    matrix_unit: str | None  # "fma" for a product that misses the tensor cores
    loops: list[Loop]
    early_writes: int

    def __str__(self):
        text = f"{self.kernel}: {self.registers} registers, {self.spill_bytes} B spilled, {self.shared_kb:g} KB shared"
        loops = [f"loop at {loop.issue_rate:.2f} with {loop.drains} drains" for loop in self.loops]
        return ", ".join(filter(None, [text, self.matrix_unit, *loops]))


@cache
def _inspected(kernel):
    ptx, dump = kernel.asm["ptx"], Path(triton.knobs.nvidia.cuobjdump.path)
    unit = next((unit for unit in ("tcgen05.mma", "wgmma", "mma.sync") if unit in ptx), None)
    disassemble = unit and kernel.metadata.target.arch <= 90
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [dump, "-res-usage", *(["-sass"] if disassemble else []), cubin.name]
        listing = subprocess.check_output(command, text=True, env={"PATH": str(dump.parent)}, stderr=subprocess.STDOUT)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0])
    return Build(
        kernel=kernel.name,
        registers=registers,
        spill_bytes=stack,
        shared_kb=kernel.metadata.shared / 1024,
        atomics=len(re.findall(r"\s(?:atom|red|cp\.reduce)\.", ptx)),
        matrix_unit=unit or ("fma" if "tt.dot" in kernel.asm["ttir"] else None),
        loops=product_loops(listing) if disassemble else [],
        early_writes=early_writes(listing) if disassemble else 0,
    )


def build_of(launch):
    """For a row of the compiler's or the emulator's log. None for a PyTorch operator."""
    return _inspected(launch["compiled"]) if "compiled" in launch else None


def builds_in(log):
    """Each distinct build, by its hash."""
    return {launch["compiled"].hash: build_of(launch) for launch in log.launches if "compiled" in launch}


def as_device(capability):
    """A context in which Triton takes a card of this compute capability (90 is the H100) to be present."""
    properties = {
        "max_shared_mem": SHARED_MEMORY_KB[capability] * 1024,
        "multiprocessor_count": _MULTIPROCESSORS[capability],
    }
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton caches the target and its builds by device
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=lambda source, metadata: None,
        utils=SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=lambda *_: (None, None, 0, 0, 1024),
            fill_tma_descriptor=lambda *_: None,  # Triton 3.6's name
            fill_tma_descriptor_tiled=lambda *_: None,
        ),
    )
    return patch.object(triton.runtime.driver, "_active", driver)


@contextmanager
def warming_up(capability, instead=None):
    """Compile every launch, and call `instead(kernel, arguments)` where it would run."""
    run = triton.runtime.JITFunction.run

    def build(function, *args, **kwargs):
        kernel = run(function, *args, **kwargs | {"warmup": True})
        if instead:
            instead(kernel, [*args, *(kwargs[name] for name in function.arg_names[len(args) :] if name in kwargs)])

    with (
        as_device(capability),
        patch.object(triton.runtime.JITFunction, "run", build),
        patch.object(torch, "_assert_async", lambda *_: None),  # nothing has written its flag
    ):
        yield


@contextmanager
def compiled(capability):
    """Log every launch, and run only PyTorch's."""
    log = Log()

    def record(kernel, arguments):
        uses = [Use(storage, size) for storage, size in storage_sizes(arguments).items()]
        log.launches.append({"kernel": kernel.name, "compiled": kernel, "uses": uses})

    def record_assert(*_):
        log.launches.append({"op": "_assert_async", "uses": []})

    # Without the dispatch mode, meta tensors would take a custom operator's fake, and build nothing.
    with warming_up(capability, record), patch.object(torch, "_assert_async", record_assert), TorchOps(log):
        yield log
