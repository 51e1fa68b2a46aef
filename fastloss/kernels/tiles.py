"""Tile shapes for each architecture, and the precision of float32 products.

The shapes are the largest that compile without spills and fit shared memory. They have not been
timed on a GPU; `benchmarks/gpu_check.py --tune` times their neighbours.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

CLASS_TILE = 128  # classes that share one exponent offset in each row


class Tile(NamedTuple):
    """A product's output tile, the step along its sum, and the launch options."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class Tiles(NamedTuple):
    sweep: Tile  # batch x CLASS_TILE, summed over features
    pull: Tile  # batch x features, summed over classes
    push: Tile  # classes x features, summed over the batch


# For half products, then for float32.
_AMPERE = (
    Tiles(Tile(128, 128, 32, 8, 3), Tile(128, 128, 32, 8, 3), Tile(64, 128, 32, 8, 4)),
    Tiles(Tile(64, 128, 16, 8, 3), Tile(64, 128, 16, 8, 3), Tile(64, 64, 16, 8, 4)),
)
_HOPPER = (
    Tiles(Tile(128, 128, 64, 8, 3), Tile(128, 256, 64, 8, 3), Tile(64, 512, 32, 8, 4)),
    Tiles(Tile(128, 128, 32, 8, 3), Tile(128, 128, 32, 8, 3), Tile(128, 64, 32, 8, 3)),
)
_BLACKWELL = (
    Tiles(Tile(128, 128, 64, 8, 3), Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 3)),
    Tiles(Tile(128, 128, 32, 8, 3), Tile(128, 128, 32, 8, 3), Tile(128, 64, 32, 8, 3)),
)
TABLE = {80: _AMPERE, 89: _AMPERE, 90: _HOPPER, 100: _BLACKWELL, 120: _AMPERE}  # by compute capability
_INTERPRETED = 90


@cache
def _gpu_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def capability(like: Tensor) -> int:
    if like.is_cuda:
        return _gpu_capability(like.device)
    if triton.knobs.runtime.interpret:
        return _INTERPRETED
    try:
        return triton.runtime.driver.active.get_current_target().arch
    except RuntimeError as error:
        raise RuntimeError(
            "the triton back end runs CPU tensors only in Triton's interpreter: start Python with TRITON_INTERPRET=1"
        ) from error


def tiles_for(like: Tensor, product: torch.dtype) -> Tiles:
    """Unlisted cards get the shapes that fit the smallest shared memory."""
    return TABLE.get(capability(like), TABLE[89])[product == torch.float32]


def converts_in_pipeline(like: Tensor) -> bool:
    """Whether weights that a product loop rounds and stores are still loaded ahead of time.

    With `mma.sync`, Triton leaves such a load out of the pipeline.
    """
    return capability(like) // 10 in (9, 10)


def must_await(like: Tensor) -> bool:
    """Whether a loop must wait for each product whose left operand it computes.

    For Hopper, ptxas before 13.3 lets the next round overwrite registers that `wgmma` is still reading.
    """
    return capability(like) // 10 == 9


@cache
def fitted(size: int, length: int) -> int:
    """A tile side no longer than a constant `length` needs, and no shorter than tensor cores take."""
    return min(size, max(triton.next_power_of_2(length), 16))


def precision(product: torch.dtype) -> str:
    """Three TF32 products give float32's accuracy on tensor cores."""
    exact = product == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if exact else "tf32"


class RowBlock(NamedTuple):
    """A block of whole embeddings."""

    rows: int
    features: int
    warps: int

    def grid(self, count: int) -> tuple[int]:
        return (-(-count // self.rows),)

    @property
    def options(self) -> dict[str, int]:
        # A fused multiply-add inside a row's sum would leave its lanes an ulp apart, and then scaled differently.
        launch = {"num_warps": self.warps, "maxnreg": 255, "enable_fp_fusion": False}
        return {"ROWS": self.rows, "FEATURES": self.features} | launch


@cache
def row_block(features: int, elements: int = 1024) -> RowBlock:
    width = max(triton.next_power_of_2(features), 16)
    rows = max(elements // width, 2)  # the interpreter drops the fill value of a one-element load
    return RowBlock(rows, width, 4 if rows * width <= 1024 else 8)
