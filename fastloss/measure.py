"""Time and peak memory of a step, for `python -m fastloss` and the benchmarks."""

import ctypes
import gc
import math
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

Step = Callable[[], object]
_SAMPLE_SECONDS = 0.03  # a short step is repeated for this long


def _seconds(step: Step, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def milliseconds(steps: dict[str, Step], device: torch.device, rounds: int = 3) -> dict[str, float]:
    """Each step's best time. They take turns, so that a busy moment cannot slow just one.

    A turn is two samples, as the first may find its memory handed back to the system meanwhile.
    """
    for step in steps.values():
        step()  # may compile
    best = dict.fromkeys(steps, math.inf)
    for _ in range(rounds):
        for name, step in steps.items():
            for _ in range(2):
                best[name] = min(best[name], _seconds(step, max(int(_SAMPLE_SECONDS / best[name]), 1), device))
    return {name: 1e3 * seconds for name, seconds in best.items()}


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most memory that a step holds beyond what was held before it. On CPU only Linux tells."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform != "linux":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or the step could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    step()
    return _resident("VmHWM") - before
