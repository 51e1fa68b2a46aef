"""Instructions that stay inside one thread."""

from __future__ import annotations

import operator

import numpy as np

from .formats import decode, directed, encode, flush, is_float, width
from .machine import Machine
from .memory import DeviceFault
from .program import Instruction, handles

FLOAT = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "neg": operator.neg,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c, "abs": np.abs, "min": np.fmin, "max": np.fmax,
    "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a), "rcp": lambda a: 1 / a, "ex2": np.exp2, "lg2": np.log2,
    "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "copysign": lambda sign, a: np.copysign(a, sign),
}  # fmt: skip
INTEGER = {
    "add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": np.abs, "min": np.minimum, "max": np.maximum,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "rem": np.fmod, "div": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip
COMPARE = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
COMPARE |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _finish(values: np.ndarray, i: Instruction, kind: str) -> np.ndarray:
    if mode := next((f for f in i.flags if f in ("rz", "rm", "rp")), None):
        if kind.startswith("bf16") and mode == "rz":
            return decode(encode(values, "f32") & np.uint32(0xFFFF0000), "f32")
        values = directed(
            values, mode, {"f16": np.float16, "f32": np.float32, "f64": np.float64}[kind.removesuffix("x2")]
        )
    if "sat" in i.flags:
        values = np.fmin(np.fmax(values, 0), 1)
    return flush(values.astype(np.float32)) if "ftz" in i.flags and kind == "f32" else values


@handles(*FLOAT, *INTEGER, "mad", "madc", "addc")
def compute(m: Machine, i: Instruction) -> None:
    target, *sources = i.operands
    if "cc" in i.flags or i.opcode in ("madc", "addc"):
        raise NotImplementedError("carries")
    if not is_float(i.type):
        if i.opcode in ("mul", "mad"):
            return _multiply(m, i)
        return m.write(target, INTEGER[i.opcode](*(m.read(s, i.type) for s in sources)), i.type)
    values = [m.read(s, i.type) for s in sources]
    if "ftz" in i.flags:
        values = [flush(v) for v in values]
    if {"rz", "rm", "rp"}.intersection(i.flags):
        values = [v.astype(np.float64) for v in values]
    function = INTEGER[i.opcode] if "NaN" in i.flags else FLOAT["fma" if i.opcode == "mad" else i.opcode]
    m.write(target, _finish(function(*values), i, i.type), i.type)


def _multiply(m: Machine, i: Instruction) -> None:
    target, a, b, *addend = i.operands
    a, b, size, kind = m.read(a, i.type), m.read(b, i.type), width(i.type), i.type
    if "lo" in i.flags:
        product = a * b
    elif size == 8:
        product = ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)
    else:
        product = a.astype(f"{a.dtype.kind}{2 * size}") * b
        product, kind = (
            (product, f"{kind[0]}{16 * size}") if "wide" in i.flags else ((product >> 8 * size).astype(a.dtype), kind)
        )
    m.write(target, product + m.read(addend[0], kind) if addend else product, kind)


@handles("shl", "shr")
def shift(m: Machine, i: Instruction) -> None:
    value, count = m.read(i.operands[1], i.type), np.minimum(m.read(i.operands[2], "u32"), 64)
    count = count.astype(value.dtype)  # NumPy, like PTX, shifts every bit out when the count reaches the width
    m.write(i.operands[0], value << count if i.opcode == "shl" else value >> count, i.type)


@handles("shf")
def funnel_shift(m: Machine, i: Instruction) -> None:
    low, high, count = (m.read(o, "u32").astype(np.uint64) for o in i.operands[1:])
    count, both = count & 31 if "wrap" in i.flags else np.minimum(count, 32), high << 32 | low
    m.write(i.operands[0], both << count >> 32 if "l" in i.flags else both >> count, "b32")


@handles("bfe")
def extract_bits(m: Machine, i: Instruction) -> None:
    value, size = m.read(i.operands[1], i.type), 8 * width(i.type)
    start, length = ((m.read(o, "u32") & 255).astype(value.dtype) for o in i.operands[2:])
    m.write(i.operands[0], (value >> start) << (size - length) >> (size - length), i.type)


@handles("bfi")
def insert_bits(m: Machine, i: Instruction) -> None:
    part, whole = (m.read(o, i.type) for o in i.operands[1:3])
    start, length = ((m.read(o, "u32") & 255).astype(whole.dtype) for o in i.operands[3:])
    field = ((np.ones_like(length) << length) - 1) << start
    m.write(i.operands[0], whole & ~field | (part << start) & field, i.type)


