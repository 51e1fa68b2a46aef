"""Options under CUDA graphs. A replay runs no Python, so it sees a new value only if that is on the device."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fastloss import _compat

_HOST = torch.device("cpu")


def capturing() -> bool:
    return (
        not torch.compiler.is_compiling() and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def exporting() -> bool:
    """Whether this call is being recorded for use without fastloss."""
    return _compat.is_exporting() or torch.jit.is_tracing()


def refuse_host_tensor(name: str) -> None:
    if capturing():
        raise RuntimeError(f"{name} is a CPU tensor, whose value a CUDA graph would freeze; put it on the device")


class LiveNumber:
    """A number that may change without recompiling or recapturing, because devices read it from memory.

    Its tensors are no module's buffers, so nothing that casts, empties or reloads a module can reach them.
    """

    def __init__(self, value: float) -> None:
        self.value = value
        self._tensors: dict[str, Tensor] = {}
        for dtype in (torch.float32, torch.float64):
            self.place(_HOST, dtype)

    def __reduce__(self) -> Any:
        return LiveNumber, (self.value,)

    def set(self, value: float) -> None:
        if capturing():
            raise RuntimeError("each replay would set this option again; set it outside the CUDA graph's capture")
        self.value = value
        for tensor in self._tensors.values():
            tensor.fill_(value)

    def place(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Its tensor for embeddings of this device and dtype."""
        key = _key(device, dtype)
        if key in self._tensors:
            return self._tensors[key]
        if capturing():
            raise RuntimeError("call the module once before capturing it, so that its options are on the device")
        with torch.inference_mode(False):
            tensor = torch.full((), self.value, dtype=_exact(dtype), device=device)
        if type(tensor) is Tensor:  # a fake one must not outlive its mode
            self._tensors[key] = tensor
        return tensor

    def beside(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return self.place(x.device, x.dtype)
        if (key := _key(x.device, x.dtype)) in self._tensors:
            return self._tensors[key]
        return self._tensors[_key(_HOST, x.dtype)].to(x.device, non_blocking=True)


def _exact(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _key(device: torch.device, dtype: torch.dtype) -> str:
    return f"{device} {_exact(dtype)}"


class Capturable(nn.Module):
    """Once a CUDA graph has captured a call, refuses the changes that its replays would ignore."""

    captured = False
    __getattr__: Callable[..., Any]  # options are attributes of any type

    def _note_capture(self) -> None:
        if capturing():
            for name, value in vars(self).items():
                if isinstance(value, Tensor) and value.is_cpu and not value.dim():
                    refuse_host_tensor(name)
            self.captured = True

    def _refuse_stale(self, name: str, value: Any) -> None:
        if not self.captured or name.startswith("_") or name in ("captured", "training", "last_path"):
            return
        old = getattr(self, name, value)
        equal = old is value or (isinstance(old, Real | str) and isinstance(value, Real | str) and old == value)
        if not equal and not (isinstance(old, nn.Parameter) and isinstance(value, nn.Parameter)):  # FSDP2 swaps those
            raise RuntimeError(
                f"a CUDA graph has captured this {type(self).__name__}, and would go on with {name}={old!r}; "
                f"set `captured = False`, then {name}, and capture again"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_stale(name, value)
        super().__setattr__(name, value)
