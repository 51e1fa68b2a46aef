"""Modules and optimizers as the flat dictionaries that `torch.distributed.checkpoint` stores.

Keys are `module.parameter`, `optimizer.state.index.field`, `optimizer.param_groups`, `other.state_dict`
and `values`. A sharded tensor is stored under its whole shape.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from fastloss.distributed.shards import Shard, sharded_parameters

warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)  # one process is a supported case
_VALUES = "values"
_AS_GIVEN = {"flatten_state_dict": False, "flatten_sharded_tensors": False}  # what is not a tensor is pickled whole


class _Block(Tensor):
    """A rank's rows, standing for the whole tensor. DTensor would insist on another split."""

    local: Tensor
    place: ChunkStorageMetadata

    @staticmethod
    def __new__(cls: type["_Block"], local: Tensor, shard: Shard) -> "_Block":
        shape = (shard.num_classes, *local.shape[1:])
        block = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        block.local = local
        block.place = ChunkStorageMetadata(torch.Size([shard.first] + [0] * (local.dim() - 1)), local.shape)
        return block

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"a checkpoint's block does not support {op}")

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        data = TensorWriteData(self.place, TensorProperties.create_from_tensor(self.local), self.shape)
        return [WriteItem(MetadataIndex(key, self.place.offsets), WriteItemType.SHARD, tensor_data=data)]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [self.place]

    def __get_tensor_shard__(self, _: MetadataIndex) -> Tensor:
        return self.local


def _shard_of(tensor: Any) -> Shard | None:
    if type(tensor) not in (Tensor, nn.Parameter):
        return None
    return next((shard for parameter, shard in sharded_parameters() if parameter.data_ptr() == tensor.data_ptr()), None)


def _module_entries(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """A head's note of its own block is left out: it would not hold on another number of ranks."""
    shards = {key: shard for key, value in state.items() if (shard := _shard_of(value)) is not None}
    notes = {key.removesuffix("weight") + "shard" for key in shards}
    return {
        f"{name}.{key}": _Block(value, shards[key]) if key in shards else value
        for key, value in state.items()
        if key not in notes
    }


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def write(folder: Path, items: dict[str, Any]) -> None:
    flat: dict[str, Any] = {_VALUES: {}}
    for name, item in items.items():
        if isinstance(item, nn.Module):
            flat |= _module_entries(name, get_model_state_dict(item))
        elif isinstance(item, torch.optim.Optimizer):
            state, parameters = item.state_dict(), _parameters(item)
            flat[f"{name}.param_groups"] = state["param_groups"]
            for index, fields in state["state"].items():
                shard = _shard_of(parameters[index])
                for field, value in fields.items():
                    split = shard is not None and isinstance(value, Tensor) and value.shape[:1] == (shard.size,)
                    flat[f"{name}.state.{index}.{field}"] = _Block(value, shard) if split and shard else value
        elif hasattr(item, "state_dict"):
            flat[f"{name}.state_dict"] = item.state_dict()
        else:
            flat[_VALUES][name] = item
    # What is not sharded may still differ between ranks, as a queue does, and must then all come from one.
    dcp.save(flat, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True, **_AS_GIVEN))


def _room_for_module(name: str, entries: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Its own tensors, but for a memory bank that has yet to learn its width. Sampling may start or stop."""
    for key in stored.keys() - entries.keys():
        if key.startswith(f"{name}.") and not key.endswith(".sampler_state"):
            raise ValueError(f"{name} has no place for the checkpoint's {key!r}")
    return {
        key: value.new_empty(stored[key].size)
        if key in stored and type(value) is Tensor and not value.numel()
        else value
        for key, value in entries.items()
        if key in stored or not key.endswith(".sampler_state")
    }


def _room_for(stored: Any, parameter: Tensor) -> Any:
    """Where to read one field of a parameter's optimizer state, which a new optimizer does not have yet."""
    if not isinstance(stored, dcp.TensorStorageMetadata):
        return None
    shard, dtype = _shard_of(parameter), stored.properties.dtype
    if shard is not None and stored.size[:1] == (shard.num_classes,):
        return _Block(parameter.new_empty((shard.size, *stored.size[1:]), dtype=dtype), shard)
    if stored.size == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype)
    if len(stored.size) == parameter.dim() and 1 not in stored.size:
        raise ValueError(
            f"the optimizer's saved state has shape {list(stored.size)}, for a parameter of {list(parameter.shape)}"
        )
    return torch.empty(stored.size, dtype=dtype, device="cpu")


