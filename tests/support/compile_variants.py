"""Compile a family of calls for one architecture, and print a JSON line for each distinct build.

Run as a script, because a process that interprets kernels cannot compile them.
"""

import json
import sys
from functools import partial

import torch

import fastloss
from fastloss import kernels
from fastloss.dropin import pml
from fastloss.losses.head import Subset
from support.audit import compiled
from support.compare import DTYPES, differentiate, place, under
from support.pair_variants import PAIRS, pair_inputs
from support.variants import HEADS, Variant, head_inputs


def step(loss, arguments, dtype):
    function = getattr(fastloss, loss) if isinstance(loss, str) else loss
    autocast = torch.autocast("cpu", dtype, enabled=dtype != torch.float32)
    return partial(differentiate, under(autocast, function), place(arguments, "meta"))


def variant_calls(variants, inputs, widths):
    for name, variant in variants.items():
        for features in widths if variant.products else widths[-1:]:
            for dtype in DTYPES if variant.products else DTYPES[1:2]:
                yield name, dtype, features, step(variant.loss, inputs(variant, dtype, features=features), dtype)
    name, variant = next(iter(variants.items()))
    for features in (1, 100, 4096):
        yield name, torch.bfloat16, features, step(variant.loss, inputs(variant, features=features), torch.bfloat16)


def module_calls(widths):
    """The kernels that only modules, the optimizer, the drop-ins and mixed dtypes reach."""
    rows = torch.empty(50, dtype=torch.int64, device="meta")
    for features in widths:
        for dtype in DTYPES:
            arguments = head_inputs(HEADS["arcface"], dtype, features=features) | {"classes": Subset(rows, True)}
            yield "sparse-grad", dtype, features, step("arcface", arguments, dtype)
            weight = torch.empty(300, 1, features, dtype=dtype, device="meta")
            for velocity, nesterov in ((None, False), (weight, False), (weight, True)):
                update = partial(kernels.sgd_rows, weight, velocity, rows, weight[:50], (0.1, 0.9, 0.0), nesterov)
                yield "sgd", dtype, features, update
    for form in ("half-x", "half-W"):  # bfloat16 inputs to float16 products
        arguments = head_inputs(Variant("arcface", {}, form), torch.bfloat16, features=128)
        yield f"arcface-{form}", torch.bfloat16, 128, step("arcface", arguments, torch.bfloat16)
    circle, miner = pml.losses.CircleLoss(), pml.miners.MultiSimilarityMiner()
    hinge, arguments = pml.losses.ContrastiveLoss(), pair_inputs(PAIRS["circle"], features=512)
    for loss in (lambda x, labels: hinge(x, labels), lambda x, labels: circle(x, labels, miner(x, labels))):
        yield "drop-in", torch.float32, 512, step(loss, arguments, torch.float32)


def size_calls():
    sizes = [("warm-up", 37, 300), ("warm-up", 513, 300)]
    for name, batch, classes in [*sizes, ("new", 1, 1), ("new", 16, 128), ("new", 100, 5001), ("new", 1024, 77)]:
        arguments = head_inputs(HEADS["arcface"], torch.bfloat16, batch, classes, 512) | {"scale": classes}
        calls = {loss: pair_inputs(PAIRS[loss], torch.bfloat16, batch, 512) for loss in ("circle", "triplet")}
        for loss, given in (calls | {"arcface": arguments}).items():
            yield name, torch.bfloat16, 512, step(loss, given | {"margin": 1 / batch}, torch.bfloat16)


def main(architecture, family, widths):
    seen = set()
    families = {
        "heads": variant_calls(HEADS, head_inputs, widths),
        "pairs": variant_calls(PAIRS, pair_inputs, widths),
        "modules": module_calls(widths),
        "sizes": size_calls(),
    }
    for name, dtype, features, call in families[family]:
        with compiled(architecture) as log, fastloss.use_backend("triton"):
            call()
        for launch in log.launches:
            if launch["build"] not in seen:
                seen.add(launch["build"])
                print(json.dumps({"variant": name, "dtype": str(dtype), "features": features} | launch), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], [int(width) for width in sys.argv[3].split(",")])
