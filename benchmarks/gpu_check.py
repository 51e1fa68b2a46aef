"""Check and time fastloss on a GPU, from a bare checkout: python benchmarks/gpu_check.py --out DIR

It needs only PyTorch, Triton and NumPy, and ends within nine minutes. Cases run in child processes,
so one that crashes or spoils the CUDA context costs only itself.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
CASE_SECONDS = 120


def _work(pipe: Connection, toy: bool) -> None:
    from benchmarks.gpu_cases import cases

    known = cases(toy)
    while (name := pipe.recv()) is not None:
        try:
            pipe.send({"ok": True} | known[name]())
        except Exception as error:
            pipe.send({"ok": False, "summary": f"{type(error).__name__}: {error}"[:1500]})
            return


def run(names: list[str], workers: int, deadline: float, toy: bool, results: dict, out: Path) -> None:
    context, waiting = multiprocessing.get_context("spawn"), names[::-1]
    busy: dict[Connection, tuple[multiprocessing.Process, str, float]] = {}

    def assign(pipe: Connection | None = None, process: multiprocessing.Process | None = None) -> None:
        if pipe is None:
            pipe, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, toy))
            process.start()
            theirs.close()
        busy[pipe] = process, waiting.pop(), time.monotonic() + CASE_SECONDS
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
            results["cases"][name] = result
            out.write_text(json.dumps(results, indent=1))
            if result["ok"] and waiting:
                assign(pipe, process)
            else:
                process.kill()
                process.join()
    for process, *_ in busy.values():
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for gpu_check.json")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--tune", action="store_true", help="time other tile shapes instead")
    parser.add_argument("--seconds", type=float, default=510, help="the time limit")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, to test this script")
    options, start = parser.parse_args(), time.monotonic()

    if options.toy:
        os.environ["TRITON_INTERPRET"] = "1"
    import torch

    from benchmarks.gpu_cases import cases
    from benchmarks.run import setting
    from fastloss import sampling

    if not (options.toy or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA device; --toy runs the logic on the CPU")
    names = [name for name in cases(options.toy) if options.only in name and name.startswith("tune") == options.tune]
    results = setting(torch.device("cpu" if options.toy else "cuda")) | {
        "toy": options.toy,
        "sampler": sampling.status(),
        "cases": {},
    }
    options.out.mkdir(parents=True, exist_ok=True)
    out = options.out / "gpu_check.json"
    out.write_text(json.dumps(results))
    # Checks share the GPU, since compiling takes most of their time. Timings have it alone.
    checks = [name for name in names if name.startswith("check")]
    workers = 1 if options.toy else min(os.cpu_count() or 1, 8)
    run(checks, workers, start + 0.4 * options.seconds, options.toy, results, out)
    run([name for name in names if name not in checks], 1, start + options.seconds, options.toy, results, out)

    found = {name: results["cases"].get(name) for name in names}
    passed = [name for name in checks if found[name] and found[name]["ok"]]
    print(f"\n{results['hardware']}, {results['versions']}\nclass sampler: {results['sampler']}")
    print(f"{len(passed)} of {len(checks)} checks passed")
    for name, result in found.items():
        if result and name not in passed:
            print(f"{'ok  ' if result['ok'] else 'FAIL'} {name}: {result['summary'].splitlines()[0][:150]}")
    if missed := [name for name in names if not found[name]]:
        print(f"{len(missed)} cases were not reached in time, from {missed[0]!r}; select them with --only")
    print(f"results: {out}")
    return int(len(passed) < len(checks) or any(result and not result["ok"] for result in found.values()))


if __name__ == "__main__":
    sys.exit(main())
