"""Time every loss, through every interface, beside its peers: python -m benchmarks.run [SUITE ...]"""

import argparse
import json
import platform
import re
from datetime import date
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import contenders, products, scale, search, steps
from benchmarks.cells import SUITES, Cell
from benchmarks.kernel_times import kernel_times
from fastloss import measure
from fastloss.fallback.cpu import HAS_BFLOAT16

RESULTS = Path(__file__).parent / "results"
_OTHER_SUITES = {"steps": steps.rows, "scale": scale.rows, "search": search.rows}
_PACKAGES = ("torch", "triton", "numpy", "pytorch-metric-learning", "sentence-transformers")


def setting(device: torch.device) -> dict:
    """The hardware and versions that a result belongs to."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(model name|cpu family|model)\s*: (.*)", info.read_text())) if info.exists() else {}
    processor = (
        "{model name} (family {cpu family}, model {model})".format(**fields) if len(fields) == 3 else platform.machine()
    )
    on_cpu = f"{processor} {'with' if HAS_BFLOAT16 else 'without'} bfloat16, {torch.get_num_threads()} threads"
    versions = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
    return {
        "date": date.today().isoformat(),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else on_cpu,
        "versions": {name: versions[name] for name in _PACKAGES if name in versions},
    }


def _mib(size: int | None) -> float | None:
    return None if size is None else round(size / 2**20, 1)


def timed(ways: dict[str, measure.Step], device: torch.device, rounds: int) -> dict:
    too_large = contenders.out_of_memory(ways)
    ways = {name: step for name, step in ways.items() if name not in too_large}
    times = measure.milliseconds(ways, device, rounds)
    peaks = {name: measure.peak_bytes(step, device) for name, step in ways.items()}
    beside = {}
    if (name := contenders.YARDSTICK) in times:
        ratio = times["function"] / times[name]
        beside = {"ms": float(f"{times.pop(name):.4g}"), "times": round(ratio, 2), "peak_mib": _mib(peaks.pop(name))}
    profiled = ways.keys() & {"function", "compiled"} if device.type == "cuda" else ()
    return {
        **({"kernels_ms": {name: kernel_times(ways[name]) for name in profiled}} if profiled else {}),
        "ms": {name: float(f"{value:.4g}") for name, value in times.items()},
        "peak_mib": {name: _mib(peak) for name, peak in peaks.items()},
        **({contenders.YARDSTICK: beside} if beside else {}),
    } | ({"out_of_memory": too_large} if too_large else {})


def measured(cell: Cell, device: torch.device, rounds: int | None = None) -> dict:
    rounds = rounds or (1 if cell.multiply_adds >= 2**31 else 3)
    # On a CPU without bfloat16 instructions, autocast would slow the peers many times over.
    peers_cell = cell._replace(dtype="fp32") if device.type == "cpu" and not HAS_BFLOAT16 else cell
    ways = {
        name: contenders.step(cell if name in (*contenders.OURS, contenders.YARDSTICK) else peers_cell, call)
        for name, call in contenders.calls(cell, device).items()
    }
    row = {"loss": cell.loss, "shape": cell.shape, "cell": cell._asdict(), **timed(ways, device, rounds)}
    if cell.large and device.type == "cpu":
        row["products_ms"] = float(f"{products.milliseconds(ways['function'], rounds):.3g}")
    return row


def fastest_peer(row: dict) -> tuple[str, float]:
    """Its name, and how many times as fast fastloss's function is."""
    name = min(row["ms"].keys() - set(contenders.OURS), key=row["ms"].get)
    return name, row["ms"][name] / row["ms"]["function"]


def listed(row: dict) -> str:
    beside = row.get(contenders.YARDSTICK)
    times = "  ".join(f"{name} {value:g}" for name, value in row["ms"].items())
    return f"ms: {times}" + (f"; {beside['times']} times ArcFace's {beside['ms']:g}" if beside else "")


def summary(row: dict) -> str:
    ratio = f"{fastest_peer(row)[1]:5.2f}x" if "cell" in row else " " * 6
    return f"{ratio}  {row['loss']}, {row['shape']}, {listed(row)}"


def main() -> None:
    names = [*SUITES, *_OTHER_SUITES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(names)}; all by default")
    parser.add_argument("--match", default="", help="only cells whose name has this pattern; nothing is saved")
    parser.add_argument("--rounds", type=int, help="turns of two samples: by default 3, or 1 in the longest cells")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no suite {min(unknown)!r}")
    device, every_row = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []
    path = RESULTS / f"{device.type}.json"
    for suite in options.suites or names:
        cells = [cell for cell in SUITES.get(suite, ()) if re.search(options.match, f"{cell.loss}, {cell.shape}")]
        timings = (measured(cell, device, options.rounds) for cell in cells)
        rows, source = [], _OTHER_SUITES[suite](device) if suite in _OTHER_SUITES else timings
        for row in source:
            print(summary(row), flush=True)
            rows.append(row)
        every_row += [row for row in rows if "cell" in row]
        if not options.match:
            save(path, suite, setting(device) | {"rows": rows})
    print("\nThe lowest ratios to the fastest peer:")
    print("\n".join(map(summary, sorted(every_row, key=lambda row: fastest_peer(row)[1])[:5])))


def save(path: Path, suite: str, results: dict) -> None:
    """Replace one suite in a results file, which has a line for each row."""
    saved = (json.loads(path.read_text()) if path.exists() else {}) | {suite: results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved).replace('{"loss"', '\n{"loss"').replace(" \n", "\n") + "\n")


if __name__ == "__main__":
    main()
