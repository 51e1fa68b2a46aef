"""Run calls as compiled code in the emulator, and print their errors and builds.

    PYTHONPATH=.:tests python -m support.compiled_calls 90 'arcface-bf16-512' 'circle*-fp32-*'

A call's name is its variant, its dtype and its width. With no pattern, all of them run.
"""

import argparse
import sys
import time
import traceback
from contextlib import contextmanager
from fnmatch import fnmatch
from typing import NamedTuple

from support.backends import Backend
from support.builds import SHARED_MEMORY_KB, builds_in, compiled
from support.calls import WIDTH, every_call
from support.compare import compared, differentiate, place, under
from support.launches import TorchOps
from support.ptxsim import emulated


class LoopLimit(NamedTuple):
    issue_rate: float  # instructions for each tensor cycle
    drains: int


# For every product loop at D = 512. These architectures' builds are also run, and must not spill.
LOOP_LIMITS = {80: LoopLimit(issue_rate=0.6, drains=0), 90: LoopLimit(issue_rate=0.35, drains=0)}
# These miss the target on sm_80 in float32, with the narrow tile. A deeper one spills, or leaves no room to prefetch.
_SLOWER_LOOPS = {
    (80, name, "fp32"): 0.65 for name in ("arcface-everything", "arcface-everything-fused-step", "circle-softmax")
}
_WIDTHS_WITHOUT_SPILLS = (128, WIDTH)


class _Emulator(Backend):
    def __init__(self, architecture):
        self.architecture, self.device = architecture, "cpu"

    @contextmanager
    def audited(self):
        with emulated(self.architecture) as self.log, TorchOps(self.log):
            yield self.log


def run(call, architecture):
    """The comparison with float64, and the log."""
    backend = _Emulator(architecture)
    with call.prepared("cpu") as (fused, dense, arguments):
        return compared(backend, call.name, arguments, call.dtype, dense=dense, fused=fused), backend.log


def compile_only(call, architecture):
    device = "cpu" if call.waits else "meta"
    with call.prepared(device) as (fused, _, arguments), compiled(architecture) as log:
        differentiate(under(_Emulator(architecture).autocast(call.dtype), fused), place(arguments, device))
    return log


def has_consumer_tiles(architecture):
    """Whether its builds show what sm_89's need."""
    from fastloss.kernels.gemm.tiles import TABLE

    return TABLE.get(architecture, TABLE[80]) == TABLE.get(89, TABLE[80])


def _build_faults(build, architecture, call):
    shared_kb = SHARED_MEMORY_KB[89 if has_consumer_tiles(architecture) else architecture]
    faults = {
        f"needs over {shared_kb} KB of shared memory": build.shared_kb > shared_kb,
        "multiplies without the tensor cores": build.matrix_unit == "fma",
        "overwrites an operand in flight": build.early_writes,
        "has atomics": build.atomics,
    }
    if limit := LOOP_LIMITS.get(architecture):
        loops = build.loops if call.features == WIDTH else []
        rate = _SLOWER_LOOPS.get(
            (architecture, call.name.removesuffix("-recomputed"), call.dtype_name), limit.issue_rate
        )
        faults |= {
            "spills": build.spill_bytes and call.features in _WIDTHS_WITHOUT_SPILLS,
            "drains its products": any(loop.drains > limit.drains for loop in loops),
            f"has a loop above {rate}": any(loop.issue_rate > rate for loop in loops),
        }
    return [f"{fault}: {build}" for fault, found in faults.items() if found]


def check(call, architecture, log, comparison=None):
    builds = builds_in(log).values()
    faults = [fault for fault in log.faults if not (call.waits and "host wait" in fault)]
    faults += [fault for build in builds for fault in _build_faults(build, architecture, call)]
    assert builds, f"{call} launched no kernel"
    if comparison:
        comparison.check(call.limit)
    assert not faults, "\n".join([f"{call} on sm_{architecture}", *faults])


def _report(call, architecture, emulate, seen):
    start = time.process_time()
    comparison, log = run(call, architecture) if emulate else (None, compile_only(call, architecture))
    print(f"{call}: {len(log.launches)} launches, {time.process_time() - start:.1f} s")
    if comparison:
        print("  errors:", *(f"{key} {error:.1e}" for key, error in comparison.errors().items()), end="; ")
        print("worst rows over their limit:", *(f"{k} {v:.2f}" for k, v in comparison.row_excess(call.limit).items()))
    for key, build in builds_in(log).items():
        if key not in seen:
            seen.add(key)
            print(f"  {build}")
    check(call, architecture, log, comparison)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architecture", type=int, choices=SHARED_MEMORY_KB)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--width", type=int, default=WIDTH, help="of the variants")
    parser.add_argument("--compile-only", action="store_true")
    options, seen, failed = parser.parse_args(), set(), []
    calls = [c for c in every_call([options.width]) if any(fnmatch(str(c), pattern) for pattern in options.patterns)]
    if not calls:
        parser.error(f"nothing matches; the calls are {' '.join(map(str, every_call([options.width])))}")
    for call in calls:
        try:
            _report(call, options.architecture, not options.compile_only, seen)
        except Exception as error:
            print(f"FAILED {call}:", error if isinstance(error, AssertionError) else traceback.format_exc())
            failed.append(str(call))
        sys.stdout.flush()
    print(f"{len(calls) - len(failed)} of {len(calls)} passed, with {len(seen)} builds.", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
