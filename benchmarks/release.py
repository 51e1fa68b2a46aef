"""Large CPU calls beside the last release, which comes from git: python -m benchmarks.release"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.cells import Cell
from benchmarks.run import RESULTS, save, setting

ROOT = Path(__file__).parent.parent
COMMIT = "ad82319"  # 0.1.0
CELLS = [
    *(Cell("arcface", batch, 512, 85_742, dtype=dtype) for dtype in ("fp32", "bf16") for batch in (128, 512)),
    *(Cell(loss, 180, 512, 11_318) for loss in ("softmax", "proxy_anchor")),
    *(Cell(loss, 4096, 128) for loss in ("contrastive", "multi_similarity", "triplet semihard")),
]
# Two versions cannot share a process, so each tree runs this with its own benchmarks.
_TIMER = """
import json, sys, torch
from benchmarks import cells, contenders
from fastloss import measure

for fields in json.load(sys.stdin):
    cell, cpu = cells.Cell(**fields), torch.device("cpu")
    print(measure.milliseconds({"": contenders.step(cell, contenders.calls(cell, cpu)["function"])}, cpu, 1)[""])
"""


def _milliseconds(tree: Path, cells: list[Cell]) -> list[float]:
    fields = [{key: getattr(cell, key) for key in ("loss", "batch", "features", "classes", "dtype")} for cell in cells]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    output = subprocess.check_output(
        [sys.executable, "-c", _TIMER], input=json.dumps(fields), cwd=tree, env=environment, text=True
    )
    return [float(f"{float(line):.4g}") for line in output.split()]


def rows(cells: list[Cell], turns: int = 2) -> list[dict]:
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", COMMIT, "fastloss", "benchmarks"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        samples = [[_milliseconds(tree, cells) for tree in (ROOT, Path(folder))] for _ in range(turns)]
    best = torch.tensor(samples, dtype=torch.float64).amin(0).T.tolist()
    return [
        {"loss": cell.loss, "shape": cell.shape, "ms": {"now": now, "released": released}}
        for cell, (now, released) in zip(cells, best, strict=True)
    ]


def main() -> None:
    found = rows(CELLS)
    print(*found, sep="\n")
    save(RESULTS / "cpu.json", "release", setting(torch.device("cpu")) | {"rows": found})


if __name__ == "__main__":
    main()
