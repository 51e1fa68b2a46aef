"""The order in which a head's kernels run."""

import torch
from torch import Tensor

from fastloss import checks, outputs
from fastloss.checks import Number
from fastloss.kernels import chunk as chunking
from fastloss.kernels.access import padded
from fastloss.kernels.chunk import Buffers, Chunk
from fastloss.kernels.factors import from_exponentials, from_matrix
from fastloss.kernels.matrix import matrix
from fastloss.kernels.merge import merge
from fastloss.kernels.pull import pull, split_count
from fastloss.kernels.push import push
from fastloss.kernels.row_gradients import row_gradients
from fastloss.kernels.scatter import scatter
from fastloss.kernels.stage import stage
from fastloss.kernels.sweep import sweep
from fastloss.kernels.targets import ROW_FACTOR, STATE_FIELDS, targets
from fastloss.kernels.tiles import capability
from fastloss.outputs import class_count, with_centers
from fastloss.plans import BIAS, COUNT, FIELDS, HeadPlan


def allocate_head_forward(
    plan: HeadPlan, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None, *_: object
) -> list[Tensor]:
    columns = padded(x.shape[0])
    return [
        *outputs.head_results(plan, x, weight),
        x.new_empty(x.shape, dtype=plan.product),  # the operand
        x.new_empty((2, columns), dtype=torch.int64),  # each row's target and its sub-center
        x.new_empty((STATE_FIELDS, columns), dtype=torch.float32),
        *chunking.allocate(plan, x, weight, chunking.kept_width(plan, x, weight, classes), for_backward=True),
    ]


def _stage(plan: HeadPlan, chunk: Chunk) -> None:
    factors, lengths = chunk.buffers.norms
    for k, plane in enumerate(chunk.weight.unbind(1)):
        copy = None if chunk.copy is None else chunk.copy[:, k]
        stage(plane, chunk.classes, copy, factors[k], lengths[k], plan.normalize_weight)


def _stage_and_sweep(
    plan: HeadPlan, operand: Tensor, state: Tensor, target: Tensor, chunk: Chunk, bias: Tensor | None
) -> Tensor:
    fused = chunking.stages_in_sweep(plan, operand, chunk.weight.shape[1])
    if not fused:
        _stage(plan, chunk)
    return sweep(plan, operand, state, target, chunk, bias, fused)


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
    stats, predicted, logits, operand, places, state, *kept = results
    capability(x)  # a clear error before the first launch, if there is neither a GPU nor the interpreter
    if not len(x):
        return
    all_valid, count = x.new_empty((), dtype=torch.bool), class_count(weight, classes)
    targets(plan, x, with_centers(weight), bias, labels, scale, count, operand, places, state, stats, all_valid)
    if labels is not None:
        torch._assert_async(all_valid, checks.BAD_LABEL)
    if plan.smooth and classes is not None:
        stats[COUNT] = (classes >= 0).sum()
    for chunk in chunking.chunks(plan, x, weight, classes, Buffers(*kept), for_backward=False):
        if plan.matrix:
            _stage(plan, chunk)
            out = logits[:, chunk.first : chunk.first + chunk.size]
            matrix(operand, state[ROW_FACTOR.value], chunk.operand[0][:, 0], chunk.buffers.norms, out)
        else:
            tables = _stage_and_sweep(plan, operand, state, places, chunk, bias)
            merge(plan, chunk, tables, places, state, stats, predicted)


def head_backward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    d_rows: Tensor | None,
    d_matrix: Tensor | None,
    operand: Tensor,
    places: Tensor,
    state: Tensor,
    *kept: Tensor,
) -> None:
    dx, d_weight, d_bias, d_scale = results
    (batch, features), weight = x.shape, with_centers(weight)
    scattered = classes is not None and not plan.compact
    for gradient, needed in ((d_weight, plan.need_weight), (d_bias, plan.need_bias)):
        if needed and (scattered or not batch):
            gradient.zero_()
    if not batch:
        return
    upstream = state.new_zeros((FIELDS, batch)) if d_rows is None else d_rows.contiguous()
    d_planes = with_centers(d_weight) if plan.need_weight else None
    splits = split_count(x, plan.product, plan.workspace, batch, class_count(weight, classes), features)
    partials = state.new_empty((splits if plan.need_x else 0, batch, features))

    for chunk in chunking.chunks(plan, x, weight, classes, Buffers(*kept), for_backward=True):
        span = slice(chunk.first, chunk.first + chunk.size)
        if d_matrix is not None and plan.matrix:
            _stage(plan, chunk)
            gradients = [from_matrix(plan, d_matrix[:, span], state)]
        else:
            if chunk.buffers.norms is not kept[-1]:
                _stage_and_sweep(plan, operand, state, places, chunk, bias)
            gradients = from_exponentials(plan, chunk, state, upstream)
        staged, listed = chunk.operand
        own = slice(None) if scattered else span
        for k, logit_gradient in enumerate(gradients):
            norms = chunk.buffers.norms[:, k]
            if plan.need_x:
                factors = norms if plan.normalize_weight else None
                pull(logit_gradient, staged[:, k], listed, factors, plan.product, partials, chunk.first + k > 0)
            if plan.need_weight or plan.need_bias:
                push(
                    *(logit_gradient, operand, state[ROW_FACTOR.value], staged[:, k], listed, norms),
                    normalize=plan.normalize_weight,
                    d_weight=None if d_planes is None else d_planes[own, k],
                    d_bias=d_bias[own] if plan.need_bias else None,
                    out_classes=chunk.classes if scattered else None,
                )

    d_target = row_gradients(plan, x, weight, places, state, upstream, partials, dx, d_scale)
    if d_rows is not None and (plan.need_weight or plan.need_bias):
        rows, centers = places[:, :batch]
        if classes is not None and plan.compact:
            rows = torch.where(rows < 0, rows, torch.searchsorted(classes, rows))
        scatter(rows, centers, d_target, d_planes, *((upstream[BIAS], d_bias) if plan.need_bias else ()))
