"""Center loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss import checks
from fastloss.kernels import xp
from fastloss.kernels.access import Strided, at, block, strided
from fastloss.kernels.reduce import reduce_terms
from fastloss.kernels.scatter import scatter
from fastloss.kernels.targets import IGNORED, check_labels
from fastloss.kernels.tiles import capability, row_block
from fastloss.plans import CenterPlan


@triton.jit(do_not_specialize=["batch", "classes", "ignore_index"])
def center_kernel(
    x: Strided,
    centers: Strided,
    labels: Strided,
    offsets: tl.tensor,
    target: tl.tensor,
    terms: tl.tensor,
    all_valid: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    check_labels(labels, all_valid, batch, classes, ignore_index)
    rows = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    valid, field = rows < batch, batch.to(tl.int64)
    label = tl.load(labels[0] + rows * labels[1], valid, 0).to(tl.int64)
    live = valid & (label != ignore_index) & (label >= 0) & (label < classes)
    offset = tl.load(at(x, rows, features), live & (features < D), 0.0).to(tl.float32)
    offset -= tl.load(at(centers, label, features), live & (features < D), 0.0).to(tl.float32)
    squares = xp.row_dot(offset, offset)
    tl.store(offsets + rows * D + features, offset, valid & (features < D))
    tl.store(target + rows, tl.where(live, label, IGNORED), valid)
    tl.store(terms + rows, squares * 0.5, valid)
    tl.store(terms + field + rows, squares * 0.0, valid)  # makes an infinite embedding NaN
    tl.store(terms + 2 * field + rows, live.to(tl.float32), valid)
    tl.store(terms + 3 * field + rows, live.to(tl.float32), valid)


def center_forward(plan: CenterPlan, results: list[Tensor], x: Tensor, centers: Tensor, labels: Tensor) -> None:
    loss, offsets, target, divisors = results
    capability(x)
    (batch, features), shape = x.shape, row_block(x.shape[1])
    terms, all_valid = offsets.new_empty((4, batch)), x.new_empty((), dtype=torch.bool)
    if batch:
        center_kernel[shape.grid(batch)](
            *(strided(x), strided(centers), strided(labels), offsets, target, terms, all_valid),
            *(batch, len(centers), plan.ignore_index, features),
            **shape.options,
        )
        torch._assert_async(all_valid, checks.BAD_LABEL)
    reduce_terms(plan.reduction, terms, loss, divisors)


def center_backward(plan: CenterPlan, results: list[Tensor], values: Tensor, target: Tensor, _: Tensor) -> None:
    results[0].zero_()
    if len(target):
        scatter(target.contiguous(), None, values.contiguous(), results[0][:, None])
