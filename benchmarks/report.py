"""Rewrite the tables and plots of the docs from the results files: python -m benchmarks.report"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cells import SUITES
from benchmarks.contenders import OURS, YARDSTICK
from benchmarks.run import RESULTS, fastest_peer

ROOT = Path(__file__).parent.parent
_NAMES = {
    "function": "fastloss",
    "compiled": "torch.compile",
    "pml": "pytorch-metric-learning",
    "eager": "eager PyTorch",
}
_HEADLINES = [
    *(("arcface", f"B {batch}, C 85,742, D 512{dtype}") for dtype in ("", ", bf16") for batch in (128, 512)),
    *((loss, "B 1,024, groups of 4, D 512") for loss in ("multi_similarity", "triplet semihard")),
    ("multi_similarity", "B 4,096, groups of 4, D 128"),
    ("contrastive", "B 64, groups of 4, D 128"),
]


def table(header: list[str], rows: Iterable[list[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _ms(row: dict, name: str) -> str:
    return _figure(row["ms"].get(name))


def _figure(value: float | None) -> str:
    return (
        "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2f}"
    )


def _ratio(row: dict, name: str, ours: str = "function") -> str:
    return f"{row['ms'][name] / row['ms'][ours]:.1f}×" if name in row["ms"] else ""


def _setting(suite: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in suite["versions"].items())
    return f"{suite['hardware']}; {versions}; {suite['date']}."


def _cells(rows: list[dict]) -> str:
    def line(row: dict) -> list[object]:
        peer = fastest_peer(row)[0]
        others = ", ".join(
            f"{name} {_ms(row, name)}" for name in row["ms"] if name not in (*OURS, "eager", "compiled", "pml")
        )
        peaks = " / ".join(f"{row['peak_mib'][name] or 0:,.0f}" for name in ("function", peer))
        times = [_ms(row, name) for name in ("function", "eager", "compiled", "pml")]
        times.insert(1, _figure(row.get("products_ms")))
        return [row["loss"], row["shape"], *times, others, f"**{_ratio(row, peer)}**", peaks]

    header = ["Loss", "Shape", "fastloss", "Its products", "Eager", "Compiled", "PML", "Other", "Ratio", "Peak MiB"]
    return table(header, map(line, sorted(rows, key=lambda row: fastest_peer(row)[1])))


def _slower_than_eager(rows: list[dict]) -> list[dict]:
    def fastest_eager(row: dict) -> float:
        return min((ms for name, ms in row["ms"].items() if name not in (*OURS, "compiled")), default=math.inf)

    return [row for row in rows if fastest_eager(row) < row["ms"]["function"]]


def _named(rows: list[dict]) -> str:
    return "; ".join(f"{row['loss']} at {row['shape']}" for row in rows) or "none"


def _checks(cells: list[dict], release: list[dict], steps: list[dict]) -> str:
    long = [row for row in cells if row["cell"]["dtype"] == "fp32" and row["ms"]["function"] > 10]
    lines = [f"Slower than an eager peer, of {len(long)} fp32 calls over 10 ms: {_named(_slower_than_eager(long))}."]
    if release:
        slower = [row for row in release if row["ms"]["now"] > 1.1 * row["ms"]["released"]]
        lines.append(f"Over 10% slower than in 0.1.0, of {len(release)} large calls: {_named(slower)}.")
    if full := [row for row in steps if "dense" in row["ms"]]:
        slower = [row for row in full if row["ms"]["fuse"] >= row["ms"]["dense"]]
        lines.append(f"No faster with `fuse=` than without, of {len(full)} whole steps: {_named(slower)}.")
    return "\n".join(f"- {line}" for line in lines)


def _tally(rows: list[dict]) -> str:
    slower = _slower_than_eager(rows)
    ratios = [fastest_peer(row)[1] for row in rows if "compiled" in row["ms"]]
    brief = sum(row["ms"]["function"] < 1 for row in slower)
    doubled, behind = sum(ratio >= 2 for ratio in ratios), sum(ratio < 1 for ratio in ratios)
    return (
        f"Of {len(rows)} cells, {len(slower)} are slower than an eager peer; {brief} of those take under 1 ms.\n"
        f"Of the {len(ratios)} that have `torch.compile` as a peer too, {doubled} are at least twice as fast as "
        f"every peer, and {behind} are slower than one."
    )


def _counted(rows: list[dict]) -> str:
    def on_both(figure: Callable[[dict], object]) -> Callable[[dict], str]:
        return lambda row: f"{figure(row['sm_90'])} / {figure(row['sm_80'])}"

    columns = {
        "Case": itemgetter("name"),
        "Issue rate": on_both(lambda code: f"{max(code['issue_rates'].values()):.2f}"),
        "Drains": on_both(itemgetter("drains")),
        "Spilled bytes": on_both(lambda code: max(code["spill_bytes"].values(), default=0)),
        "Half products": lambda row: f"{row['half_products']:g}",
        "Launches": itemgetter("launches"),
    }
    if "kb_a_class" in rows[0]:
        columns |= {
            "Passes": lambda row: f"{row['passes']:g}",
            "Traffic, KB a class": lambda row: f"{row['kb_a_class']:.1f}",
            "Peak, KB a class": lambda row: f"{row['peak_kb_a_class']:.2f}",
        }
    return table(list(columns), ([column(row) for column in columns.values()] for row in rows))


def blocks() -> dict[str, str]:
    suites = {
        name: suite
        for file in ("cpu", "counted", "fallback", "training")
        for name, suite in json.loads((RESULTS / f"{file}.json").read_text()).items()
    }
    rows = defaultdict(list, {name: suite["rows"] for name, suite in suites.items()})
    found = {name: _cells(rows[name]) for name in SUITES}
    found["setting"] = _setting(suites["faces"])
    interfaces = [row for cells in rows.values() for row in cells if "module" in row.get("ms", ())]
    found["interfaces"] = table(
        ["Loss", "Shape", *(name.capitalize() for name in OURS)],
        ([row["loss"], row["shape"], *(_ms(row, name) for name in OURS)] for row in interfaces),
    )
    found["steps"] = table(
        ["What", "Shape", "Way", "ms", "Peak MiB"],
        (
            [row["loss"], row["shape"], name, _ms(row, name), row["peak_mib"].get(name, "")]
            for row in rows["steps"]
            for name in row["ms"]
        ),
    )
    found["step_headlines"] = table(
        ["Whole step", "ms", "Against torch.compile", "Against Partial FC", "Peak MiB", "torch.compile's"],
        (
            [
                row["shape"],
                _ms(row, "fuse"),
                *(_ratio(row, name, ours="fuse") for name in ("compiled", "Partial FC")),
                *(f"{row['peak_mib'][name]:,}" for name in ("fuse", "compiled")),
            ]
            for row in rows["steps"]
            if "fuse" in row["ms"]
        ),
    )
    found["beside_arcface"] = table(
        ["Loss", "Shape", "ms", "ArcFace's", "Times as long", "Peak MiB", "ArcFace's"],
        (
            [
                row["loss"],
                row["shape"],
                _ms(row, "function"),
                _figure(row[YARDSTICK]["ms"]),
                f"{row[YARDSTICK]['times']:.2f}",
                *(f"{peak:,.0f}" for peak in (row["peak_mib"]["function"], row[YARDSTICK]["peak_mib"])),
            ]
            for row in rows["reshaping"]
        ),
    )
    found["search"] = table(
        ["Call", "Shape", "ms", "Its products alone", "Times as long", "Peak MiB"],
        (
            [
                row["loss"],
                row["shape"],
                *(_ms(row, name) for name in ("function", "products")),
                f"{row['ms']['function'] / row['ms']['products']:.2f}",
                row["peak_mib"]["function"],
            ]
            for row in rows["search"]
        ),
    )
    found["scale"] = table(
        ["Loss", "Shape", "ms", "Beyond gradients, MiB", "Limit, MiB"],
        (
            [row["loss"], row["shape"], _ms(row, "function"), row["peak_mib"]["function"], row["limit_mib"]]
            for row in rows["scale"]
        ),
    )
    found |= {name: _counted(cells) for name, cells in rows.items() if name.startswith("counted")}
    found["counted_setting"] = _setting(suites["counted"])
    found["python_time"] = table(["Case", "ms"], ([row["name"], row["python_ms"]] for row in rows["python_time"]))
    found["release"] = table(
        ["Loss", "Shape", "Now", "0.1.0"],
        ([row["loss"], row["shape"], _ms(row, "now"), _ms(row, "released")] for row in rows["release"]),
    )
    found["omniglot_arcface"] = table(
        ["The loss ran on", "Autocast", "`fuse=`", "First loss", "Last loss", "Error"],
        (
            [
                row["ran_on"],
                row["run"]["dtype"],
                "yes" if row["run"]["fuse"] else "no",
                *row["first_and_last_loss"],
                f"{row['error']:.1%}",
            ]
            for row in rows["omniglot_arcface"]
        ),
    )
    found["fallback"] = table(
        ["Loss", "Shape", "Operations", "Half products", "float32 products", "GB moved"],
        (
            [
                row["loss"],
                row["shape"],
                *(f"{row['fastloss'][key]:,g} / {row['plain'][key]:,g}" for key in row["plain"]),
            ]
            for row in rows["fallback"]
        ),
    )
    found["omniglot"] = table(
        ["Loss", "Steps", "Error"], ([row["loss"], row["steps"], f"{row['error']:.1%}"] for row in rows["omniglot"])
    )
    named = {(row["loss"], row["shape"]): row for cells in rows.values() for row in cells if "cell" in row}
    found["tally"] = _tally(list(named.values()))
    found["checks"] = _checks(list(named.values()), rows["release"], rows["steps"])
    peers, headlines = ("compiled", "eager", "pml"), map(named.get, _HEADLINES)
    found["headlines"] = table(
        ["Loss", "Shape", "ms", *(f"Against {_NAMES[name]}" for name in peers)],
        (
            [row["loss"], row["shape"], _ms(row, "function"), *(_ratio(row, name) for name in peers)]
            for row in headlines
        ),
    )
    return found


def plot(rows: list[dict], axis: str, title: str, path: Path) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    for panel, field, label in zip(
        figure.subplots(1, 2), ("ms", "peak_mib"), ("time, ms", "peak memory, MiB"), strict=True
    ):
        for name in ("function", "compiled", "eager"):
            points = [(row["cell"][axis], row[field][name]) for row in rows if row[field].get(name)]
            panel.loglog(*zip(*points, strict=True), "o-", label=_NAMES[name])
        panel.set(xlabel=axis, ylabel=label)
        panel.grid(alpha=0.3, which="both")
    panel.legend()
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def filled(text: str, found: dict[str, str]) -> str:
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}\n{found[m[2]]}\n\n{m[3]}", text, flags=re.S
    )


def main() -> None:
    found = blocks()
    for page in (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"):
        page.write_text(filled(page.read_text(), found))
    print(found["checks"])
    growth = json.loads((RESULTS / "cpu.json").read_text())["growth"]
    for loss, axis, shape in (("arcface", "classes", "B 128, D 512"), ("multi_similarity", "batch", "D 128")):
        rows = [row for row in growth["rows"] if row["loss"] == loss]
        plot(
            rows,
            axis,
            f"{loss}, forward and backward, {shape}, fp32. CPU: {growth['hardware']}",
            ROOT / "docs" / f"{axis}.png",
        )


if __name__ == "__main__":
    main()
