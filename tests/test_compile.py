"""Every kernel as compiled code: its values in the emulator, and what its build needs and does."""

import pytest
import torch

pytest.importorskip("triton")

import fastloss
from support import compiled_calls
from support.builds import builds_in, compiled
from support.calls import PLAIN, call_named, every_call, sample
from support.compare import differentiate, place, under
from support.pair_variants import PAIRS, pair_inputs
from support.sass import Loop, early_writes, product_loops
from support.variants import HEADS, head_inputs
from support.worker import in_compiling_process

ONE_IN = {80: 40, 90: 8}  # `make test` compiles for these two, and has ten minutes


def pytest_generate_tests(metafunc):
    if "call_name" in metafunc.fixturenames:
        option = metafunc.config.getoption
        calls = every_call([int(width) for width in option("widths").split(",")])
        architectures = [int(architecture) for architecture in option("architectures").split(",")]
        chosen = {a: calls if option("exhaustive") else sample(calls, ONE_IN.get(a, 4)) for a in architectures}
        cases = [(a, str(call)) for call in calls for a in architectures if call in chosen[a]]
        metafunc.parametrize(("architecture", "call_name"), cases)


@pytest.mark.slow
@in_compiling_process
def test_compiled(architecture, call_name):
    call = call_named(call_name)
    if architecture in compiled_calls.LOOP_LIMITS:
        comparison, log = compiled_calls.run(call, architecture)
    else:
        comparison, log = None, compiled_calls.compile_only(call, architecture)
    compiled_calls.check(call, architecture, log, comparison)


@in_compiling_process
def test_consumer_cards_have_the_shared_memory():
    """With sm_80's tiles, its builds have told already."""
    for call in every_call():
        if call.name in PLAIN and call.features == 512 and not compiled_calls.has_consumer_tiles(80):
            compiled_calls.check(call, 89, compiled_calls.compile_only(call, 89))


def _listing(*lines):
    return "\n".join(f"/*{16 * place:04x}*/ {line};" for place, line in enumerate([*lines, "EXIT"]))


@pytest.mark.parametrize(("pending", "early", "drains"), [("0x1", 1, 0), ("0x0", 0, 1)])
def test_an_early_write_and_a_drain_are_found(pending, early, drains):
    product, wait = "HGMMA.64x128x16 R24, R8, gdesc[UR4], R24, gsb0", f"WARPGROUP.DEPBAR.LE gsb0, {pending}"
    listing = _listing("NOP", "MOV R8, R1", product, wait, "@P0 BRA 0x10", "@P1 BRA 0x0")
    assert bool(early_writes(listing)) == early
    assert product_loops(listing) == [Loop(instructions=4, tensor_cycles=64, drains=drains)]


def _builds_at(batch, classes):
    steps = {loss: pair_inputs(PAIRS[loss], torch.bfloat16, batch, 512) for loss in ("circle", "triplet")}
    steps["arcface"] = head_inputs(HEADS["arcface"], torch.bfloat16, batch, classes, 512) | {"scale": classes}
    with compiled(90) as log, fastloss.use_backend("triton"):
        for loss, arguments in steps.items():
            fused = under(torch.autocast("cpu", torch.bfloat16), getattr(fastloss, loss))
            differentiate(fused, place(arguments | {"margin": 1 / batch}, "meta"))
    return builds_in(log)


@in_compiling_process
def test_new_sizes_and_margins_compile_nothing():
    known = _builds_at(37, 300) | _builds_at(513, 300)
    for batch, classes in [(1, 1), (16, 128), (100, 5001), (1024, 77)]:
        new = [build.kernel for key, build in _builds_at(batch, classes).items() if key not in known]
        assert not new, (batch, classes, new)