@handles("prmt")
def permute_bytes(m: Machine, i: Instruction) -> None:
    if len(i.flags) > 1:
        raise NotImplementedError("this mode")
    low, high, choice = (m.read(o, "u32").astype(np.uint64) for o in i.operands[1:])
    result = np.zeros(1, np.uint64)
    for k in range(4):
        byte = (high << 32 | low) >> 8 * (choice >> 4 * k & 7) & 255
        result = result | np.where(choice >> 4 * k & 8, (byte >> 7) * 255, byte) << 8 * k
    m.write(i.operands[0], result, "b32")


@handles("popc", "clz", "brev")
def count_bits(m: Machine, i: Instruction) -> None:
    value, size = m.read(i.operands[1], i.type), width(i.type)
    bits = np.unpackbits(value.astype(f">u{size}").view(np.uint8).reshape(-1, size), axis=1)
    if i.opcode == "brev":
        return m.write(i.operands[0], np.packbits(bits[:, ::-1], axis=1).view(f">u{size}")[:, 0], i.type)
    m.write(i.operands[0], bits.sum(1) if i.opcode == "popc" else (bits.cumsum(1) == 0).sum(1), "u32")


@handles("setp")
def compare(m: Machine, i: Instruction) -> None:
    target, a, b, *other = i.operands
    a, b, test = m.read(a, i.type), m.read(b, i.type), i.flags[0]
    if is_float(i.type):
        a, b = (flush(a), flush(b)) if "ftz" in i.flags else (a, b)
        nan = np.isnan(a) | np.isnan(b)
        result = (
            nan
            if test == "nan"
            else ~nan
            if test == "num"
            else np.where(nan, test.endswith("u"), COMPARE[test[:2]](a, b))
        )
    else:
        result = COMPARE[test](a, b)
    results = result.T if i.type.endswith("x2") else (result, ~result)
    for register, value in zip(target if isinstance(target, list) else [target], results, strict=False):
        m.write(register, INTEGER[i.flags[1]](value, m.read(other[0], "pred")) if other else value, "pred")


@handles("selp")
def select(m: Machine, i: Instruction) -> None:
    target, a, b, choice = i.operands
    size = width(i.type)
    m.write(target, np.where(m.read(choice, "pred"), m.bits(a, size), m.bits(b, size)), f"b{8 * size}")


@handles("mov", "cvta")
def move(m: Machine, i: Instruction) -> None:
    target, source = i.operands
    if i.type == "pred":
        return m.write(target, m.read(source, "pred"), "pred")
    size = width(i.type)
    if isinstance(source, list):
        bits = np.stack(np.broadcast_arrays(*(m.bits(s, size // len(source)) for s in source)), 1).view(f"u{size}")[
            :, 0
        ]
    else:
        bits = m.bits(source, size)
    targets = target if isinstance(target, list) else [target]
    parts = np.ascontiguousarray(bits).view(f"u{size // len(targets)}").reshape(-1, len(targets))
    for register, part in zip(targets, parts.T, strict=True):
        m.write(register, part, f"b{8 * part.itemsize}")


@handles("cvt")
def convert(m: Machine, i: Instruction) -> None:
    (to, kind), (target, *sources) = i.types, i.operands
    values = [m.read(s, kind) for s in reversed(sources)]  # the first of a pair goes to the upper half
    value = np.stack(np.broadcast_arrays(*values), 1) if len(values) > 1 else values[0]
    if "ftz" in i.flags and kind == "f32":
        value = flush(value)
    if mode := next((f for f in i.flags if f in TO_INTEGER), None):
        value = TO_INTEGER[mode](value)
    if to == "tf32":
        bits = encode(value, "f32")
        half = 0x1000 if "rna" in i.flags else 0 if "rz" in i.flags else 0xFFF + (bits >> 13 & 1)
        return m.write(target, np.where(np.isfinite(value), (bits + half) & np.uint32(0xFFFFE000), bits), "b32")
    if is_float(to):
        if "satfinite" in i.flags:
            largest = {"e4m3": 448, "e5m2": 57344, "f16": 65504, "bf16": 3.3895314e38}[to.removesuffix("x2")]
            value = np.clip(value, -largest, largest)
        return m.write(target, _finish(np.maximum(value, 0) if "relu" in i.flags else value, i, to), to)
    if is_float(kind) or "sat" in i.flags:
        limits = np.iinfo(decode(np.zeros(1, f"u{width(to)}"), to).dtype)
        value = np.clip(np.nan_to_num(value.astype(np.longdouble)), limits.min, limits.max).astype(limits.dtype)
    m.write(target, value, to)


@handles("trap", "call")
def trap(m: Machine, i: Instruction) -> None:
    if i.opcode == "trap" or "__assertfail" in i.operands:
        raise DeviceFault("a device-side assertion failed")
    raise NotImplementedError("calls")
