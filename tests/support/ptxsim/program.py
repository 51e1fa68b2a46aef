"""PTX text as a list of instructions."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

HANDLERS: dict[str, Callable[..., None]] = {}
STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|(\.loc\s[^\n]*)|([^;]+);)")
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


def handles(*opcodes: str) -> Callable[[Any], Any]:
    """Registers `handler(machine, instruction)` for these opcodes."""

    def register(handler: Any) -> Any:
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


class Register(NamedTuple):
    name: str
    bits: int  # 1 for a predicate
    negated: bool = False


class Address(NamedTuple):
    base: Any
    offset: int
    coordinates: tuple[Any, ...] = ()


@dataclass
class Instruction:
    """`operands` holds Registers, Addresses, ints, symbol names, and lists of those for vectors."""

    opcode: str
    flags: list[str]
    operands: list[Any]
    guard: Register | None
    where: str

    def __post_init__(self) -> None:
        self.types = [f for f in self.flags if re.fullmatch(r"pred|([bsuf]|bf|tf)\d+(x2)?|e\dm\d(x2)?", f)]
        self.type = self.types[-1] if self.types else ""


class Program:
    def __init__(self, name: str, ptx: str) -> None:
        self.name = name
        files = dict(re.findall(r'\.file\s+(\d+)\s+"(?:[^"]*/)?([^"/]*)"', ptx))
        ptx = re.sub(r"//[^\n]*", "", ptx.split(".section")[0])
        if re.search(r"^\.(visible )?\.?func", ptx, re.M):
            raise NotImplementedError(f"{name} calls a function that was not inlined")
        tables = re.findall(r"\.global \.align \d+ \.b8 ([\w$]+)\[(\d+)\] = \{([^}]*)\}", ptx)
        self.tables = {
            n: np.array([*map(int, v.split(",")), *[0] * int(size)][: int(size)], np.uint8) for n, size, v in tables
        }
        header, body = ptx[ptx.index(".entry") :].split("{", 1)
        self.parameters = re.findall(r"(\w+_param_\d+)", header)
        self.local_bytes = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", body)))
        self.takes_locks = bool(re.search(r"atom\S*\.cas|ld\S*\.(acquire|volatile)", body))
        self.code: list[Instruction] = []
        self._widths: dict[str, int] = {}
        self._parse(body, files)

    def _parse(self, body: str, files: dict[str, str]) -> None:
        scopes: list[dict[str, int]] = [{}]
        branches, where = [], ""
        for match in STATEMENT.finditer(body):
            brace, label, location, text = match.groups()
            if brace:
                scopes = [*scopes, {}] if brace == "{" else scopes[:-1]
                if not scopes:
                    break
            elif label:
                scopes[-1][label] = len(self.code)
            elif location:
                _, file, line = location.split()[:3]
                where = f"{files.get(file, '?')}:{line}"
            elif text.startswith(".reg"):
                kind, names = re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S).groups()
                bits = 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])
                self._widths |= {re.sub(r"<\d+>", "", name.strip()): bits for name in names.split(",")}
            elif not text.startswith("."):
                self.code.append(self._instruction(text, where))
                if self.code[-1].opcode == "bra":
                    branches.append((self.code[-1], scopes))
        for branch, scopes in branches:
            [label] = branch.operands
            branch.operands = [next(scope[label] for scope in reversed(scopes) if label in scope)]

    def _instruction(self, text: str, where: str) -> Instruction:
        guard, name, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.S).groups()
        opcode, *flags = name.split(".")
        operands = [self._operand(o.strip()) for o in OPERAND.findall(rest)]
        return Instruction(opcode, [f.split("::")[0] for f in flags], operands, guard and self._operand(guard), where)

    def _operand(self, text: str) -> Any:
        if text[0] == "{" or "|" in text:
            return [self._operand(part) for part in re.findall(r"[^{},|\s]+", text)]
        if text[0] == "[":
            place, _, coordinates = text[1:-1].partition(",")
            base, _, offset = place.replace(" ", "").partition("+")
            return Address(
                self._operand(base),
                int(offset or "0", 0),
                tuple(self._operand(coordinates.strip())) if coordinates else (),
            )
        if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,16}", text):
            return int(text[2:], 16)
        if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", text):
            return int(text.rstrip("U"), 0)
        name = text.lstrip("!")
        bits = self._widths.get(name) or self._widths.get(name.rstrip("0123456789"))
        return Register(name, bits, text[0] == "!") if bits else text
