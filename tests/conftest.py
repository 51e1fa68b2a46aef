import math
import os
from collections import defaultdict
from unittest.mock import patch
from zlib import crc32

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import fastloss
from support.backends import backend_fixture
from support.ranks import Ranks

INTERPRETED_SHARE = 1 / 16


def pytest_addoption(parser):
    parser.addoption("--architectures", default="80,90", help="compute capabilities to compile the kernels for")
    parser.addoption("--widths", default="512", help="embedding sizes at which sm_80 and sm_90 must not spill")
    parser.addoption("--exhaustive", action="store_true", help="all compiled and interpreted cases, not a sample")


def _interpreted_surplus(items):
    """The interpreter takes seconds a case, so of each test's cases only a fixed sample runs there."""
    cases = defaultdict(list)
    for item in items:
        if "triton" in item.name.partition("[")[2]:
            cases[item.path, item.originalname].append(item)
    shuffled = (sorted(group, key=lambda item: crc32(item.name.encode())) for group in cases.values())
    return {item for group in shuffled for item in group[math.ceil(len(group) * INTERPRETED_SHARE) :]}


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("exhaustive") or config.getoption("keyword") or torch.cuda.is_available()):
        surplus = _interpreted_surplus(items) | {item for item in items if item.get_closest_marker("exhaustive")}
        config.hook.pytest_deselected(items=list(surplus))
        items[:] = [item for item in items if item not in surplus]
    # Spread the slow tests over the start of each worker's share.
    slow = [item for item in items if item.get_closest_marker("slow")]
    quick = [item for item in items if not item.get_closest_marker("slow")]
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    items[:] = [item for worker in range(workers) for item in slow[worker::workers] + quick[worker::workers]]


@pytest.fixture(autouse=True)
def _clean_settings():
    torch.manual_seed(0)
    yield
    fastloss.set_workspace_limit(None)


backend = backend_fixture("torch", "triton")


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    """Groups of two and of three processes."""
    found = {count: Ranks(count, tmp_path_factory.mktemp("ranks")) for count in (2, 3)}
    with patch.dict(os.environ, {"TRITON_INTERPRET": "1"}):  # the ranks are on the CPU, even beside a GPU
        yield found
    for pool in found.values():
        pool.stop()
