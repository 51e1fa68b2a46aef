"""The part of a CPU step that is spent inside its matrix products."""

import time
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from fastloss.measure import Step

_PRODUCTS = ("mm", "addmm", "_linear_pointwise")


class _Stopwatch(TorchDispatchMode):
    seconds = 0.0

    def __torch_dispatch__(self, op: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        start = time.perf_counter()
        result = op(*args, **(kwargs or {}))
        self.seconds += (time.perf_counter() - start) * (op.__name__.partition(".")[0] in _PRODUCTS)
        return result


def milliseconds(step: Step, rounds: int) -> float:
    seconds = []
    for _ in range(rounds):
        with _Stopwatch() as watch:
            step()
        seconds.append(watch.seconds)
    return 1e3 * min(seconds)
