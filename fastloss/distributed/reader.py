"""`torch.distributed.checkpoint`'s loading, for files that may be damaged or come from a stranger."""

import io
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

from fastloss import _compat

AS_GIVEN = {"flatten_state_dict": False, "flatten_sharded_tensors": False}  # what is not a tensor is pickled whole
METADATA, CHECKSUM = ".metadata", ".metadata.crc32"

_METADATA_GLOBALS = {
    **{
        (metadata.__name__, name): kind
        for name, kind in vars(metadata).items()
        if isinstance(kind, type) and kind.__module__ == metadata.__name__
    },
    **{("torch", name): dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)},
    **{(module, name): Path for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")},
    ("torch", "Size"): torch.Size,
    **_compat.private_metadata_globals(),
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _METADATA_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint's metadata")
        return _METADATA_GLOBALS[module, name]


def checksum(folder: Path) -> str:
    return f"{zlib.crc32((folder / METADATA).read_bytes()):08x}"


def read_metadata(folder: Path) -> dcp.Metadata:
    """Folders of the first format have no checksum."""
    if (folder / CHECKSUM).exists() and (folder / CHECKSUM).read_bytes() != checksum(folder).encode():
        raise ValueError(f"{folder / METADATA} is damaged")
    try:
        return _MetadataUnpickler(io.BytesIO((folder / METADATA).read_bytes())).load()
    except Exception as error:
        raise ValueError(f"{folder / METADATA} is damaged: {error}") from error


class _CheckedReader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return read_metadata(Path(self.path))

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """Each item is a zip archive, whose checksums `torch.load` ignores. No rank reads until all have planned."""
        for index in {item.storage_index for item in plan.items}:
            place = self.storage_data[index]
            path = Path(self.path) / place.relative_path
            try:
                with path.open("rb") as file:
                    file.seek(place.offset)
                    if zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip() is not None:
                        raise ValueError("its checksum is wrong")
            except Exception as error:
                raise ValueError(f"{index.fqn} is damaged in {path}: {error}") from error
        return plan


class _Planner(dcp.DefaultLoadPlanner):
    def __init__(self, trusted: bool) -> None:
        super().__init__(**AS_GIVEN)
        self.trusted = trusted

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        try:
            self.state_dict[key] = torch.load(value, weights_only=not self.trusted)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{key} holds an object whose loading could run code; if you trust the file, pass trusted=True"
            ) from error


@contextmanager
def ordinary_errors(kind: type[Exception], action: str) -> Iterator[None]:
    """`except Exception` misses a CheckpointException."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise (kind(f"cannot {action}: {cause}") if isinstance(cause, Exception) else cause) from error


def load_into(flat: dict[str, Any], folder: Path, *, trusted: bool = False, no_dist: bool = False) -> None:
    """Fill the tensors in place, and replace the rest. A missing key, a wrong shape or damage raises before that."""
    read_metadata(folder)  # `dcp.load` would hide this error behind its search for other metadata
    with ordinary_errors(ValueError, f"load {folder}"):
        dcp.load(flat, storage_reader=_CheckedReader(folder), planner=_Planner(trusted), no_dist=no_dist)