def read(folder: Path, items: dict[str, Any]) -> dict[str, Any]:
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    flat: dict[str, Any] = {_VALUES: None}
    items = {name: item for name, item in items.items() if item is not None}
    modules = {name: get_model_state_dict(item) for name, item in items.items() if isinstance(item, nn.Module)}
    for name, item in items.items():
        if name in modules:
            flat |= _room_for_module(name, _module_entries(name, modules[name]), stored)
        elif isinstance(item, torch.optim.Optimizer):
            flat[f"{name}.param_groups"], parameters = None, dict(enumerate(_parameters(item)))
            for key in filter(lambda key: key.startswith(f"{name}.state."), stored):
                if (index := int(key.split(".")[2])) not in parameters:
                    raise ValueError(f"{name} has {len(parameters)} parameters, fewer than the checkpoint's")
                flat[key] = _room_for(stored[key], parameters[index])
        elif hasattr(item, "load_state_dict"):
            flat[f"{name}.state_dict"] = None
        else:
            raise TypeError(f"{name} must have a state_dict to be loaded in place; plain values are returned")
    _check(flat, stored)
    _check_optimizers(folder, {name: item for name, item in items.items() if isinstance(item, torch.optim.Optimizer)})
    dcp.load(flat, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**_AS_GIVEN))

    flat = {key: value.local if isinstance(value, _Block) else value for key, value in flat.items()}
    for name, item in items.items():
        if name in modules:
            set_model_state_dict(item, {key: flat.get(f"{name}.{key}", own) for key, own in modules[name].items()})
        elif isinstance(item, torch.optim.Optimizer):
            state: dict[int, dict[str, Any]] = {}
            for key in filter(lambda key: key.startswith(f"{name}.state."), flat):
                _, _, number, field = key.split(".", 3)
                state.setdefault(int(number), {})[field] = flat[key]
            item.load_state_dict({"state": state, "param_groups": flat[f"{name}.param_groups"]})
        else:
            item.load_state_dict(flat[f"{name}.state_dict"])
    return flat[_VALUES]


def _check(wanted: dict[str, Any], stored: dict[str, Any]) -> None:
    """Before anything is overwritten."""
    for key, value in wanted.items():
        if key not in stored:
            raise ValueError(f"the checkpoint has no {key!r}")
        if isinstance(value, Tensor) and value.shape != stored[key].size:
            raise ValueError(f"{key} has shape {list(value.shape)}, and the checkpoint's {list(stored[key].size)}")


def _check_optimizers(folder: Path, optimizers: dict[str, torch.optim.Optimizer]) -> None:
    """Flags may be missing: PyTorch adds them from release to release, and fills them in as it loads."""
    saved: dict[str, Any] = {f"{name}.param_groups": None for name in optimizers}
    dcp.load(saved, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**_AS_GIVEN), no_dist=True)
    for (name, optimizer), groups in zip(optimizers.items(), saved.values(), strict=True):
        own, theirs = ([len(group["params"]) for group in side] for side in (optimizer.param_groups, groups))
        if own != theirs:
            raise ValueError(f"{name} has groups of {own} parameters, and the checkpoint's {theirs}")
        for option, default in optimizer.defaults.items():
            if default is not None and not isinstance(default, bool) and option not in groups[0]:
                raise ValueError(f"the checkpoint's {name} has no {option!r}, which {type(optimizer).__name__} needs")


def read_tensor(folder: Path, key: str) -> Tensor:
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    if not isinstance(entry := stored.get(key), dcp.TensorStorageMetadata):
        weights = ", ".join(repr(name) for name in stored if name.endswith("weight"))
        raise ValueError(f"name must be a tensor of the checkpoint, got {key!r}; its weights are {weights}")
    whole = torch.empty(entry.size, dtype=entry.properties.dtype)
    dcp.load({key: whole}, checkpoint_id=folder, no_dist=True)
    return whole
