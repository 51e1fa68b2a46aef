"""For the kernels that hold a block of whole embeddings."""

from functools import cache
from typing import NamedTuple

from fastloss.formulas import geometry
from fastloss.kernels.common.arguments import ceil_div, launch_options
from fastloss.kernels.common.lowering import lowered

divisor, tangent = lowered(geometry.divisor), lowered(geometry.tangent)


class RowBlock(NamedTuple):
    rows: int
    options: dict[str, int]  # the kernel's D, ROWS and FEATURES, and how to launch it

    def grid(self, count: int) -> tuple[int]:
        return (ceil_div(count, self.rows),)


def row_width(features: int) -> int:
    """Of a block that spans the features, and that tensor cores take."""
    return max(1 << (features - 1).bit_length(), 16)


@cache
def row_block(features: int, elements: int = 1024) -> RowBlock:
    width = row_width(features)
    rows = max(elements // width, 2)  # the interpreter drops the fill value of a one-element load
    # A fused multiply-add inside a row's sum would leave its lanes an ulp apart, and then scaled differently.
    launch = launch_options(warps=4 if rows * width <= 1024 else 8, fuse_multiply_adds=False)
    return RowBlock(rows, {"D": features, "ROWS": rows, "FEATURES": width} | launch)
