"""What the Triton path costs, counted with no GPU: python -m benchmarks.counts

Bytes, products and launches come from the interpreter. Python time is the host's work for a call up
to each launch, with the kernels compiled for sm_90 and not run.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fastloss
from benchmarks.run import RESULTS, save, setting
from fastloss import measure

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

CASES = {
    "arcface, B 128": ("arcface", 128, 512, {}),
    "arcface, B 512": ("arcface", 512, 512, {}),
    "proxy_anchor": ("proxy_anchor", 128, 128, {}),
    "contrastive": ("contrastive", 128, 128, {}),
    "multi_similarity": ("multi_similarity", 128, 128, {}),
    "triplet semihard": ("triplet", 128, 128, {}),
    "triplet batch_hard": ("triplet", 128, 128, {"mining": "batch_hard"}),
}


def _step(name: str, classes: int, device: str) -> measure.Step:
    loss, batch, features, options = CASES[name]
    leaves = [torch.randn(rows, features, device=device, requires_grad=True) for rows in (batch, classes)]
    leaves, labels = (
        leaves if loss in ("arcface", "proxy_anchor") else leaves[:1],
        torch.arange(batch, device=device) // 4,
    )

    def step() -> None:
        with fastloss.use_backend("triton"), torch.autocast("cpu", torch.bfloat16):
            torch.autograd.grad(getattr(fastloss, loss)(*leaves, labels, **options), leaves)

    return step


def counted(name: str) -> dict:
    from support.audit import interpreted

    (loss, batch, features, _), logs = CASES[name], []
    for step in map(partial(_step, name, device="cpu"), (256, 128) if loss == "arcface" else (128,)):
        with interpreted() as log, np.errstate(all="ignore"):
            step()
        logs.append(log)
    row = {"launches": len(log.launches), "products": log.total("flops") / (2 * batch * 128 * features)}
    slope = (logs[0].total("bytes") - log.total("bytes")) / 128 / 1024
    return row | {"kb_a_class": round(slope, 2) if slope else None, "faults": log.faults}


def python_time(name: str) -> dict:
    from support.builds import warming_up

    with warming_up(90):
        times = measure.milliseconds({name: _step(name, 85_742, "cpu")}, torch.device("cpu"), rounds=5)
    return {"python_ms": round(times[name], 2)}


def main() -> None:
    if len(sys.argv) > 1:  # a process either interprets kernels or compiles them
        print(json.dumps([(counted if sys.argv[1] == "1" else python_time)(name) for name in CASES]))
        return
    command = [sys.executable, "-m", "benchmarks.counts"]
    parts = [
        json.loads(subprocess.check_output([*command, on], env=os.environ | {"TRITON_INTERPRET": on})) for on in "10"
    ]
    rows = [{"loss": name} | counts | time for name, counts, time in zip(CASES, *parts, strict=True)]
    print(*rows, sep="\n")
    save(RESULTS / "counted.json", "triton", setting(torch.device("cpu")) | {"rows": rows})


if __name__ == "__main__":
    main()
