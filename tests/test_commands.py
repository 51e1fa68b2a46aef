"""The examples, the self-check and the benchmarks, at toy sizes."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from PIL import Image

from benchmarks import contenders, products, run, scale, search, steps
from benchmarks.baselines import pairs
from benchmarks.cells import HEADS, PAIRS, RESHAPING, TRIPLETS, Cell
from examples import train
from fastloss import sampling
from support.compare import relative_error

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")


def python(*arguments, check=True):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("loss", train.LOSSES)
def test_the_example_learns_digits(loss, tmp_path):
    assert train.main(["--loss", loss, "--steps", "50", "--picture", str(tmp_path / "train.png")]) > 0.95
    assert Image.open(tmp_path / "train.png").width > 500


def test_the_example_reads_a_folder_an_identity(tmp_path):
    for shade in (0, 120, 250):
        (tmp_path / f"shade {shade}").mkdir()
        for number in range(3):
            Image.new("RGB", (20 + number, 30), (shade + number,) * 3).save(
                tmp_path / f"shade {shade}" / f"{number}.JPG"
            )
    (tmp_path / "notes.txt").touch()
    arguments = ["--steps", "3", "--picture", str(tmp_path / "train.png"), "--images"]
    with pytest.raises(SystemExit, match="two or more folders"):
        train.main([*arguments, str(tmp_path / "shade 0")])
    assert train.main([*arguments, str(tmp_path)]) == 1


@pytest.mark.exhaustive
def test_the_distributed_example_resumes_on_more_ranks(tmp_path):
    for ranks, first, last in ((2, 0, 3), (3, 3, 5)):
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
        output = python(*launch, "examples/train_distributed.py", "--steps", last, "--checkpoints", tmp_path)
        assert f"starting at step {first} on {ranks} ranks" in output
        assert f"step {last}: loss" in output


def test_self_check():
    lines = python("-m", "fastloss", "--classes", 300, "--batch", 5).splitlines()
    assert "back end: torch" in lines
    errors = next(line for line in lines if line.startswith("fastloss   ")).split(maxsplit=3)[3]
    assert max(map(float, errors.split(","))) < 1e-4


@pytest.mark.parametrize(
    "cell",
    [
        *(Cell(loss, 12, 8, 30) for loss in (*HEADS, *RESHAPING)),
        *(Cell(loss, 40, 8, group=0) for loss in PAIRS),
        *(Cell(loss, 60, 8, group=pairs._MOST_BROADCAST + 4) for loss in TRIPLETS),
        Cell("arcface", 12, 8, 30, sub_centers=3),
        Cell("multi_similarity", 12, 8, refs=30),
        *(Cell("infonce", 12, 8, symmetric=symmetric) for symmetric in (False, True)),
    ],
    ids=lambda cell: f"{cell.loss}, {cell.shape}",
)
def test_each_baseline_computes_the_same_loss(cell, monkeypatch):
    # Tracing would take a minute in all, so the compiled contenders only take their branches for the compiler.
    monkeypatch.setattr(contenders, "_compiled", patch("torch.compiler.is_compiling", lambda: True))
    monkeypatch.setattr(Cell, "large", True)
    calls = contenders.calls(cell._replace(every_interface=cell.loss not in RESHAPING), CPU)
    if "sentence-transformers" in calls:
        reduction = {"all": "mean_active", "batch_hard": "none"}.get(cell.mining, "mean")
        function, leaves = calls["function"]
        calls["euclidean"] = lambda: function(distance="euclidean", reduction=reduction).mean(), leaves
    # The libraries have their own definitions, so each meets the call of fastloss that has them too.
    twins = {"pml": "drop-in", "drop-in": "pml", "sentence-transformers": "euclidean"}
    for name in calls.keys() - {"function", "euclidean", contenders.YARDSTICK}:
        twin = calls[twins.get(name, "function")]
        for leaf, same in zip(calls[name][1], twin[1], strict=True):
            leaf.data.copy_(same)
        for found, wanted in zip(contenders.step(cell, calls[name])(), contenders.step(cell, twin)(), strict=True):
            assert relative_error(found, wanted) < 1e-4, name


def test_a_benchmark_row():
    row = run.measured(Cell("cosface", 4, 8, 10, every_interface=True), CPU, rounds=1)
    assert row["ms"].keys() == row["peak_mib"].keys() == {"function", "module", "drop-in", "eager", "pml"}
    assert run.fastest_peer(row)[0] in ("eager", "pml")
    beside = run.measured(Cell("sphereface2", 4, 8, 10), CPU, rounds=1)
    assert beside["arcface"]["times"] == pytest.approx(beside["ms"]["function"] / beside["arcface"]["ms"], abs=0.01)
    assert beside["ms"].keys() == {"function", "eager"}
    assert scale.measured(Cell("circle", 8, 4), 2**20, CPU)["limit_mib"] == 1
    assert products.milliseconds(lambda: torch.ones(2, 2) + 1, 1) == 0
    assert products.milliseconds(lambda: torch.ones(2, 2) @ torch.ones(2, 2), 1) > 0
    for case in search.ON_CPU:
        assert search.measured(case._replace(rows=300, features=8), CPU)["ms"].keys() == {"function", "products"}
    assert steps.sampler(1000, 100, CPU)["ms"]["plain"] > 0


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_each_way_takes_the_same_steps(rate, optimizer, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    ids, weights = torch.arange(0, 40, round(1 / rate)), torch.rand(40, 8) - 0.5
    monkeypatch.setattr(steps.partial_fc, "sample", lambda *_: ids)
    monkeypatch.setattr(sampling, "sample_classes", lambda *_: ids)
    case, found = steps.Training(40, 6, rate, (), optimizer, features=8), {}
    for way in (*steps.OURS, "compiled", "drop-in", "Partial FC"):
        trainer = steps.build(way, case, CPU, weight_decay=0.0)
        rows = getattr(trainer.head, "all_rows", trainer.head.weight).data.copy_(weights)
        trainer.labels.copy_(ids[:6])
        for _ in range(3):
            trainer.step()
        found[way] = rows - weights
    for way, change in found.items():
        insightface = way in ("drop-in", "Partial FC")  # whose margin passes its gradient straight through
        assert relative_error(change, found["Partial FC" if insightface else "compiled"]) < 1e-4, way
