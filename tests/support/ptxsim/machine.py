"""A batch of programs, one NumPy element a thread, and the order in which their instructions run."""

from __future__ import annotations

from typing import Any

import numpy as np

from .formats import decode, encode, width
from .memory import DeviceFault, GlobalMemory
from .program import HANDLERS, Address, Instruction, Program, Register

POISON = 0x7FA5_7FA5_7FA5_7FA5  # a NaN in bf16, fp16 and fp32
STEP_LIMIT = 20_000_000
MEETS = {
    "shfl": 32,
    "redux": 32,
    "vote": 32,
    "elect": 32,
    "mma": 32,
    "ldmatrix": 32,
    "stmatrix": 32,
    "movmatrix": 32,
    "wgmma": 128,
}


def constant(value: int, size: int) -> np.ndarray:
    """One element stands for a value that every thread shares."""
    return np.array([value % 256**size], f"u{size}")


class Machine:
    def __init__(
        self,
        program: Program,
        symbols: dict[str, int],
        memory: GlobalMemory,
        grid: Any,
        ids: np.ndarray,
        threads: int,
        shared: int,
    ):
        self.program, self.memory, self.threads, self.lanes = program, memory, threads, len(ids) * threads
        self.symbols = symbols | {"global_smem": 0, "__local_depot0": 0}
        self.block, self.thread = np.divmod(np.arange(self.lanes), threads)
        self.shared_bytes, self.shared_stride = shared, -(-max(shared, 1) // 1024) * 1024
        self.shared = np.full(len(ids) * self.shared_stride // 8, POISON, np.uint64).view(np.uint8)
        self.local = np.zeros(self.lanes * -(-program.local_bytes // 16) * 16, np.uint8)
        self.barriers = np.zeros(len(ids), np.int64)
        self.registers: dict[str, np.ndarray] = {}
        self.special = {"%tid.x": self.thread, "%laneid": self.thread % 32, "%ntid.x": np.array([threads])}
        for axis, index, size in zip("xyz", np.unravel_index(ids, grid, order="F"), grid, strict=True):
            self.special |= {f"%ctaid.{axis}": index[self.block], f"%nctaid.{axis}": np.array([size])}
        self.active = np.ones(self.lanes, bool)  # the threads that the current instruction applies to
        self.everyone = True
        self.half_flops = 0  # a TF32 operation takes as long as two

    def bits(self, operand: Any, size: int) -> np.ndarray:
        if isinstance(operand, Register):
            value = self.registers.get(operand.name)
            if operand.bits == 1:
                return np.array([operand.negated]) if value is None else ~value if operand.negated else value
            return (
                constant(POISON, size)
                if value is None
                else value
                if value.itemsize == size
                else value.astype(f"u{size}")
            )
        if isinstance(operand, int):
            return constant(operand, size)
        if operand in self.special:
            return self.special[operand].astype(f"u{size}")
        if operand in self.symbols:
            return constant(self.symbols[operand], size)
        raise NotImplementedError(f"the operand {operand}")

    def read(self, operand: Any, kind: str) -> np.ndarray:
        bits = self.bits(operand, width(kind))
        return bits.astype(bool, copy=False) if kind == "pred" else decode(bits, kind)

    def each(self, operand: Any, size: int) -> np.ndarray:
        return np.broadcast_to(self.bits(operand, size), self.lanes)

    def address(self, operand: Address) -> np.ndarray:
        size = operand.base.bits // 8 if isinstance(operand.base, Register) else 8
        return self.each(operand.base, size).view(f"i{size}").astype(np.int64) + operand.offset

    def write(self, target: Any, values: np.ndarray, kind: str) -> None:
        if target == "_":
            return
        bits = encode(values, kind)
        if target.bits > 8 * bits.itemsize:
            bits = (decode(bits, kind) if kind[0] == "s" else bits).astype(f"u{target.bits // 8}")
        self.registers[target.name] = (
            bits if self.everyone else np.where(self.active, bits, self.bits(target, bits.itemsize))
        )

    def shared_index(self, addresses: np.ndarray, blocks: np.ndarray, size: int) -> np.ndarray:
        if addresses.size and (
            addresses.min() < 0 or addresses.max() + size > self.shared_bytes or (addresses % size).any()
        ):
            raise DeviceFault("a misaligned or stray access to shared memory")
        return addresses + blocks * self.shared_stride

    def run(self) -> None:
        """The threads furthest behind go first, so branches join again. A collective waits for its last member."""
        ready, parked = {0: self.active}, {}
        alive, steps = self.active, 0
        while ready:
            counter = min(ready)
            here = ready.pop(counter)
            everyone = not ready and not parked
            while True:
                instruction = self.program.code[counter]
                if counter in ready or counter in parked:
                    here = here | ready.pop(counter, False) | parked.pop(counter, False)
                    everyone = not ready and not parked
                if not everyone and (group := self._group(instruction)):
                    whole = (here | ~alive).reshape(-1, group).all(1).repeat(group)
                    if (here & ~whole).any():
                        parked[counter], here = here & ~whole, here & whole
                        if not here.any():
                            break
                self.active, self.everyone = here, everyone
                if instruction.guard:
                    guard = self.read(instruction.guard, "pred")
                    if not guard.all():
                        self.active, self.everyone = here & guard, False
                counter, steps = counter + 1, steps + 1
                if instruction.opcode in ("bra", "ret", "exit"):
                    jumps = [(instruction.operands[0], self.active)] if instruction.opcode == "bra" else []
                    alive = alive if jumps else alive & ~self.active
                    for target, threads in [*jumps, (counter, here & ~self.active)]:
                        if threads.any():
                            ready[target] = ready.get(target, False) | threads
                    break
                if self.active is here or self.active.any():
                    self._execute(instruction)
            if steps > STEP_LIMIT:
                raise DeviceFault(f"{self.program.name} does not end")
        if parked:
            raise DeviceFault(f"{self.program.name}: a deadlock at {self.program.code[min(parked)].where}")

    def _group(self, instruction: Instruction) -> int:
        if instruction.opcode in ("bar", "barrier"):
            return 32 if "warp" in instruction.flags else self.threads
        return MEETS.get(instruction.opcode, 0)

    def _execute(self, instruction: Instruction) -> None:
        try:
            if instruction.opcode not in HANDLERS:
                raise NotImplementedError("not emulated")
            HANDLERS[instruction.opcode](self, instruction)
        except (DeviceFault, NotImplementedError) as error:
            name = ".".join([instruction.opcode, *instruction.flags])
            raise type(error)(f"{self.program.name} at {instruction.where}, {name}: {error}") from None
