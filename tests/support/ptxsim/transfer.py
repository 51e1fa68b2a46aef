"""Loads, stores, atomics and asynchronous copies. A copy finishes at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from . import tensormap
from .formats import decode, encode, is_float, width
from .machine import Machine, constant
from .memory import DeviceFault
from .program import Address, Instruction, handles

ATOMIC = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "exch": lambda old, new: new, "cas": lambda old, expected, new: np.where(old == expected, new, old),
}  # fmt: skip


def _places(
    m: Machine,
    i: Instruction,
    space: str,
    address: Address,
    lanes: np.ndarray,
    size: int,
    count: int,
    wrote: bool | None,
) -> Iterator[Any]:
    """Arrays of `size`-byte cells, with the lanes that use each and their [lanes, count] cells.

    `wrote` is None for an atomic.
    """
    addresses, total = m.address(address)[lanes], size * count
    if space == "shared":
        pieces = [(m.shared, lanes, m.shared_index(addresses, m.block[lanes], total))]
    elif space == "local":
        pieces = [(m.local, lanes, addresses + lanes * (len(m.local) // m.lanes))]
    else:
        if (addresses % total).any():
            raise DeviceFault("a misaligned address")
        pieces = []
        for region, inside, offsets in m.memory.split(addresses, total):
            users = lanes[inside]
            region.touch(offsets, total, wrote is not False)
            if wrote is not None and m.memory.find_races:
                interval = m.block[users] << 32 | m.barriers[m.block[users]]
                region.accesses.append((wrote, i.where, total, offsets, interval, users // 32))
            pieces.append((region.data, users, offsets))
    for data, users, offsets in pieces:
        yield data[: len(data) // size * size].view(f"u{size}"), users, offsets[:, None] // size + np.arange(count)


def _space(i: Instruction) -> str:
    return next((f for f in i.flags if f in ("shared", "local", "param")), "global")


def _vector(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


@handles("ld")
def load(m: Machine, i: Instruction) -> None:
    targets, address, size = _vector(i.operands[0]), i.operands[1], width(i.type)
    if _space(i) == "param":
        return m.write(targets[0], decode(constant(m.symbols[address.base], size), i.type), i.type)
    values = np.zeros((m.lanes, len(targets)), f"u{size}")
    for data, users, cells in _places(m, i, _space(i), address, np.flatnonzero(m.active), size, len(targets), False):
        values[users] = data[cells]
    for target, column in zip(targets, values.T.copy(), strict=True):
        m.write(target, column, i.type if i.type[0] == "s" else f"b{8 * size}")


@handles("st")
def store(m: Machine, i: Instruction) -> None:
    if _space(i) == "param":  # only to describe a failed assertion
        return
    address, sources, size = i.operands[0], _vector(i.operands[1]), width(i.type)
    values = np.stack([m.each(s, size) for s in sources], 1)
    for data, users, cells in _places(m, i, _space(i), address, np.flatnonzero(m.active), size, len(sources), True):
        data[cells] = values[users]


@handles("atom", "red")
def atomic(m: Machine, i: Instruction) -> None:
    targets, address, *sources = i.operands if i.opcode == "atom" else [[], *i.operands]
    size, combine = width(i.type), next(ATOMIC[f] for f in i.flags if f in ATOMIC)
    sources = [np.stack([m.each(s, size) for s in _vector(source)], 1) for source in sources]
    old = np.zeros_like(sources[0])
    for data, users, cells in _places(m, i, _space(i), address, np.flatnonzero(m.active), size, old.shape[1], None):
        while len(users):  # lanes that share an address take turns
            first = np.unique(cells[:, 0], return_index=True)[1]
            old[users[first]] = data[cells[first]]
            values = [decode(v[users[first]], i.type) for v in (old, *sources)]
            data[cells[first]] = encode(combine(*values), i.type)
            users, cells = np.delete(users, first), np.delete(cells, first, 0)
    for target, column in zip(_vector(targets), old.T.copy(), strict=False):
        m.write(target, column, f"b{8 * size}" if is_float(i.type) else i.type)


@handles("cp")
def copy(m: Machine, i: Instruction) -> None:
    if "tensor" in i.flags:
        return tensormap.copy(m, i)
    if {"commit_group", "wait_group", "wait_all"}.intersection(i.flags):
        return
    if "bulk" in i.flags or "mbarrier" in i.flags:
        raise NotImplementedError("this copy")
    target, source, size, *wanted = i.operands
    wanted = m.each(wanted[0] if wanted else size, 4)
    if ((wanted != 0) & (wanted != size) & m.active).any():
        raise NotImplementedError("a partial copy")
    values = np.zeros((m.lanes, size // 4), np.uint32)
    for data, users, cells in _places(
        m, i, "global", source, np.flatnonzero(m.active & (wanted != 0)), 4, size // 4, False
    ):
        values[users] = data[cells]
    for data, users, cells in _places(m, i, "shared", target, np.flatnonzero(m.active), 4, size // 4, True):
        data[cells] = values[users]


@handles("mbarrier")
def copy_barrier(m: Machine, i: Instruction) -> None:
    if "try_wait" in i.flags or "test_wait" in i.flags:
        m.write(i.operands[0], np.ones(1, bool), "pred")


@handles("fence", "membar", "prefetch", "griddepcontrol", "nanosleep")
def nothing(m: Machine, i: Instruction) -> None:
    pass
