"""Builds the class sampler with ninja: with its CUDA side if nvcc is on the path.

A failed build falls back to the CPU side alone, and then to no extension, where PyTorch does the
sampling. FASTLOSS_STRICT_BUILD=1 makes any failure an error.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from ninja.ninja_syntax import Writer, escape
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path(__file__).parent.resolve() / "csrc"
STRICT = os.environ.get("FASTLOSS_STRICT_BUILD") == "1"


def build(folder: Path, nvcc: str | None) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    common = ["-std=c++17", "-O3"]
    host = [*compiler, *common, "-fPIC", "-fvisibility=hidden", "-fno-math-errno"]
    host += [f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    steps = {"bindings.o": [*host, *["-DFASTLOSS_CUDA"] * bool(nvcc), "-c", str(SOURCES / "bindings.cpp")]}
    if nvcc:
        steps["sampler.o"] = [nvcc, *common, "-arch=all-major", "-Xcompiler=-fPIC", "-c", str(SOURCES / "sampler.cu")]
    linker = [nvcc] if nvcc else [*compiler, *["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")]

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with (folder / "build.ninja").open("w") as file:
        writer = Writer(file, width=2**16)
        writer.rule("run", "$line $in -o $out")
        for output, line in steps.items():
            writer.build(output, "run", variables={"line": escape(shlex.join(line))})
        writer.build("native.so", "run", list(steps), variables={"line": escape(shlex.join([*linker, "-shared"]))})
    subprocess.run(["ninja", "-C", folder], check=True)
    return folder / "native.so"


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        for nvcc in dict.fromkeys([shutil.which("nvcc"), None]):
            try:
                shutil.copy(build(Path(self.build_temp) / "sampler", nvcc), target)
                return
            except (OSError, subprocess.CalledProcessError) as error:
                if STRICT or nvcc is None:
                    raise CompileError(f"the class sampler did not build: {error}") from error
                self.warn("the class sampler's CUDA side did not build; trying without it")


setup(
    ext_modules=[Extension("fastloss._native", ["csrc/bindings.cpp"], optional=not STRICT)],
    cmdclass={"build_ext": BuildWithNinja},
)
