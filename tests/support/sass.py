"""A check of Hopper machine code for one known miscompile.

`wgmma` reads an operand from registers while the program runs on. In a pipelined loop, ptxas before
13.3 can let the next round overwrite those registers first.
"""

import re


def _written(instruction):
    match = re.match(r"(\S+) (?:P\w+, )?R(\d+)\b", instruction)
    if match is None:
        return set()
    width = 4 if re.search(r"\.128|88\.4", match[1]) else 2 if re.search(r"\.64|WIDE|88\.2", match[1]) else 1
    return set(range(int(match[2]), int(match[2]) + width))


def _loops(listing):
    code = [
        (int(at, 16), re.sub(r"^@!?U?P\d+ ", "", text))
        for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", listing)
    ]
    for end, instruction in code:
        if (branch := re.match(r"BRA.*0x([0-9a-f]+)", instruction)) and (start := int(branch[1], 16)) < end:
            yield [text for at, text in code if start <= at <= end]


def early_writes(listing):
    """How many instructions write a register that a product still in flight reads."""
    count = 0
    for body in _loops(listing):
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
