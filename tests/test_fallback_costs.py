"""What the PyTorch back end asks of a GPU, counted on meta tensors, whose values cannot be waited for."""

import pytest
import torch

from benchmarks.cells import Cell
from benchmarks.fallback_counts import Counts, counted


def test_the_counter():
    a, b = torch.empty(4, 8, dtype=torch.float16, device="meta"), torch.empty(3, 8, device="meta")
    with Counts() as counts:
        a @ b.half().T
    assert (counts.operations, counts.multiply_adds) == (2, {2: 4 * 8 * 3, 4: 0})
    assert counts.bytes == (4 + 2) * 24 + 2 * (32 + 24 + 12)


def test_a_head_takes_three_half_products_and_fewer_bytes_than_plain_pytorch():
    row = counted(Cell("arcface", 512, 512, 1_000_000, dtype="fp16"))
    assert (row["fastloss"]["half_products"], row["fastloss"]["fp32_products"]) == (3, 0)
    assert row["fastloss"]["gb"] < row["plain"]["gb"]


def test_a_million_classes_take_few_tiles():
    assert counted(Cell("arcface", 4096, 512, 1_000_000, dtype="fp16"))["fastloss"]["operations"] < 3500


@pytest.mark.parametrize(("loss", "half", "fp32"), [("circle", 3, 0), ("triplet batch_hard", 0, 2)])
def test_pairs_are_measured_by_products(loss, half, fp32):
    ours = counted(Cell(loss, 1024, 512, dtype="fp16"))["fastloss"]
    assert (ours["half_products"], ours["fp32_products"]) == (half, fp32)
