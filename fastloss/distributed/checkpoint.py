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
    """Write a checkpoint that any number of ranks can load. Every rank makes the call, with the same names.

    Args:
        directory: One that all ranks see. It keeps only the latest checkpoint, and an interrupted save leaves that.
        **items: Modules, optimizers, other objects with a `state_dict`, and plain values.

    Example:
        >>> head = fastloss.nn.ArcFace(1000, 64)
        >>> optimizer = torch.optim.AdamW(head.parameters())
        >>> fastloss.distributed.save("checkpoints", head=head, optimizer=optimizer, step=100)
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
    """Restore what `save` wrote, on any number of ranks. Every rank makes the call, and reads only its own classes.

    A checkpoint that is damaged or does not fit raises `ValueError`, and changes nothing.

    Args:
        directory: The one that `save` was given.
        trusted: Whether to load objects other than tensors, numbers, strings and their containers. Such objects can
            run code as they load.
        **items: The modules, optimizers and other objects to restore in place, under the names that they were saved.

    Returns:
        The plain values that were saved.

    Example:
        >>> fastloss.distributed.save("checkpoints", head=fastloss.nn.ArcFace(1000, 64), step=100)
        >>> fastloss.distributed.load("checkpoints", head=fastloss.nn.ArcFace(1000, 64))
        {'step': 100}
    """
    from fastloss.distributed import storage

    return storage.read(_latest(directory), items, checks.flag("trusted", trusted))


def export_weight(directory: Directory, name: str = "head.weight") -> Tensor:
    """Read one whole tensor of a checkpoint onto the CPU. It needs no process group.

    Args:
        directory: The one that `save` was given.
        name: The name under which a module was saved, a dot, and the key in its `state_dict`.

    Example:
        >>> fastloss.distributed.save("checkpoints", head=fastloss.nn.ArcFace(1000, 64), step=100)
        >>> fastloss.distributed.export_weight("checkpoints", "head.weight").shape
        torch.Size([1000, 64])
    """
    from fastloss.distributed import storage

    with torch.device("cpu"):
        return storage.read_tensor(_latest(directory), name)
