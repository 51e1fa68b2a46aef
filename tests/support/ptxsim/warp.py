"""Instructions that threads take together."""

from __future__ import annotations

import numpy as np

from .formats import decode
from .machine import Machine
from .program import Instruction, handles
from .transfer import ATOMIC


@handles("bar", "barrier")
def barrier(m: Machine, i: Instruction) -> None:
    if "warp" not in i.flags:
        if i.operands != [0]:
            raise NotImplementedError("named barriers")
        m.barriers += m.active.reshape(-1, m.threads).any(1)


@handles("shfl")
def shuffle(m: Machine, i: Instruction) -> None:
    target, value, step, limits, _ = i.operands
    lane, step, limits = m.thread % 32, m.read(step, "s32") & 31, m.read(limits, "s32")
    segment = limits >> 8 & 31
    edge = lane & segment | limits & 31 & ~segment
    source = {"up": lane - step, "down": lane + step, "bfly": lane ^ step, "idx": lane & segment | step & ~segment}[
        i.flags[1]
    ]
    valid = source >= edge if i.flags[1] == "up" else source <= edge
    result = m.each(value, 4)[np.arange(m.lanes) + np.where(valid, source - lane, 0)]
    if isinstance(target, list):
        target, flag = target
        m.write(flag, valid, "pred")
    m.write(target, result, "b32")


@handles("redux")
def reduce(m: Machine, i: Instruction) -> None:
    target, value, members = i.operands
    if (m.each(members, 4)[m.active] != 2**32 - 1).any():
        raise NotImplementedError("part of a warp")
    m.write(
        target, ATOMIC[i.flags[1]].reduce(decode(m.each(value, 4), i.type).reshape(-1, 32), axis=1).repeat(32), i.type
    )


@handles("vote")
def vote(m: Machine, i: Instruction) -> None:
    votes = np.broadcast_to(m.read(i.operands[1], "pred"), m.lanes).reshape(-1, 32)
    result = {"all": votes.all(1), "any": votes.any(1), "ballot": votes @ (1 << np.arange(32))}[i.flags[1]]
    m.write(i.operands[0], result.repeat(32), i.type)


@handles("elect")
def elect(m: Machine, i: Instruction) -> None:
    leader, chosen = i.operands[0]
    m.write(leader, np.zeros(1, np.uint32), "b32")
    m.write(chosen, m.thread % 32 == 0, "pred")
