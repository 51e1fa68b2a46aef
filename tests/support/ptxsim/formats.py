"""PTX's number formats, to and from their bits."""

from __future__ import annotations

import re
from functools import cache

import numpy as np
import torch

NARROW = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@cache
def width(kind: str) -> int:
    """Bytes in one value of the type."""
    if kind.endswith("x2"):
        return 2 * width(kind[:-2])
    return 1 if kind[0] in "ep" else int(re.search(r"\d+", kind)[0]) // 8


def is_float(kind: str) -> bool:
    return kind[0] in "fte" or kind.startswith("bf")


def decode(bits: np.ndarray, kind: str) -> np.ndarray:
    """Narrow floats widen to float32; a pair gains a last axis of two."""
    if kind.endswith("x2"):
        return decode(np.ascontiguousarray(bits).view(f"u{width(kind) // 2}").reshape(*bits.shape, 2), kind[:-2])
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if kind in NARROW:
        return torch.from_numpy(bits.copy()).view(NARROW[kind]).float().numpy()
    if kind == "tf32":
        return (bits & np.uint32(0xFFFFE000)).view(np.float32)
    if kind == "f16":
        return bits.view(np.float16).astype(np.float32)
    return bits.view({"s": "i", "f": "f"}.get(kind[0], "u") + str(width(kind))) if kind != "pred" else bits


def encode(values: np.ndarray, kind: str) -> np.ndarray:
    """Rounds to nearest even."""
    if kind.endswith("x2"):
        return np.ascontiguousarray(encode(values, kind[:-2])).view(f"u{width(kind)}")[..., 0]
    if kind in NARROW:
        return (
            torch.from_numpy(np.array(values, np.float32))
            .to(NARROW[kind])
            .view(getattr(torch, f"uint{8 * width(kind)}"))
            .numpy()
        )
    if is_float(kind):
        return values.astype(f"f{width(kind)}", copy=False).view(f"u{width(kind)}")
    return values.astype(bool if kind == "pred" else f"u{width(kind)}", copy=False)


def flush(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < np.float32(2.0**-126), np.copysign(np.float32(0), values), values)


def directed(exact: np.ndarray, mode: str, dtype: type = np.float32) -> np.ndarray:
    """Rounds toward zero (rz), minus infinity (rm) or plus infinity (rp)."""
    nearest = exact.astype(dtype)
    past = {"rz": np.abs(nearest) > np.abs(exact), "rm": nearest > exact, "rp": nearest < exact}[mode]
    return np.where(past, np.nextafter(nearest, dtype({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])), nearest)
