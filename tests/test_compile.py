"""Every kernel variant, compiled for each architecture: tensor cores, shared memory and spills."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.backends import needs_triton
from support.sass import early_writes

pytestmark = needs_triton
TESTS = Path(__file__).parent


def builds(architecture, family, widths="512"):
    from support.audit import SHARED_MEMORY_KB

    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), str(TESTS)])
    command = [sys.executable, "-m", "support.compile_variants", str(architecture), family, widths]
    found = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert found
    assert not [build for build in found if build["shared_kb"] > SHARED_MEMORY_KB[architecture]]
    assert not [build for build in found if build["matrix"] == "fma" or build["early_writes"]]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("family", ["heads", "pairs", "modules"])
def test_variants_compile(architecture, family, pytestconfig):
    may_spill = architecture not in (80, 90)
    found = builds(architecture, family, "512" if may_spill else pytestconfig.getoption("widths"))
    assert any(build["matrix"] != "-" for build in found)
    if not may_spill:
        assert not [build for build in found if build["spill_bytes"] and build["features"] in (128, 512)]


def test_an_early_write_is_found():
    loop = [
        "MOV R8, R1",
        "HGMMA.64x128x16 R24, R8, gdesc[UR4], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, {}",
        "@P0 BRA 0x0",
    ]
    listing = "\n".join(f"/*{16 * place:04x}*/ {line};" for place, line in enumerate(loop))
    assert [early_writes(listing.format(pending)) for pending in ("0x1", "0x0")] == [1, 0]


def test_new_sizes_and_margins_compile_nothing():
    assert [build for build in builds(90, "sizes") if build["variant"] != "warm-up"] == []
