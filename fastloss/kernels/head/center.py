"""Center loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.plans import CenterPlan
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Matrix, Vector, as_matrix, as_vector, at, block
from fastloss.kernels.common.device import check_runnable
from fastloss.kernels.common.labels import check_labels, read_labels
from fastloss.kernels.common.reduce import reduce_terms, store_terms
from fastloss.kernels.common.rows import row_block
from fastloss.kernels.common.scatter import scatter_add
from fastloss.kernels.head.state import IGNORED


@triton.jit(do_not_specialize=["batch", "classes", "ignore_index"])
def center_kernel(
    x: Matrix,
    centers: Matrix,
    labels: Vector,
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
    valid = rows < batch
    label = read_labels(labels, rows, valid)
    live = valid & (label != ignore_index) & (label >= 0) & (label < classes)
    offset = tl.load(at(x, rows, features), live & (features < D), 0.0).to(tl.float32)
    offset -= tl.load(at(centers, label, features), live & (features < D), 0.0).to(tl.float32)
    squares = xp.row_dot(offset, offset)
    tl.store(offsets + rows * D + features, offset, valid & (features < D))
    tl.store(target + rows, tl.where(live, label, IGNORED), valid)
    counted = live.to(tl.float32)
    # The second part makes an infinite embedding NaN.
    store_terms(terms, rows, batch, valid, squares * 0.5, squares * 0.0, counted, counted)


def center_forward(plan: CenterPlan, results: list[Tensor], x: Tensor, centers: Tensor, labels: Tensor) -> None:
    loss, offsets, target, divisors = results
    check_runnable(x, centers)
    batch, shape = x.shape[0], row_block(x.shape[1])
    terms, all_valid = offsets.new_empty((4, batch)), x.new_empty((), dtype=torch.bool)
    if batch:
        center_kernel[shape.grid(batch)](
            x=as_matrix(x),
            centers=as_matrix(centers),
            labels=as_vector(labels),
            offsets=offsets,
            target=target,
            terms=terms,
            all_valid=all_valid,
            batch=batch,
            classes=len(centers),
            ignore_index=plan.ignore_index,
            **shape.options,
        )
        _compat.assert_async(all_valid, checks.BAD_LABEL)
    reduce_terms(plan.reduction, terms, loss, divisors)


def center_backward(plan: CenterPlan, results: list[Tensor], values: Tensor, target: Tensor, _: Tensor) -> None:
    results[0].zero_()
    if len(target):
        scatter_add(target.contiguous(), values=values.contiguous(), out=results[0])
