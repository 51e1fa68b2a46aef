"""Global memory: the launch's own tensors, with bounds and a record of which warp touched what."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from support.launches import storage_of


class DeviceFault(RuntimeError):
    """What would stop a GPU, or silently corrupt it."""


@dataclass
class Region:
    start: int
    data: np.ndarray
    element: int
    accesses: list[tuple[bool, str, int, np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)

    @cached_property
    def touched(self) -> np.ndarray:
        """[2, elements]: which were read, and which written."""
        return np.zeros((2, len(self.data) // self.element), bool)

    def cells(self, offsets: np.ndarray, size: int) -> np.ndarray:
        """The elements that each access of `size` bytes covers."""
        return offsets[:, None] // self.element + np.arange(max(size // self.element, 1))

    def touch(self, offsets: np.ndarray, size: int, wrote: bool) -> None:
        self.touched[int(wrote)][self.cells(offsets, size)] = True


class GlobalMemory:
    def __init__(self, find_races: bool) -> None:
        self.find_races = find_races
        self.regions: dict[int, Region] = {}
        self._by_storage: dict[int, Region] = {}

    def traffic(self, storage: int) -> list[int]:
        """The bytes read and the bytes written, with each address counted once in either."""
        region = self._by_storage.get(storage)
        return [0, 0] if region is None else [int(np.count_nonzero(kind)) * region.element for kind in region.touched]

    def add_tensor(self, tensor: Any) -> int:
        storage = tensor.untyped_storage()
        if start := storage.data_ptr():
            data = np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(start), np.uint8)
            region = self.regions.setdefault(start, Region(start, data, tensor.element_size()))
            region.element = min(region.element, tensor.element_size())
            self._by_storage[storage_of(tensor)] = region
        return tensor.data_ptr()

    def add_array(self, array: np.ndarray) -> int:
        self.regions[array.ctypes.data] = Region(array.ctypes.data, array.view(np.uint8), 1)
        return array.ctypes.data

    def add_parameter(self, array: np.ndarray) -> int:
        """A parameter's address must fit 32 bits, so it goes in the first 64 KB, which the host never maps."""
        start = 0x8000 + array.nbytes * len(self.regions)
        self.regions[start] = Region(start, array.view(np.uint8), 1)
        return start

    def split(self, addresses: np.ndarray, size: int) -> Iterator[tuple[Region, Any, np.ndarray]]:
        """Each region that the accesses fall in, which of them do, and their offsets there."""
        left = np.ones(len(addresses), bool)
        while left.any():
            first = int(addresses[left.argmax()])
            region = next((r for r in self.regions.values() if 0 <= first - r.start <= len(r.data) - size), None)
            if region is None:
                raise DeviceFault("an access outside every tensor of the launch")
            offsets = addresses - region.start
            inside = (offsets >= 0) & (offsets <= len(region.data) - size)
            yield region, inside, offsets[inside]
            left &= ~inside

    def races(self) -> set[str]:
        """Two warps of one program used one address with no barrier between, and at least one wrote it."""
        found = set()
        for region in self.regions.values():
            accesses, region.accesses = region.accesses, []
            if not any(wrote for wrote, *_ in accesses):
                continue
            columns = []
            for number, (wrote, _, size, offsets, intervals, warps) in enumerate(accesses):
                cells = region.cells(offsets, size)
                columns.append(
                    [c.ravel() for c in np.broadcast_arrays(cells, intervals[:, None], warps[:, None], wrote, number)]
                )
            cell, interval, warp, wrote, number = map(np.concatenate, zip(*columns, strict=True))
            order = np.lexsort((~wrote, cell, interval))  # a writer leads each group that has one
            cell, interval, warp, wrote, number = cell[order], interval[order], warp[order], wrote[order], number[order]
            leads = np.r_[True, (cell[1:] != cell[:-1]) | (interval[1:] != interval[:-1])]
            leader = np.flatnonzero(leads)[np.cumsum(leads) - 1]
            racing = wrote[leader] & (warp != warp[leader])
            for store, other in np.unique(np.c_[number[leader][racing], number[racing]], axis=0):
                verb = "stores" if accesses[other][0] else "loads"
                here, there = accesses[store][1], accesses[other][1]
                found.add(f"one warp stores ({here}) what another {verb} ({there}) with no barrier between")
        return found
