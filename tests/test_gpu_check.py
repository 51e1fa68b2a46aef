"""`benchmarks/gpu_check.py`, at toy sizes in the emulator."""

import json
import os
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

import fastloss
from benchmarks import contenders, gpu_cases, gpu_check, gpu_timings, witness
from benchmarks.cells import Cell
from fastloss.kernels.common import device
from fastloss.kernels.gemm import tiles

CPU = torch.device("cpu")


@pytest.fixture
def toy(tmp_path):
    def run(*arguments):
        with patch.dict(os.environ, {"OMP_NUM_THREADS": "1"}):
            status = gpu_check.main(["--toy", "--out", str(tmp_path), *arguments])
        return status, json.loads((tmp_path / "gpu_check.json").read_text())["cases"]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["--only", "values margin-logits-fp16|bad label arc|time arcface.*bf16"],
        pytest.param(["--only", "^check (?!values)|^offsets"], marks=pytest.mark.exhaustive),  # test_compiled has those
        pytest.param(["--only", "^time"], marks=pytest.mark.exhaustive),
        pytest.param(["--tune"], marks=pytest.mark.exhaustive),
    ],
    ids=["sample", "checks", "timings", "tuning"],
)
def test_it_runs_kernels(toy, arguments):
    status, cases = toy(*arguments)
    assert not status, [case for case in cases.values() if not case["ok"]]
    assert all(case["emulated_launches"] for case in cases.values())
    if timed := [case["ms"] for name, case in cases.items() if name.startswith(("time", "tune"))]:
        assert all(timed)
        assert any(len(times) > 1 for times in timed)


def test_every_tile_is_tuned_on_cells_that_use_it(monkeypatch):
    assert {role for role, _ in gpu_cases.TUNED} == set(tiles.Tiles._fields)
    launches, x = [], torch.empty(0, device="meta")
    monkeypatch.setattr("triton.KernelInterface.__getitem__", lambda *_: lambda **options: launches.append(options))
    monkeypatch.setattr(device, "INTERPRETER_KNOWS_BFLOAT16", True)
    for role, cell in gpu_cases.TUNED:
        launches.clear()
        table, leaves = tiles.tiles_for(x), [x.new_empty(cell.batch, cell.features).requires_grad_()]
        if cell.classes:
            leaves.append(x.new_empty(cell.classes, cell.sub_centers, cell.features).squeeze(1).requires_grad_())
        marked = table._replace(**{role: getattr(table, role)._replace(stages=99)})
        autocast = torch.autocast("cpu", contenders.DTYPES[cell.dtype], cell.dtype != "fp32")
        with patch.dict(tiles.TABLE, {device.capability(x): marked}), fastloss.use_backend("triton"), autocast:
            getattr(fastloss, cell.loss)(*leaves, x.new_empty(cell.batch, dtype=torch.int64)).backward()
        assert any(options.get("num_stages") == 99 for options in launches), (role, cell.shape)


def test_a_timing_that_was_not_reached_fails_until_it_has_passed(toy, tmp_path, capsys):
    options = ["--only", "time circle.*D 128", "--seconds", "0"]
    assert toy(*options) == (1, {})
    assert "1 cases were not reached" in capsys.readouterr().out
    path, passed = tmp_path / "gpu_check.json", {"time circle, B 24, groups of 4, D 128": {"ok": True, "summary": "2x"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"cases": passed}))
    assert toy(*options, "--resume") == (0, passed)
    assert toy(*options) == (1, {})


def test_a_peer_that_runs_out_of_memory_is_a_result(monkeypatch):
    def greedy(*_):
        raise torch.OutOfMemoryError("Tried to allocate 256.00 GiB")

    monkeypatch.setattr(contenders.libraries, "sentence_transformers", lambda _: greedy)
    row = gpu_timings.timed(Cell("triplet all", 12, 8), CPU, rounds=1)
    assert row["out_of_memory"] == ["sentence-transformers"]
    assert {"function", "eager"} <= row["ms"].keys()


@pytest.mark.parametrize("damage", [0.0, float("nan")])
def test_the_witness_sees_one_small_row_that_is_wrong(damage):
    cell = Cell("arcface", 8, 512, 1000, without=("pml",))
    call = contenders.calls(cell, CPU)["function"]
    results, exact = contenders.step(cell, call)(), witness.exact_results(cell, call)
    witness.check(results, exact, dtype="fp32")
    results[2][results[2].norm(dim=1).argsort()[500]] = damage
    with pytest.raises(AssertionError, match="result 2"):
        witness.check(results, exact, dtype="bf16")
