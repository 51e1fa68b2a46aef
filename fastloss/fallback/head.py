"""A head's forward and backward passes: the targets on their own, the other classes tile by tile."""

import torch
from torch import Tensor

from fastloss import outputs
from fastloss.checks import Number
from fastloss.fallback import arrays as xp
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.head_gradients import tile_gradients
from fastloss.fallback.head_sweep import Saved, Sweep
from fastloss.fallback.head_targets import STATE_FIELDS, Batch, find_targets
from fastloss.fallback.head_tiles import tiling
from fastloss.fallback.primitives import gradient_dtype, without
from fastloss.outputs import class_count, sub_centers
from fastloss.plans import FIELDS, HeadPlan, accumulator


def allocate_head_forward(
    plan: HeadPlan, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None, *_: object
) -> list[Tensor]:
    batch, centers, exact = x.shape[0], sub_centers(weight), accumulator(plan.product)
    size, kept = tiling(plan, x, weight, classes)
    rows, predicted, matrix = outputs.head_results(plan, x, weight)
    return [
        rows,
        predicted,
        on_huge_pages(matrix),
        xp.empty(x, (3, batch), torch.int64),
        xp.empty(x, (STATE_FIELDS, batch), exact),
        xp.empty(x, (class_count(weight, classes) * centers if plan.normalize_weight else 0, 1), exact),
        on_huge_pages(xp.empty(x, (kept * centers, batch), gradient_dtype(plan.product, x))),
        xp.empty(x, ((kept + size - 1) // size, batch), exact),
    ]


def allocate_head_backward(plan: HeadPlan, *tensors: Tensor) -> list[Tensor]:
    return [on_huge_pages(gradient) for gradient in outputs.allocate_head_backward(plan, *tensors)]


def head_forward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    labels: Tensor | None,
    scale: Number,
) -> None:
    rows, predicted, matrix, places, state, *saved = results
    numpy = False
    rows, places, state = xp.shared(rows, numpy), xp.shared(places, numpy), xp.shared(state, numpy)
    find_targets(plan, labels, weight.shape[0], places)
    batch = Batch(plan, x, places, state)
    batch.describe(weight, bias, classes, scale, rows)
    if not x.shape[0]:
        return
    sweep = Sweep(batch, weight, bias, classes, tiling(plan, x, weight, classes)[0], Saved(*saved))
    if plan.matrix:
        sweep.fill_matrix(matrix)
    else:
        sweep.forward(rows, predicted)


def head_backward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    d_rows: Tensor | None,
    d_matrix: Tensor | None,
    places: Tensor,
    state: Tensor,
    *saved: Tensor,
) -> None:
    numpy = False
    batch = Batch(plan, x, xp.shared(places, numpy), xp.shared(state, numpy))
    # With every row ignored the loss is 0, and a weight that is not finite must not reach the gradients.
    idle = False if batch.ignored is None else batch.ignored.all()
    if not x.shape[0] or (xp.on_host(x) and idle):
        for gradient in results:
            gradient[...] = 0.0
        return
    if d_rows is None:
        d_rows = xp.zeros_like(xp.empty(state, (FIELDS, x.shape[0])))
    upstream = without(xp.given(d_rows, batch.exact, numpy).T, batch.ignored)
    sweep = Sweep(batch, weight, bias, classes, tiling(plan, x, weight, classes)[0], Saved(*saved))
    pulled = tile_gradients(sweep, upstream, d_matrix, *results[1:3])
    batch.add_gradients(weight, upstream, xp.shared(pulled, numpy), results)
    for gradient in () if xp.on_host(x) else results[1:3]:
        xp.fill(gradient, idle, 0.0)
