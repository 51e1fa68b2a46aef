"""`topk` and `metrics.verification`, each beside its matrix products alone."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastloss
from benchmarks.contenders import DTYPES
from fastloss import measure
from fastloss.metrics import Verification

_K, _FARS, _GROUP = 10, (1e-2, 1e-4, 1e-6), 10
_CHECKED_QUERIES, _CHECKED_ROWS = 64, 2048
_ROUNDING = {"fp32": 1e-6, "fp16": 1e-3}  # of a cosine


class Search(NamedTuple):
    function: str
    rows: int
    queries: int = 0
    features: int = 512
    dtype: str = "fp32"  # of the inputs

    @property
    def shape(self) -> str:
        work = f"{self.queries:,} queries, k {_K}" if self.queries else "all pairs"
        return f"{self.rows:,} rows, {work}, D {self.features}, {self.dtype}"


ON_CPU = [Search("topk", 1_000_000, 10_000, features=256), Search("verification", 50_000, features=256)]
ON_GPU = [
    case._replace(dtype=dtype)
    for case in (Search("topk", 1_000_000, 10_000), Search("verification", 50_000))
    for dtype in ("fp32", "fp16")
]


def _products(left: Tensor, right: Tensor, *, triangle: bool) -> None:
    """Tile by tile into one buffer. With `triangle`, only the tiles that hold a pair above the diagonal."""
    rows, columns = (1024, 2048) if left.is_cpu else (2048 if triangle else 4096, 2**16)
    buffer = left.new_empty(min(rows, len(left)) * min(columns, len(right)))
    for first in range(0, len(left), rows):
        strip = left[first : first + rows]
        for others in right[first * triangle :].split(columns):
            torch.mm(strip, others.T, out=buffer[: len(strip) * len(others)].view(len(strip), -1))


def _topk_error(found: tuple[Tensor, Tensor], queries: Tensor, gallery: Tensor) -> float:
    """Of a sample of the queries, against float64: the cosines, and those of the rows that were named."""
    sample = slice(None, None, math.ceil(len(queries) / _CHECKED_QUERIES))
    units, (values, ids) = F.normalize(queries[sample].double()), (part[sample] for part in found)
    exact = torch.cat([units @ F.normalize(part.double()).T for part in gallery.split(2**16)], 1)
    return float((torch.stack([exact.topk(_K).values, exact.gather(1, ids)]) - values).abs().max())


def _check_rates(found: Verification, x: Tensor, labels: Tensor, rounding: float) -> None:
    """In float64, each threshold moved by its rounding must bracket its FAR, and the TAR that was found."""
    units, thresholds = F.normalize(x.double()), [found.thresholds[far] for far in found.tar]
    cuts = [-math.inf, *(threshold + side * rounding for threshold in thresholds for side in (1, -1))]
    counts = labels.new_zeros((2, len(cuts)))
    for first in range(0, len(x), _CHECKED_ROWS):
        rows = slice(first, first + _CHECKED_ROWS)
        cosines, same = units[rows] @ units[first:].T, labels[rows, None] == labels[first:]
        for kind, pairs in enumerate((same, ~same)):
            scores = cosines[pairs.triu(1)]
            counts[kind] += torch.stack([(scores >= cut).sum() for cut in cuts])
    genuine, impostors = counts[:, 0].tolist()
    tars, fars = (counts[:, 1:].double() / counts[:, :1]).view(2, -1, 2).tolist()
    for (far, tar), (least_tar, most_tar), (least_far, most_far) in zip(found.tar.items(), tars, fars, strict=True):
        assert least_tar <= tar <= most_tar, f"TAR {tar} at FAR {far}, of {genuine} genuine pairs"
        assert least_far <= far <= most_far + 1 / impostors, f"FAR {far} is not in [{least_far}, {most_far}]"


def measured(case: Search, device: torch.device, rounds: int = 1) -> dict:
    """Checks the values first."""
    torch.manual_seed(0)
    with device:
        labels, dtype = torch.arange(case.rows) // _GROUP, DTYPES[case.dtype]
        x = torch.randn(case.rows, case.features)
        x = x.add_(torch.randn(case.rows // _GROUP + 1, case.features)[labels], alpha=0.5).to(dtype)
        queries = torch.randn(case.queries, case.features, dtype=dtype)
    if case.function == "topk":
        step = partial(fastloss.topk, queries, x, _K, progress=False)
        error = _topk_error(step(), queries, x)
        assert error <= _ROUNDING[case.dtype], f"a cosine errs by {error:.1e}"
    else:
        fars = [far for far in _FARS if far * case.rows**2 > 4]
        step = partial(fastloss.metrics.verification, x, labels, far=fars, progress=False)
        _check_rates(step(), x, labels, _ROUNDING[case.dtype])
    products = partial(_products, queries if case.queries else x, x, triangle=not case.queries)
    times = measure.milliseconds({"function": step, "products": products}, device, rounds)
    peak = round((measure.peak_bytes(step, device) or 0) / 2**20, 1)
    return {
        "loss": case.function,
        "shape": case.shape,
        "ms": {name: float(f"{value:.4g}") for name, value in times.items()},
        "peak_mib": {"function": peak},
        "summary": f"{times['function'] / times['products']:.2f} times its products' {times['products']:.4g} ms",
    }


def rows(device: torch.device) -> Iterator[dict]:
    yield from (measured(case, device) for case in (ON_GPU if device.type == "cuda" else ON_CPU))
