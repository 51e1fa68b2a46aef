"""A GPU machine on which Triton cannot build its launcher. Triton's own build runs; only the card is pretended."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

pytest.importorskip("triton")

import triton
from triton.backends.nvidia import driver as nvidia

from fastloss import settings

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton has built its driver by now")


@pytest.fixture
def x(monkeypatch, tmp_path):
    """Embeddings on an H100, with nothing on the PATH and nothing in Triton's cache."""
    for name in ("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(nvidia.CudaDriver, "is_active", staticmethod(lambda: True))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    settings._builds_launcher.cache_clear()
    with FakeTensorMode():
        embeddings = torch.empty(8, 16, device="cuda")
    yield embeddings
    settings._builds_launcher.cache_clear()


def test_it_says_so_once_and_takes_pytorch(x):
    with pytest.warns(UserWarning, match="PyTorch back end.*find C compiler"):
        assert settings.backend_for(x, torch.float32) == "torch"
    with warnings.catch_warnings(action="error"):
        assert settings.backend_for(x, torch.float32) == "torch"


def test_a_cached_driver_will_do_only_if_it_launches_every_kernel(x, monkeypatch):
    utils = SimpleNamespace()
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=utils))
    with pytest.warns(UserWarning, match="find C compiler"):
        assert settings.backend_for(x, torch.float32) == "torch"
    settings._builds_launcher.cache_clear()
    utils.launch = None
    assert settings.backend_for(x, torch.float32) == "triton"


def test_the_check_does_not_break_a_compiled_graph(x):
    compiled = torch.compile(lambda t: t + settings._triton_launches(), fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="PyTorch back end"):
        assert compiled(torch.zeros(())) == 0
