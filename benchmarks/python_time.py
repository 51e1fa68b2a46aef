"""The time that a step of the Triton path spends in Python, with no GPU: python -m benchmarks.python_time

Each launch stops where the driver would take it, once its tensor descriptors are encoded.
"""

import inspect

import torch
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks import counts
from benchmarks.run import RESULTS, save, setting
from fastloss import measure
from support.builds import warming_up

CASES = ("B 512, bf16", "B 512, fp16", "SGD", "circle, B 1,024")
CPU = torch.device("cpu")


def milliseconds(case: counts.Case) -> float:
    descriptors = []
    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)  # by Triton's version

    def collect(kernel: object, arguments: list) -> None:
        found = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, TensorDescriptor)]
        descriptors.extend(zip(found, kernel.metadata.tensordesc_meta or (), strict=False))

    def step_and_encode() -> None:
        step()
        for descriptor, layout in descriptors:
            make_tensordesc_arg(descriptor, layout, *unused)

    with counts.small_likeness(case).step("cpu") as step:
        with warming_up(90, collect):
            step()
        with warming_up(90):
            return round(measure.milliseconds({"": step_and_encode}, CPU, rounds=5)[""], 2)


def main() -> None:
    cases = {name: case for suite in counts.SUITES.values() for name, case in suite.items()}
    rows = [{"loss": cases[name].loss, "name": name, "python_ms": milliseconds(cases[name])} for name in CASES]
    print(*rows, sep="\n")
    save(RESULTS / "cpu.json", "python_time", setting(CPU) | {"rows": rows})


if __name__ == "__main__":
    main()
