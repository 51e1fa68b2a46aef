"""The comparison that the value tests rest on."""

import pytest
import torch

from support import reference
from support.backends import Backend
from support.compare import DTYPES, LIMITS, compared
from support.variants import HEADS, head_inputs


def _exactly(loss, arguments, dtype):
    """A comparison whose results are the exact ones, rounded to their dtype."""

    def fused(labels, **rows):
        return getattr(reference, loss)(labels=labels, **{key: t.double() for key, t in rows.items()}).float()

    return compared(Backend("torch"), loss, arguments, dtype, fused=fused)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "factor"), [(1e-5, 0.8), (2e-6, 0.0), (1e-9, 2e3), (1e-9, torch.nan)])
def test_a_wrong_small_row_is_caught(size, factor, dtype):
    comparison = _exactly("arcface", head_inputs(HEADS["arcface"], features=64), dtype)
    comparison.check()
    norms = comparison.exact["W"].norm(dim=1)
    comparison.results["W"][(norms / norms.max() / size).log().abs().argmin()] *= factor
    assert not comparison.errors()["W"] > LIMITS[dtype]
    assert comparison.row_excess(LIMITS[dtype])["W"] > 1


def test_a_float16_gradient_may_underflow():
    comparison = _exactly("arcface", head_inputs(HEADS["arcface-half"], torch.float16), torch.float16)
    comparison.check()


def test_a_row_whose_terms_cancel_is_judged_by_its_terms():
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.00001], [1.0, 0.0]], requires_grad=True)
    W = torch.zeros(2, 2, requires_grad=True)
    comparison = _exactly("center", {"x": x, "centers": W, "labels": torch.tensor([0, 0, 1])}, torch.float32)
    comparison.results["centers"][0] += 2e-8  # under a unit of the terms, and 1% of their sum
    comparison.check()
    comparison.results["centers"][0] += 1e-6
    with pytest.raises(AssertionError, match="worst rows"):
        comparison.check()
