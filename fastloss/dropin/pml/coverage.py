"""Which of pytorch-metric-learning's distances, reducers and subclasses fastloss can stand in for."""

from numbers import Real
from typing import Any, NamedTuple

import torch
from pytorch_metric_learning import distances, reducers

_REDUCTIONS = {
    reducers.MeanReducer: "mean",
    reducers.SumReducer: "sum",
    reducers.AvgNonZeroReducer: "mean_active",
    reducers.DivisorReducer: "divisor",
}


class Measure(NamedTuple):
    name: str  # "euclidean", "squared", "cosine" or "dot"
    normalize: bool


COSINE = Measure("cosine", True)


def measure_of(distance: Any) -> Measure | None:
    if distance.collect_stats or distance.p != 2:
        return None
    normalize = bool(distance.normalize_embeddings)
    if type(distance) is distances.LpDistance and distance.power in (1, 2):
        return Measure("euclidean" if distance.power == 1 else "squared", normalize)
    if type(distance) in (distances.CosineSimilarity, distances.DotProductSimilarity) and distance.power == 1:
        return COSINE if normalize else Measure("dot", False)
    return None


def reduction_of(reducer: Any) -> str | None:
    if type(reducer) is reducers.MultipleReducers:
        parts = [reduction_of(part) for part in reducer.reducers.values()]
        plain = parts and all(part == parts[0] for part in parts) and not reducer.collect_stats
        return parts[0] if plain else None
    moved = type(reducer) is reducers.AvgNonZeroReducer and (reducer.low != 0 or reducer.high is not None)
    return None if moved or reducer.collect_stats else _REDUCTIONS.get(type(reducer))


def are_ids(labels: object) -> bool:
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool


def plain_numbers(*values: object) -> bool:
    return all(isinstance(value, (float, int, Real)) for value in values)


class Replaceable:
    """Notes when a user's subclass replaces one of that library's methods, which fastloss would not call."""

    replaced_method = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        original = [base for base in cls.__mro__ if base.__module__.startswith("pytorch_metric_learning")]
        added = [
            base
            for base in cls.__mro__
            if not base.__module__.startswith(("pytorch_metric_learning", "fastloss", "torch", "builtins"))
        ]
        theirs = {name for base in original for name, value in vars(base).items() if callable(value)}
        replaced = theirs.intersection(name for base in added for name in vars(base)) - {"__init__", "forward"}
        cls.replaced_method = min(replaced, default="")
