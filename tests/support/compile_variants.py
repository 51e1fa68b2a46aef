"""Compile a family of calls for one architecture, and print a JSON line for each distinct build.

Run as a script, because a process that interprets kernels cannot compile them.
"""

import json
import sys

import torch

import fastloss
from support.audit import compiled
from support.compare import DTYPES, differentiate, place, under
from support.pair_variants import PAIRS, pair_inputs
from support.variants import HEADS, head_inputs


def variant_calls(variants, inputs, architecture):
    # Spills are ruled out on these two, and depend on the width.
    widths = (128, 512) if architecture in (80, 90) else (512,)
    for name, variant in variants.items():
        for features in widths if variant.products else (512,):
            for dtype in DTYPES if variant.products else DTYPES[1:2]:
                yield name, dtype, features, variant.loss, inputs(variant, dtype, features=features)
    name, variant = next(iter(variants.items()))
    for features in (1, 100, 4096):
        yield name, torch.bfloat16, features, variant.loss, inputs(variant, features=features)


def size_calls():
    sizes = [("warm-up", 37, 300), ("warm-up", 513, 300)]
    for name, batch, classes in [*sizes, ("new", 1, 1), ("new", 16, 128), ("new", 100, 5001), ("new", 1024, 77)]:
        arguments = head_inputs(HEADS["arcface"], torch.bfloat16, batch, classes, 512)
        yield name, torch.bfloat16, 512, "arcface", arguments | {"margin": 1 / batch, "scale": classes}
        for loss in ("circle", "triplet"):
            arguments = pair_inputs(PAIRS[loss], torch.bfloat16, batch, 512)
            yield name, torch.bfloat16, 512, loss, arguments | {"margin": 1 / batch}


def main(architecture, family):
    seen = set()
    families = {
        "heads": variant_calls(HEADS, head_inputs, architecture),
        "pairs": variant_calls(PAIRS, pair_inputs, architecture),
        "sizes": size_calls(),
    }
    for name, dtype, features, loss, arguments in families[family]:
        autocast = torch.autocast("cpu", dtype, enabled=dtype != torch.float32)
        with compiled(architecture) as log, fastloss.use_backend("triton"):
            differentiate(under(autocast, getattr(fastloss, loss)), place(arguments, "meta"))
        for launch in log.launches:
            if launch["build"] not in seen:
                seen.add(launch["build"])
                print(json.dumps({"variant": name, "dtype": str(dtype), "features": features} | launch), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
