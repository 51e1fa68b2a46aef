"""The order in which a head's backward kernels run."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastloss.core.plans import BIAS, FIELDS, OTHERS, TOTAL, HeadPlan, RowUpdate
from fastloss.kernels.common.scatter import scatter_add, sum_repeats
from fastloss.kernels.gemm.partials import allocate_partials, multiply_into_partials
from fastloss.kernels.head import buffers
from fastloss.kernels.head.buffers import ClassOperands, Inputs, Kept
from fastloss.kernels.head.dbias import sum_dbias
from fastloss.kernels.head.dw import multiply_dw
from fastloss.kernels.head.dw_update import update_chunk
from fastloss.kernels.head.dx import finish_rows
from fastloss.kernels.head.gradient import RowWeights, row_peaks, store_given_gradient, weigh_x
from fastloss.kernels.head.lse import Smoothing, multiply_logits
from fastloss.kernels.head.state import CENTER, INVERSE_SUM, SLOT, STEEPEST, TARGET
from fastloss.kernels.head.weights import Chunk, prepared_chunks


def _row_weights(
    plan: HeadPlan, inputs: Inputs, kept: Kept, upstream: Tensor, d_matrix: Tensor | None
) -> tuple[RowWeights, Smoothing | None]:
    slopes, inverse_sums = upstream[OTHERS], kept.state[INVERSE_SUM.value]
    if d_matrix is not None:
        return RowWeights(row_peaks(d_matrix, kept.exponentials.dtype), inverse_sums, shifts=None), None
    shifts = upstream[TOTAL] if plan.smooth else None
    if shifts is None or buffers.smooths_in_rank_one(plan, inputs.centers):
        return RowWeights(slopes, inverse_sums, shifts), None
    peaks = (slopes.abs() + shifts.abs()).clamp_(min=1e-30)
    if plan.formula is not None:
        peaks *= kept.state[STEEPEST.value]
    smoothing = Smoothing(factors=slopes / peaks * inverse_sums, shifts=shifts / peaks)
    return RowWeights(peaks, torch.ones_like(peaks), shifts=None), smoothing


def _gradient_chunks(
    plan: HeadPlan,
    inputs: Inputs,
    kept: Kept,
    operands: ClassOperands | None,
    *,
    weights: RowWeights,
    smoothing: Smoothing | None,
    d_matrix: Tensor | None,
) -> Iterator[tuple[Chunk, Tensor]]:
    """Each chunk of classes, with its operand of the logits' gradient."""
    precision, scratch = buffers.kept_precision(kept), None
    whole = operands and [Chunk(0, inputs.count, inputs.classes, operands)]
    for chunk in whole or prepared_chunks(plan, inputs, precision):
        if kept.exponentials.shape[1]:
            yield chunk, chunk.rows_of(kept.exponentials, inputs.centers, dim=1)
            continue
        rows = chunk.count * inputs.centers
        scratch = (
            precision.operand(inputs.x, rows, len(inputs.x), forward=False) if scratch is None else scratch[:, :rows]
        )
        if d_matrix is None:
            multiply_logits(plan, inputs, kept, chunk, exponentials=scratch, smoothing=smoothing)
        else:
            store_given_gradient(chunk.rows_of(d_matrix, dim=1), weights.slopes, scratch)
        yield chunk, scratch


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)


def head_backward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    d_rows: Tensor | None,
    d_matrix: Tensor | None,
    *saved: Tensor,
) -> None:
    (dx, d_weight, d_bias, d_scale), batch = results, x.shape[0]
    scattered = classes is not None and not plan.compact
    for result, needed in ((d_weight, plan.need_weight), (d_bias, plan.need_bias)):
        if needed and (scattered or not batch):
            result.zero_()
    if not batch:
        return
    inputs, (kept, operands) = Inputs.of(x, weight, bias, classes), buffers.unpack(saved)
    upstream = kept.state.new_zeros((FIELDS, batch)) if d_rows is None else d_rows.contiguous()
    d_matrix = d_matrix if plan.matrix else None
    weights, smoothing = _row_weights(plan, inputs, kept, upstream, d_matrix)
    weighted = weigh_x(x, kept, weights) if plan.need_weight else None

    partials = class_sum = None
    for chunk, gradient in _gradient_chunks(
        plan, inputs, kept, operands, weights=weights, smoothing=smoothing, d_matrix=d_matrix
    ):
        if plan.need_x:
            operand = chunk.backward_operand
            factor = chunk.operands.factor if operand.dtype == torch.float16 else None
            own = (
                allocate_partials(operand, rows=batch, workspace=plan.workspace)
                if partials is None
                else torch.empty_like(partials)
            )
            multiply_into_partials(gradient, operand, own, left_transposed=True, factor=factor)
            partials = _add(partials, own)
            if weights.shifts is not None:
                class_sum = _add(
                    class_sum, operand.sum((0, 1), dtype=torch.float32) * (1 if factor is None else factor)
                )
        ids = chunk.classes if scattered else None
        if weighted is not None:
            out = d_weight if scattered else chunk.rows_of(d_weight)
            multiply_dw(gradient, weighted, chunk, out, normalize=plan.normalize_weight, classes=ids)
        if plan.need_bias:
            sum_dbias(gradient, weights, d_bias if scattered else chunk.rows_of(d_bias), classes=ids)

    d_target = finish_rows(
        plan,
        inputs,
        kept,
        upstream=upstream,
        weights=weights,
        partials=partials,
        class_sum=class_sum,
        dx=dx,
        d_scale=d_scale,
    )
    if d_rows is not None and (plan.need_weight or plan.need_bias):
        bias_terms = None
        if plan.need_bias:
            bias_terms = upstream[BIAS] if weights.shifts is None else upstream[BIAS] - weights.shifts
        scatter_add(
            kept.places[(SLOT if plan.compact else TARGET).value],
            values=d_target,
            out=d_weight if plan.need_weight else None,
            centers=kept.places[CENTER.value] if inputs.centers > 1 else None,
            bias_values=bias_terms,
            bias_out=d_bias if plan.need_bias else None,
        )


def head_update(
    plan: HeadPlan,
    update: RowUpdate,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    d_rows: Tensor,
    *saved: Tensor,
) -> None:
    """Step the classes in use by the gradient that `head_backward` would give them. The plan needs no other."""
    inputs, (kept, operands) = Inputs.of(x, weight, bias, classes), buffers.unpack(saved)
    weights, smoothing = _row_weights(plan, inputs, kept, d_rows, None)
    weighted = weigh_x(x, kept, weights)
    d_target = finish_rows(plan, inputs, kept, upstream=d_rows, weights=weights)
    assert d_target is not None
    rows = kept.places[SLOT.value]
    if inputs.centers > 1:  # a negative slot stays so
        rows = kept.places[CENTER.value].add(rows, alpha=inputs.centers)
    targets = sum_repeats(rows, d_target, count=inputs.count * inputs.centers)
    for chunk, gradient in _gradient_chunks(
        plan, inputs, kept, operands, weights=weights, smoothing=smoothing, d_matrix=None
    ):
        update_chunk(plan, update, chunk, gradient=gradient, weighted=weighted, targets=targets)
