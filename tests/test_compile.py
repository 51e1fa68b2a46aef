"""Every kernel variant, compiled for each architecture: tensor cores, shared memory and spills."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.backends import needs_triton

pytestmark = needs_triton
TESTS = Path(__file__).parent


def builds(architecture, family):
    from support.audit import SHARED_MEMORY_KB

    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), str(TESTS)])
    command = [sys.executable, "-m", "support.compile_variants", str(architecture), family]
    found = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert found
    assert not [build for build in found if build["shared_kb"] > SHARED_MEMORY_KB[architecture]]
    assert not [build for build in found if build["matrix"] == "fma"]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("family", ["heads", "pairs"])
def test_variants_compile(architecture, family):
    found = builds(architecture, family)
    assert any(build["matrix"] != "-" for build in found)
    if architecture in (80, 90):
        assert not [build for build in found if build["spill_bytes"] and build["features"] in (128, 512)]


def test_new_sizes_and_margins_compile_nothing():
    assert [build for build in builds(90, "sizes") if build["variant"] != "warm-up"] == []
