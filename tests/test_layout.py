"""The package is laid out as the architecture page says."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "fastloss").rglob("*.py")
}


def imported_by(module):
    for node in ast.walk(FILES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module in FILES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_imports_point_down_the_table():
    table = re.search(r"\| In `fastloss/`.*?\n\n", (ROOT / "docs/architecture.md").read_text(), re.S)[0]
    first_cells = [row.split("|")[1] for row in table.splitlines()[2:-1]]
    depths = {name: depth for depth, cell in enumerate(first_cells) for name in re.findall(r"`(\w+)", cell)}
    part = {module: f"{module}.__init__".split(".")[1] for module in FILES}
    assert set(part.values()) == depths.keys()
    upward = [
        (module, other)
        for module in FILES
        for other in imported_by(module)
        if depths[part[other]] < depths[part[module]]
    ]
    assert not upward


def test_no_imports_form_a_cycle():
    order = TopologicalSorter({module: set(imported_by(module)) for module in FILES}).static_order()
    assert set(order) == FILES.keys()
