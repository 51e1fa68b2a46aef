"""Check and time fastloss on a GPU, from a bare checkout: python benchmarks/gpu_check.py --out DIR

It needs only PyTorch, Triton and NumPy, and stops within nine minutes. It exits with 0 only if every case ran and
passed; --resume goes on with the others. Cases run in child processes, so one that crashes costs only itself.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
SECONDS, CASE_SECONDS = 510, 240


def _emulated(case: Callable[[], dict]) -> dict:
    import fastloss
    from support.ptxsim import emulated

    with fastloss.use_backend("triton"), emulated(90, find_races=False) as log:
        result = case()
    assert log.launches, "no kernel ran"
    return result | {"emulated_launches": len(log.launches)}


def _work(pipe: Connection, toy: bool) -> None:
    import torch

    from benchmarks.gpu_cases import cases

    torch.set_num_threads(1)  # the workers fill the cores
    known = cases(toy)
    while (name := pipe.recv()) is not None:
        torch.manual_seed(0)
        try:
            pipe.send({"ok": True} | (_emulated(known[name]) if toy else known[name]()))
        except Exception as error:
            summary = f"{type(error).__name__}: {error}"[:1500]
            pipe.send({"ok": False, "summary": summary, "traceback": traceback.format_exc()[-4000:]})
        torch.cuda.empty_cache()  # for the other workers


def run(names: list[str], *, workers: int, deadline: float, toy: bool, record: Callable[[str, dict], None]) -> None:
    context, waiting = multiprocessing.get_context("spawn"), names[::-1]
    busy: dict[Connection, tuple[multiprocessing.Process, str, float]] = {}

    def assign(pipe: Connection | None = None, process: multiprocessing.Process | None = None) -> None:
        if pipe is None:
            pipe, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, toy))
            process.start()
            theirs.close()
        busy[pipe] = process, waiting.pop(), math.inf if toy else time.monotonic() + CASE_SECONDS
        pipe.send(busy[pipe][1])

    while (waiting or busy) and time.monotonic() < deadline:
        while waiting and len(busy) < workers:
            assign()
        for process, _, limit in busy.values():
            if time.monotonic() > limit:
                process.kill()
        for pipe in wait(list(busy), 1):
            process, name, _ = busy.pop(pipe)
            try:
                result = pipe.recv()
            except (EOFError, ConnectionError):
                result = {"ok": False, "summary": f"the process died, or took over {CASE_SECONDS} s"}
            spoiled = result.pop("spoils_process", False) or not result["ok"]
            record(name, result)
            if waiting and not spoiled:
                assign(pipe, process)
                continue
            if not spoiled:
                pipe.send(None)
                process.join(10)
            process.kill()
            process.join()
    for process, *_ in busy.values():
        process.kill()
        process.join()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for gpu_check.json")
    parser.add_argument("--only", default="", metavar="PATTERN", help="such as check, 'time arcface' or 'time step'")
    parser.add_argument("--resume", action="store_true", help="keep the cases that have passed in that folder")
    parser.add_argument("--tune", action="store_true", help="time other tile shapes instead")
    parser.add_argument("--seconds", type=float, help=f"the time limit: {SECONDS}, or none with --toy")
    parser.add_argument("--toy", action="store_true", help="tiny sizes in the emulator, to test this script")
    return parser


def _print_summary(results: dict, names: list[str]) -> None:
    found = results["cases"]
    checks = [name for name in names if name.startswith("check")]
    passed = [name for name in checks if name in found and found[name]["ok"]]
    print(f"\n{results['hardware']}, {results['versions']}\nclass sampler: {results['sampler']}")
    if results["toy"]:
        print("These are toy sizes in the emulator: the times say nothing about a GPU.")
    print(f"{len(passed)} of {len(checks)} checks passed")
    for name in names:
        if name in found and name not in passed:
            print(f"{'ok  ' if found[name]['ok'] else 'FAIL'} {name}: {found[name]['summary'].splitlines()[0][:200]}")
    if missed := [name for name in names if name not in found]:
        print(f"{len(missed)} cases were not reached in time, from {missed[0]!r}; go on with --resume")


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options, start = parser.parse_args(arguments), time.monotonic()
    seconds = options.seconds if options.seconds is not None else math.inf if options.toy else SECONDS

    os.environ |= {"TRITON_INTERPRET": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    import torch

    from benchmarks.gpu_cases import cases
    from benchmarks.run import setting
    from fastloss import sampling, settings

    if not (options.toy or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA device; --toy runs tiny sizes in the emulator")
    if not options.toy and settings.backend_for(torch.empty(1, device="cuda"), torch.float32) != "triton":
        parser.error("fastloss takes its PyTorch back end on this machine, so no kernel would run")
    known = cases(options.toy)
    names = [name for name in known if name.startswith("tune") == options.tune and not name.startswith("compile")]
    if not (names := [name for name in names if re.search(options.only, name)]):
        parser.error(f"no case matches {options.only!r}")

    out = options.out / "gpu_check.json"
    results = setting(torch.device("cpu" if options.toy else "cuda"))
    results |= {"toy": options.toy, "sampler": sampling.status(), "cases": {}}
    if options.resume and out.exists():
        earlier = json.loads(out.read_text())
        if any(earlier[key] != results[key] for key in ("hardware", "versions", "toy")):
            parser.error(f"{out} is from other hardware or versions; choose another folder")
        results["cases"] = {name: case for name, case in earlier["cases"].items() if case["ok"] or name not in names}
    options.out.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1))

    def record(name: str, result: dict) -> None:
        results["cases"][name] = result
        out.write_text(json.dumps(results, indent=1))

    # Checks share the GPU, since compiling takes most of their time. Timings have it alone.
    left = [name for name in names if name not in results["cases"]]
    checks = [name for name in left if name.startswith("check")]
    timings = [name for name in left if name not in checks]
    workers = 1 if options.toy else min(os.cpu_count() or 1, 16)
    run(checks, workers=workers, deadline=start + seconds * (0.5 if timings else 1), toy=options.toy, record=record)
    if not options.toy:  # a case that fails here, as for want of memory, only compiles later
        ahead = [name for name in known if name.startswith("compile") and name.replace("compile", "time", 1) in timings]
        run(ahead, workers=workers, deadline=start + seconds * 0.7, toy=False, record=lambda *_: None)
    run(timings, workers=1, deadline=start + seconds, toy=options.toy, record=record)

    _print_summary(results, names)
    print(f"results: {out}")
    return int(not all(name in results["cases"] and results["cases"][name]["ok"] for name in names))


if __name__ == "__main__":
    sys.exit(main())
