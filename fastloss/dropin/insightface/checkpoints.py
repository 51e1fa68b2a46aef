"""insightface's per-rank checkpoints, rewritten for another number of ranks."""

import tempfile
from itertools import count, takewhile
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastloss.core import checks
from fastloss.distributed.shards import Shard

_NAME = "checkpoint_gpu_{}.pt"


def _class_tensors(checkpoint: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Where the tensors with a row a class are. The head is the optimizer's last parameter."""
    head, optimizer = checkpoint["state_dict_softmax_fc"], checkpoint["state_optimizer"]
    state = optimizer["state"].get(optimizer["param_groups"][-1]["params"][-1], {})
    fields = [name for name, value in state.items() if isinstance(value, Tensor) and value.dim()]
    if any(state[name].shape != head["weight"].shape for name in fields):
        raise ValueError("the optimizer's last parameter must be the head's weight, and its state has another shape")
    return [(head, "weight"), *((state, name) for name in fields)]


def reshard_checkpoints(source: str | PathLike[str], target: str | PathLike[str], ranks: int) -> None:
    """Rewrite insightface's checkpoints for another number of ranks, holding one new shard in memory at a time.

    Args:
        source: The folder with one `checkpoint_gpu_{rank}.pt` for each rank that saved.
        target: A folder that has no such files yet.
        ranks: How many files to write there.
    """
    source, target, ranks = Path(source), Path(target), checks.integer("ranks", ranks, at_least=1)
    paths = list(takewhile(Path.exists, (source / _NAME.format(rank) for rank in count())))
    if not paths or len(paths) != len(list(source.glob(_NAME.format("*")))):
        raise FileNotFoundError(f"{source} must hold {_NAME.format(0)} and one such file for each further rank")
    if any(target.glob(_NAME.format("*"))):
        raise FileExistsError(f"{target} holds checkpoints already")
    checkpoints = [torch.load(path, "cpu", mmap=True, weights_only=True) for path in paths]
    parts = [[holder[name] for holder, name in _class_tensors(checkpoint)] for checkpoint in checkpoints]
    classes = sum(len(part[0]) for part in parts)
    olds = [Shard.of(classes, rank, len(parts)) for rank in range(len(parts))]
    steps = {checkpoint.get("global_step") for checkpoint in checkpoints}
    if len(steps) > 1 or [len(part[0]) for part in parts] != [old.size for old in olds]:
        raise ValueError(f"the files in {source} are not from one step of one run")

    shards = [Shard.of(classes, rank, ranks) for rank in range(ranks)]
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as staging:  # an interruption leaves no partial set
        for rank, new in enumerate(shards):
            spans = [slice(max(new.first - old.first, 0), max(new.first + new.size - old.first, 0)) for old in olds]
            for field, (holder, name) in enumerate(_class_tensors(checkpoints[0])):
                holder[name] = torch.cat([part[field][span] for part, span in zip(parts, spans, strict=True)])
            torch.save(checkpoints[0], Path(staging) / _NAME.format(rank))
        for path in list(Path(staging).iterdir()):
            path.rename(target / path.name)
