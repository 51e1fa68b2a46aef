"""Modules and optimizers as the flat dictionaries that `torch.distributed.checkpoint` stores.

Keys are `module.parameter`, `optimizer.state.index.field`, `optimizer.param_groups`, `other.state_dict`
and `values`. A sharded tensor is stored under its whole shape.
"""

import copy
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict import set_model_state_dict

from fastloss import _compat
from fastloss.core import checks
from fastloss.distributed import reader
from fastloss.distributed.guards import ShardNote
from fastloss.distributed.optimizers import check_state
from fastloss.distributed.shards import PlainShard, Shard, split_state

warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)  # one process is a supported case
_VALUES = "values"


class _Block(Tensor):
    """A rank's rows, standing for the whole tensor. DTensor would insist on another split."""

    local: Tensor
    place: ChunkStorageMetadata

    @staticmethod
    def __new__(cls: type["_Block"], local: Tensor, shard: Shard) -> "_Block":
        shape = (shard.num_classes, *local.shape[1:])
        block = _compat.make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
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


def _shard_of(parameter: Tensor) -> Shard | None:
    return parameter.shard if isinstance(parameter, PlainShard) else None


def _module_entries(name: str, module: nn.Module) -> dict[str, Any]:
    state, shards = split_state(module)
    return {
        f"{name}.{key}": _Block(value, shards[key].shard) if key in shards else value for key, value in state.items()
    }


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def write(folder: Path, items: dict[str, Any]) -> None:
    flat: dict[str, Any] = {_VALUES: {}}
    whole: dict[str, Any] = {}  # what is pickled as rank 0 has it
    for name, item in items.items():
        if isinstance(item, nn.Module):
            flat |= _module_entries(name, item)
        elif isinstance(item, torch.optim.Optimizer):
            state, parameters = item.state_dict(), _parameters(item)
            flat[f"{name}.param_groups"] = state["param_groups"]
            for index, fields in state["state"].items():
                shard = _shard_of(parameters[index])
                for field, value in fields.items():
                    split = shard is not None and isinstance(value, Tensor) and value.shape[:1] == (shard.size,)
                    flat[f"{name}.state.{index}.{field}"] = _Block(value, shard) if split and shard else value
        elif hasattr(item, "state_dict"):
            flat[f"{name}.state_dict"] = whole[name] = item.state_dict()
        else:
            flat[_VALUES][name] = whole[name] = item
    _refuse_rows(whole)
    # What is not sharded may still differ between ranks, as a queue does, and must then all come from one.
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True, **reader.AS_GIVEN)
    with reader.ordinary_errors(RuntimeError, f"save {folder}"), ExitStack() as restore:
        restore.callback(torch.serialization.set_crc32_options, torch.serialization.get_crc32_options())
        torch.serialization.set_crc32_options(True)  # loading finds damage by these
        dcp.save(flat, checkpoint_id=folder, planner=planner)
    if not dist.is_initialized() or dist.get_rank() == 0:
        (partial := folder / f"{reader.CHECKSUM}.tmp").write_text(reader.checksum(folder))
        partial.rename(folder / reader.CHECKSUM)


def _refuse_rows(whole: dict[str, Any]) -> None:
    """A `state_dict` that was taken beforehand has lost which rows it holds. Rank 0's would be stored for all."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    own = {
        name: [_fingerprint(leaf) for leaf in _compat.leaves(item) if _has_rows(leaf)] for name, item in whole.items()
    }
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    for name in sorted(set().union(*ranks)):
        if any(rank.get(name) != own.get(name) or None in rank.get(name, ()) for rank in ranks):
            raise ValueError(
                f"{name} holds tensors that differ between ranks, and only rank 0's would be saved: "
                "pass the module or the optimizer itself, not its state_dict"
            )


def _has_rows(value: object) -> bool:
    """A rank's last loss or its generator's state has none, and may differ."""
    return isinstance(value, ShardNote) or (isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0)


def _fingerprint(tensor: Tensor) -> str | None:
    """None for what is known to be a part."""
    if isinstance(tensor, ShardNote | PlainShard) or checks.is_dtensor(tensor):
        return None
    return f"{tensor.shape} {tensor.detach().sum().item()} {tensor.detach().norm().item()}"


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


def _room_for_optimizer(name: str, optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    room: dict[str, Any] = {f"{name}.param_groups": None}
    parameters = _parameters(optimizer)
    for key in filter(lambda key: key.startswith(f"{name}.state."), stored):
        if (index := int(key.split(".")[2])) >= len(parameters):
            raise ValueError(f"{name} has {len(parameters)} parameters, fewer than the checkpoint's")
        room[key] = _room_for(stored[key], parameters[index])
    return room


def _optimizer_state(name: str, flat: dict[str, Any]) -> dict[str, Any]:
    state: dict[int, dict[str, Any]] = {}
    for key in filter(lambda key: key.startswith(f"{name}.state."), flat):
        _, _, number, field = key.split(".", 3)
        state.setdefault(int(number), {})[field] = _rows(flat[key])
    return {"state": state, "param_groups": flat[f"{name}.param_groups"]}


def _rows(value: Any) -> Any:
    return value.local if isinstance(value, _Block) else value


def read(folder: Path, items: dict[str, Any], trusted: bool) -> dict[str, Any]:
    """Modules' tensors are read in place, so they go last. All else is read aside, and can be put back."""
    stored = reader.read_metadata(folder).state_dict_metadata
    aside: dict[str, Any] = {_VALUES: None}
    in_place: dict[str, Any] = {}
    items = {name: item for name, item in items.items() if item is not None}
    modules = {name: _module_entries(name, item) for name, item in items.items() if isinstance(item, nn.Module)}
    for name, item in items.items():
        if name in modules:
            for key, value in _room_for_module(name, modules[name], stored).items():
                (in_place if isinstance(value, Tensor) else aside)[key] = value
        elif isinstance(item, torch.optim.Optimizer):
            aside |= _room_for_optimizer(name, item, stored)
        elif hasattr(item, "load_state_dict"):
            aside[f"{name}.state_dict"] = None
        else:
            raise TypeError(f"{name} must have a state_dict to be loaded in place; plain values are returned")
    reader.load_into(aside, folder, trusted=trusted)

    with ExitStack() as undo:
        for name, item in items.items():
            if isinstance(item, torch.optim.Optimizer):
                check_state(name, item, state := _optimizer_state(name, aside))
                undo.callback(item.load_state_dict, item.state_dict())
                item.load_state_dict(state)
            elif name not in modules:
                undo.callback(item.load_state_dict, copy.deepcopy(item.state_dict()))
                item.load_state_dict(aside[f"{name}.state_dict"])
        reader.load_into(in_place, folder)
        undo.pop_all()
    loaded = aside | in_place
    for name, entries in modules.items():
        state = {key.removeprefix(f"{name}."): _rows(loaded.get(key, own)) for key, own in entries.items()}
        set_model_state_dict(items[name], state)
    return aside[_VALUES]


def read_tensor(folder: Path, key: str) -> Tensor:
    stored = reader.read_metadata(folder).state_dict_metadata
    if not isinstance(entry := stored.get(key), dcp.TensorStorageMetadata):
        weights = ", ".join(repr(name) for name in stored if name.endswith("weight"))
        raise ValueError(f"name must be a tensor of the checkpoint, got {key!r}; its weights are {weights}")
    whole = torch.empty(entry.size, dtype=entry.properties.dtype)
    reader.load_into({key: whole}, folder, no_dist=True)
    return whole
