"""Training state on disk through `torch.distributed.checkpoint`, for any number of ranks.

Each save goes to a new numbered folder, and older ones are removed only once it is whole.
"""

import shutil
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastloss.core import checks

Directory = str | PathLike[str]
_PREFIX = "fastloss-"


def _numbered(directory: Directory) -> list[Path]:
    return sorted(Path(directory).glob(_PREFIX + "[0-9]" * 8))


def _latest(directory: Directory) -> Path:
    whole = [folder for folder in _numbered(directory) if (folder / ".metadata").exists()]  # written last
    if not whole:
        raise FileNotFoundError(
            f"no complete fastloss checkpoint in {directory}: pass the directory that `save` was given"
        )
    return whole[-1]


def save(directory: Directory, **items: Any) -> None:
    """Every rank calls this with the same names: modules, optimizers, other things with a `state_dict`, plain values.

    The directory must be one that all ranks see. It keeps the latest checkpoint.
    """
    from fastloss.distributed import storage  # slow to import

    if "trusted" in items:
        raise ValueError("'trusted' is an argument of `load`, so give this item another name")
    older = _numbered(directory)
    number = [int(older[-1].name.removeprefix(_PREFIX)) + 1 if older else 0]
    if dist.is_initialized():
        dist.broadcast_object_list(number)
    storage.write(Path(directory) / f"{_PREFIX}{number[0]:08}", items)
    if not dist.is_initialized() or dist.get_rank() == 0:
        for folder in older:
            shutil.rmtree(folder)


def load(directory: Directory, *, trusted: bool = False, **items: Any) -> dict[str, Any]:
    """Restore the named modules, optimizers and others in place, and return the plain values that were saved.

    Each rank reads only its own classes. A checkpoint that is damaged or does not fit raises `ValueError`, and
    changes nothing. Objects other than tensors, numbers, strings and their containers can run code as they load,
    so they need `trusted=True`.
    """
    from fastloss.distributed import storage

    return storage.read(_latest(directory), items, checks.flag("trusted", trusted))


def export_weight(directory: Directory, name: str = "head.weight") -> Tensor:
    """One whole tensor of a checkpoint, on the CPU. It needs no process group."""
    from fastloss.distributed import storage

    with torch.device("cpu"):
        return storage.read_tensor(_latest(directory), name)
