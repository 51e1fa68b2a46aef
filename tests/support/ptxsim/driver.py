"""A Triton driver whose device is the emulator."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import triton
from torch.utils._python_dispatch import _disable_current_modes

from support.builds import as_device
from support.launches import Log, Use, storage_sizes

from . import arithmetic, matrix, tensormap, transfer, warp  # noqa: F401  (each registers its instructions)
from .machine import Machine
from .memory import DeviceFault, GlobalMemory
from .program import Program

LANES = 16_384  # threads that advance together
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


def _leaves(kinds: Any, values: Any) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _arguments(source: Any, metadata: Any, values: Any, memory: GlobalMemory) -> Iterator[int]:
    """The kernel's parameters as bit patterns, in the order of Triton's CUDA launcher."""
    layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for kind, value in _leaves(source.signature.values(), values):
        if kind.startswith("*"):
            yield memory.add_tensor(getattr(value, "base", value))
        elif kind.startswith("tensordesc"):
            layout = next(layouts, None)
            if layout is None:
                raise NotImplementedError("a host tensor descriptor on a card without bulk copies")
            yield memory.add_parameter(tensormap.encode(memory.add_tensor(value.base), value, layout))
            yield from (*value.shape, *value.strides)
        elif kind in ("fp32", "fp64"):
            yield int.from_bytes(struct.pack("f" if kind == "fp32" else "d", value), "little")
        else:
            yield int(value)


@cache
def _program(kernel: Any) -> Program:
    kernel._init_handles()  # raises OutOfResources as the card would
    return Program(kernel.name, kernel.asm["ptx"])


def _launch(log: Log, find_races: bool, kernel: Any, *call: Any) -> None:
    grid, values, program, metadata = call[:3], call[9:], _program(kernel), kernel.metadata
    if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise DeviceFault(f"{program.name}: the grid {grid} is too large")
    programs, threads, flops = int(np.prod(grid)), metadata.num_warps * 32, 0
    with _disable_current_modes(), np.errstate(all="ignore"):
        memory = GlobalMemory(find_races)
        arguments = list(_arguments(kernel.src, metadata, values, memory))
        scratch = np.zeros(programs * metadata.global_scratch_size + 1, np.uint8)
        symbols = dict(zip(program.parameters, [*arguments, memory.add_array(scratch), 0], strict=True))
        symbols |= {name: memory.add_array(data) for name, data in program.tables.items()}
        together = 1 if program.takes_locks else max(LANES // threads, 1)
        for first in range(0, programs, together):
            ids = np.arange(first, min(first + together, programs))
            machine = Machine(program, symbols, memory, grid, ids, threads, metadata.shared)
            machine.run()
            flops += machine.half_flops
            log.faults += [f"{program.name}: {race}" for race in memory.races()]
        uses = [Use(storage, size, *memory.traffic(storage)) for storage, size in storage_sizes(values).items()]
    log.launches.append({"kernel": kernel.name, "compiled": kernel, "half_flops": flops, "uses": uses})


@contextmanager
def emulated(capability: int, find_races: bool = True) -> Iterator[Log]:
    """Compile each launch for this compute capability and run its PTX. Raises DeviceFault where a GPU would fault."""
    log, compiled = Log(), triton.compiler.CompiledKernel
    with (
        as_device(capability),
        patch.object(compiled, "run", property(lambda kernel: partial(_launch, log, find_races, kernel))),
        patch.object(compiled, "launch_metadata", lambda *_: None),
    ):
        yield log
