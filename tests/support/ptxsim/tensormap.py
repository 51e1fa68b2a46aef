"""Hopper's bulk tensor copies. The 128-byte descriptor is opaque to kernels, so its layout here is our own."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import formats
from .machine import Machine
from .memory import DeviceFault
from .program import Address, Instruction, handles

FIELDS = [
    ("global_address", "i8"), ("global_stride", "i8", 4), ("global_dim", "u4", 5), ("box_dim", "u4", 5),
    ("element_stride", "u4", 5), ("rank", "u4"), ("elemtype", "u4"), ("swizzle_mode", "u4"), ("fill_mode", "u4"),
    ("interleave_layout", "u4"), ("unused", "u8"),
]  # fmt: skip
DESCRIPTOR = np.dtype(FIELDS)
ELEMENTS = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "f32", "f32"]


def swizzle(addresses: np.ndarray, mode: Any) -> np.ndarray:
    """Modes 1, 2 and 3 shuffle 16-byte pieces within 32, 64 and 128 bytes."""
    return addresses ^ ((addresses >> 7) & ((1 << mode) - 1)) << 4


def encode(address: int, descriptor: Any, layout: dict[str, Any]) -> np.ndarray:
    record, rank = np.zeros(1, DESCRIPTOR), len(descriptor.shape)
    record["global_address"], record["rank"], record["fill_mode"] = address, rank - 1, descriptor.padding == "nan"
    record["elemtype"], record["swizzle_mode"] = layout["elem_type"], layout["swizzle"]
    record["global_dim"][0, :rank], record["box_dim"][0, :rank] = (
        list(descriptor.shape)[::-1],
        layout["block_size"][::-1],
    )
    record["global_stride"][0, : rank - 1] = [
        stride * layout["elem_size"] for stride in list(descriptor.strides)[-2::-1]
    ]
    return record


def _in_global(m: Machine, address: Address, lane: int) -> np.ndarray:
    [(region, _, [offset])] = m.memory.split(m.address(address)[lane : lane + 1], 128)
    return region.data[offset : offset + 128]


def _in_shared(m: Machine, address: Address, lane: int) -> np.ndarray:
    [start] = m.shared_index(m.address(address)[lane : lane + 1], m.block[lane], 128)
    return m.shared[start : start + 128]


@handles("tensormap")
def build(m: Machine, i: Instruction) -> None:
    for lane in np.flatnonzero(m.active):
        if i.flags[0] == "cp_fenceproxy":
            _in_global(m, i.operands[0], lane)[:] = _in_shared(m, i.operands[1], lane)
        else:
            field = _in_shared(m, i.operands[0], lane).view(DESCRIPTOR)[i.flags[2]]
            field[(0, *i.operands[1:-1])] = m.each(i.operands[-1], formats.width(i.type))[lane]


def copy(m: Machine, i: Instruction) -> None:
    loads = bool(i.operands[1].coordinates)
    tile, tensor = i.operands[:2] if loads else i.operands[1::-1]
    if "multicast" in i.flags or "im2col" in i.flags or ("reduce" in i.flags and "add" not in i.flags):
        raise NotImplementedError("this copy")
    for lane in np.flatnonzero(m.active):
        [d] = _in_global(m, tensor, lane).view(DESCRIPTOR)
        kind, rank = ELEMENTS[d["elemtype"]], d["rank"] + 1
        size, corner = formats.width(kind), np.array([m.each(c, 4).view(np.int32)[lane] for c in tensor.coordinates])
        strides = np.r_[size, d["global_stride"][: rank - 1]]
        if d["global_address"] % 16 or (strides[1:] % 16).any() or corner[0] * size % 16:
            raise DeviceFault("a bulk copy needs its base, strides and first column aligned to 16 bytes")
        index = np.indices(d["box_dim"][:rank][::-1]).reshape(rank, -1)[::-1].T + corner
        inside = ((index >= 0) & (index < d["global_dim"][:rank])).all(1)
        places = swizzle(m.address(tile)[lane] + np.arange(len(index)) * size, int(d["swizzle_mode"]))
        shared, cells = m.shared.view(f"u{size}"), m.shared_index(places, m.block[lane], size) // size
        if loads:
            shared[cells] = formats.encode(np.array([np.nan if d["fill_mode"] else 0]), kind)
        for region, part, offsets in m.memory.split(d["global_address"] + index[inside] @ strides, size):
            data, here, there = (
                region.data[: len(region.data) // size * size].view(f"u{size}"),
                cells[inside][part],
                offsets // size,
            )
            region.touch(offsets, size, not loads)
            if loads:
                shared[here] = data[there]
            elif "reduce" in i.flags:
                data[there] = formats.encode(
                    formats.decode(data[there], kind) + formats.decode(shared[here], kind), kind
                )
            else:
                data[there] = shared[here]
