"""What a kernel's machine code shows: how bare its product loops are, and one known miscompile."""

import re
from typing import NamedTuple


class Loop(NamedTuple):
    """One round of a product loop, for one warp. A drain is a wait for every product in flight."""

    instructions: int
    tensor_cycles: int
    drains: int

    @property
    def issue_rate(self):
        """Instructions for each tensor cycle. At 1 the warp scheduler is as busy as the tensor core."""
        return self.instructions / self.tensor_cycles


def _code(listing):
    return {
        int(at, 16): re.sub(r"^@!?U?P\d+ ", "", text)
        for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", listing)
    }


def _loops(code):
    """The instructions of each loop, by its first and last address."""
    last_exit = max(at for at, text in code.items() if "EXIT" in text)  # retries of a barrier's wait lie past it
    loops = {}
    for end, instruction in code.items():
        branch = re.match(r"BRA.*0x([0-9a-f]+)", instruction)
        if branch and (start := int(branch[1], 16)) < end < last_exit:
            loops[start, end] = [text for at, text in code.items() if start <= at <= end]
    return loops


def _tensor_cycles(instruction):
    if shape := re.match(r"[HQ]GMMA\.64x(\d+)x", instruction):  # Hopper takes 32 bytes of depth at one pace in any type
        return int(shape[1]) // 2
    if shape := re.match(r"HMMA\.168(16|8)\b", instruction):  # an A100's pace
        return 8 if shape[1] == "16" or "TF32" in instruction else 4
    return 0


def product_loops(listing):
    """The innermost loops that multiply, on sm_80 to sm_90. One that is unrolled whole counts as a single round."""
    code = _code(listing)
    bodies = {span: body for span, body in _loops(code).items() if any(map(_tensor_cycles, body))}
    if not bodies:
        first, *_, last = sorted(2 * [at for at, text in code.items() if _tensor_cycles(text)])
        bodies = {(first, last): [text for at, text in code.items() if first <= at <= last]}
    return [
        Loop(
            instructions=len(body),
            tensor_cycles=sum(map(_tensor_cycles, body)),
            drains=sum(bool(re.match(r"WARPGROUP\.DEPBAR.*0x0", text)) for text in body),
        )
        for (start, end), body in bodies.items()
        if sum(start <= first and last <= end for first, last in bodies) == 1
    ]


def _written(instruction):
    match = re.match(r"(\S+) (?:P\w+, )?R(\d+)\b", instruction)
    if match is None:
        return set()
    width = 4 if re.search(r"\.128|88\.4", match[1]) else 2 if re.search(r"\.64|WIDE|88\.2", match[1]) else 1
    return set(range(int(match[2]), int(match[2]) + width))


def early_writes(listing):
    """How many instructions write a register that a product still in flight reads.

    `wgmma` reads an operand from registers while the program runs on. In a pipelined loop, ptxas before
    13.3 can let the next round overwrite those registers first.
    """
    count = 0
    for body in _loops(_code(listing)).values():
        committed, open_group = [], set()
        for instruction in body * 2:
            if instruction.startswith("HGMMA"):
                if operand := re.match(r"\S+ R\d+, R(\d+)", instruction):
                    open_group |= set(range(int(operand[1]), int(operand[1]) + 4))
                if "gsb0" in instruction:
                    committed, open_group = [*committed, open_group], set()
            elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", instruction):
                committed = committed[max(len(committed) - int(wait[1], 16), 0) :]
            elif committed or open_group:
                count += bool(_written(instruction) & open_group.union(*committed))
    return count
