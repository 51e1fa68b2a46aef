"""Tensor cores. In a fragment, lane 4g + t holds row g (and g + 8) and the t-th group of columns."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .formats import decode, width
from .machine import Machine
from .program import Instruction, handles
from .tensormap import swizzle


def _gather(m: Machine, registers: list[Any], kind: str) -> np.ndarray:
    """[warp, g, t, register, element]"""
    bits = np.stack([m.each(r, 4) for r in registers], 1).view(f"u{width(kind)}")
    return decode(bits, kind).reshape(-1, 8, 4, len(registers), 4 // width(kind))


def _left(m: Machine, registers: list[Any], kind: str) -> np.ndarray:
    """[warp, 16, k]"""
    a = _gather(m, registers, kind)
    return a.reshape(len(a), 8, 4, -1, 2, a.shape[-1]).transpose(0, 4, 1, 3, 2, 5).reshape(len(a), 16, -1)


def _accumulate(m: Machine, i: Instruction, targets: list[Any], product: np.ndarray, addend: np.ndarray) -> None:
    if i.types[0] != "f32":
        raise NotImplementedError("sums that are not fp32")
    _, columns, depth = map(int, re.findall(r"\d+", next(f for f in i.flags if re.fullmatch(r"m\d+n\d+k\d+", f))))
    m.half_flops += 16 * columns * depth * width(i.types[1]) * int(m.active.sum()) // 32
    fragments = product.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(targets), m.lanes)
    exact = fragments.astype(np.float64) + addend
    truncated = (exact.view(np.uint64) >> 29 << 29).view(np.float64)  # tensor cores round their sums toward zero
    for target, value in zip(targets, truncated.astype(np.float32), strict=True):
        m.write(target, value, "f32")


def _sums(m: Machine, registers: list[Any]) -> np.ndarray:
    return np.stack([m.each(r, 4) for r in registers]).view(np.float32)


@handles("mma")
def warp_product(m: Machine, i: Instruction) -> None:
    targets, a, b, c = i.operands
    right = _gather(m, b, i.types[2]).transpose(0, 3, 2, 4, 1).reshape(m.lanes // 32, -1, 8)
    _accumulate(m, i, targets, _left(m, a, i.types[1]) @ right, _sums(m, c))


def _described(m: Machine, descriptor: Any, rows: int, kind: str, transposed: bool) -> np.ndarray:
    """[warpgroup, rows, k], from the shared memory that a matrix descriptor names."""
    groups, size = np.flatnonzero(m.active[::128]), width(kind)
    bits = m.each(descriptor, 8)[::128][groups, None, None]
    start, leading, stride = ((bits >> shift & 0x3FFF).astype(np.int64) << 4 for shift in (0, 16, 32))
    mode = (4 - int(bits.flat[0] >> 62)) % 4
    row, k, span = np.arange(rows)[:, None], np.arange(32 // size), 16 << mode
    if transposed:
        across, down = (leading, stride) if mode else (stride, leading)
        offsets = row * size % span + row * size // span * across + k % 8 * span + k // 8 * down
    else:
        offsets = row % 8 * span + row // 8 * stride + k * size % span + k * size // span * leading
    cells = m.shared_index(swizzle(start + offsets, mode), m.block[::128][groups, None, None], size) // size
    matrices = np.zeros((m.lanes // 128, rows, len(k)), np.float32)
    matrices[groups] = decode(m.shared.view(f"u{size}")[cells], kind)
    return matrices


@handles("wgmma")
def warpgroup_product(m: Machine, i: Instruction) -> None:
    if i.flags[0] != "mma_async":
        return
    targets, a, b, keeps, sign_a, sign_b, *transposes = i.operands
    transpose_a, transpose_b = [0, 0, *transposes][-2:]
    left = (
        _left(m, a, i.types[1]).reshape(m.lanes // 128, 64, -1)
        if isinstance(a, list)
        else _described(m, a, 64, i.types[1], transpose_a)
    )
    product = sign_a * sign_b * left @ _described(m, b, 2 * len(targets), i.types[2], transpose_b).transpose(0, 2, 1)
    _accumulate(m, i, targets, product, np.where(m.read(keeps, "pred"), _sums(m, targets), np.float32(0)))


@handles("ldmatrix", "stmatrix")
def move_fragments(m: Machine, i: Instruction) -> None:
    registers, address = i.operands if i.opcode == "ldmatrix" else i.operands[::-1]
    warps = np.flatnonzero(m.active[::32])
    rows = m.address(address).reshape(-1, 4, 8)[warps, : len(registers)]
    cells = m.shared_index(rows, m.block[::32][warps, None, None], 16)[..., None] // 2 + np.arange(8)
    cells = (cells.swapaxes(2, 3) if "trans" in i.flags else cells).reshape(len(warps), -1, 64).swapaxes(0, 1)
    for register, places in zip(registers, cells, strict=True):
        if i.opcode == "stmatrix":
            m.shared.view(np.uint16)[places] = m.each(register, 4).reshape(-1, 32)[warps].view(np.uint16)
        else:
            values = np.zeros((m.lanes // 32, 64), np.uint16)
            values[warps] = m.shared.view(np.uint16)[places]
            m.write(register, values.view(np.uint32).ravel(), "b32")
