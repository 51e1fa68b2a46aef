"""Install the package in each way, with each set of tools, and run it outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
BASE = {key: value for key, value in os.environ.items() if not key.startswith(("FASTLOSS", "PYTHONPATH", "GIT_"))}
BASE["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), BASE["PATH"]])


@pytest.fixture
def source(tmp_path):
    """A repository with what a clone would have."""
    clone = tmp_path / "clone"
    for folder in ("fastloss", "csrc"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *command], cwd=clone, env=BASE, check=True)
    return clone


def without_nvcc(folder):
    """A PATH with every tool but that."""
    folder.mkdir()
    for directory in map(Path, BASE["PATH"].split(os.pathsep)):
        for tool in directory.glob("*"):
            if tool.name != "nvcc" and not (folder / tool.name).is_symlink():
                (folder / tool.name).symlink_to(tool)
    return {"PATH": str(folder)}


def install_and_run(requirement, tmp_path, prelude="", **environment):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], env=BASE | environment, check=True)
    assert (site / "fastloss" / "py.typed").exists()
    # -S keeps an editable install of the checkout out of sight.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    script = f"import runpy, sys; {prelude}import fastloss; runpy.run_module('fastloss', run_name='__main__'); "
    script += "print(fastloss.__file__, fastloss.nn.ArcFace(50, 2, sample_rate=0.2).sampled_classes([7]).shape)"
    command = [sys.executable, "-S", "-c", script, "--classes", "100", "--batch", "4"]
    output = subprocess.check_output(command, cwd=tmp_path, env=BASE | {"PYTHONPATH": paths}, text=True)
    assert f"{site / 'fastloss' / '__init__.py'} torch.Size([10])" in output
    return output


@pytest.mark.exhaustive
def test_wheel_with_every_tool(source, tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, source], env=BASE, check=True)
    output = install_and_run(next(tmp_path.glob("*.whl")), tmp_path)
    with_cuda = "built for CPU and CUDA\n" if torch.cuda.is_available() else "its GPU code cannot run here\n"
    assert (with_cuda if shutil.which("nvcc") else "built for CPU\n") in output


@pytest.mark.exhaustive
def test_source_archive_with_only_a_compiler(source, tmp_path):
    command = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(command, env=BASE, check=True, capture_output=True)
    assert "built for CPU\n" in install_and_run(
        next(tmp_path.glob("*.tar.gz")), tmp_path, **without_nvcc(tmp_path / "bin")
    )


def test_git_url_with_no_compiler_and_no_triton(source, tmp_path):
    tools = without_nvcc(tmp_path / "bin") | {"CXX": "no-such-compiler"}
    output = install_and_run(f"git+{source.as_uri()}", tmp_path, "sys.modules['triton'] = None; ", **tools)
    assert "not built" in output
    assert "back end: torch" in output
    strict = subprocess.run(
        [*PIP, "wheel", *OFFLINE, "-w", tmp_path, source], env=BASE | tools | {"FASTLOSS_STRICT_BUILD": "1"}
    )
    assert strict.returncode
