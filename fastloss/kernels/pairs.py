"""The order in which a pair loss's kernels run.

When all the anchors' similarities or distances fit the workspace, the forward pass keeps them.
Otherwise one buffer serves chunk after chunk, and the backward pass fills it again.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastloss import checks, outputs
from fastloss.checks import Number
from fastloss.kernels.access import padded
from fastloss.kernels.anchors import Anchors, backward_arguments
from fastloss.kernels.chunk import partial_budget
from fastloss.kernels.distances import distances
from fastloss.kernels.factors import LogitGradient
from fastloss.kernels.matrix import matrix
from fastloss.kernels.pair_gradients import pair_gradients
from fastloss.kernels.pooled import STATE_FIELDS, pool, pooled_slopes
from fastloss.kernels.prepare import Check, Vectors, allocate_vectors, prepare, slope_dtype
from fastloss.kernels.pull import pull, split_count
from fastloss.kernels.reduce import reduce_terms
from fastloss.kernels.tiles import capability, precision
from fastloss.kernels.triplets import triplets
from fastloss.plans import PairPlan

Partials = tuple[Tensor, Tensor | None]


def _chunk_rows(plan: PairPlan, x: Tensor, count: int) -> int:
    row_bytes = padded(count) * (4 + slope_dtype(plan).itemsize) + (0 if plan.mirrored else 12 * x.shape[1])
    return max((plan.workspace - 2 * partial_budget(plan.workspace)) // max(row_bytes, 1) // 16, 1) * 16


def allocate_pair_forward(plan: PairPlan, x: Tensor, refs: Tensor | None, *_: object) -> list[Tensor]:
    (batch, features), count = x.shape, (x if refs is None else refs).shape[0]
    kept = batch if plan.keeps and batch <= _chunk_rows(plan, x, count) else 0
    return [
        *outputs.pair_results(plan, x),
        x.new_empty((kept, padded(count)), dtype=torch.float32),
        x.new_empty((STATE_FIELDS, padded(batch)), dtype=torch.float32),
        x.new_empty(count if plan.mining in ("window", "nearest_semihard") else 0, dtype=torch.int64),  # refs by label
        x.new_empty(features, dtype=torch.float32),  # the pivot
        *allocate_vectors(plan, x, count),
        *(() if plan.mirrored else allocate_vectors(plan, x, kept)),
    ]


def _chunks(
    plan: PairPlan,
    x: Tensor,
    labels: Tensor | None,
    self_index: Tensor | None,
    kept: Tensor,
    pivot: Tensor,
    vectors: list[Tensor],
    filled: bool,
) -> Iterator[Anchors]:
    refs, (batch, width) = Vectors(*vectors[:4]), (len(x), kept.shape[1])
    size = len(kept) or min(_chunk_rows(plan, x, len(refs.labels)), batch)
    buffer = kept if len(kept) else kept.new_empty((size, width))
    for first in range(0, batch, size):
        rows, whole = slice(first, min(first + size, batch)), size == batch
        values = buffer if whole else buffer[: rows.stop - first]
        if plan.mirrored:
            own = (
                refs
                if whole
                else Vectors(refs.operand[rows], refs.units[rows], refs.scalars[:, rows], refs.labels[rows])
            )
        else:
            own = Vectors(*vectors[4:]) if len(kept) else allocate_vectors(plan, x, len(values))
        if not (filled and len(kept)):
            if not plan.mirrored:
                prepare(plan, x[rows], None if labels is None else labels[rows], own, pivot, first=first)
            if plan.measure == "dot":
                matrix(own.operand, own.scalars, refs.operand, refs.scalars, values)
            else:
                distances(plan.measure, own, refs, first if plan.mirrored else -1, values)
        yield Anchors(rows, own, refs, self_index, values)


def pair_forward(
    plan: PairPlan,
    results: list[Tensor],
    x: Tensor,
    refs: Tensor | None,
    labels: Tensor | None,
    ref_labels: Tensor | None,
    self_index: Tensor | None,
    *given: Number,
) -> None:
    loss, terms, kinds, divisors, numbers, kept, state, order, pivot, *vectors = results
    capability(x)
    prepared = Vectors(*vectors[:4])
    if not (len(x) and len(prepared.labels)):
        reduce_terms(plan.reduction, terms.zero_(), loss, divisors)
        kinds.zero_()
        return
    check = None if self_index is None else Check(self_index, len(prepared.labels), -1, checks.BAD_SELF_INDEX)
    if labels is None and ref_labels is not None:
        check = Check(ref_labels, len(x), plan.ignore_index, checks.BAD_LABEL)
    source = (x, labels) if refs is None else (refs, ref_labels)
    prepare(plan, *source, prepared, pivot, given=given, numbers=numbers, check=check)
    if len(order):
        torch.sort(prepared.labels, stable=True, out=(torch.empty_like(order), order))
    for anchors in _chunks(plan, x, labels, self_index, kept, pivot, vectors, filled=False):
        if plan.mining == "pooled":
            pool(plan, anchors, numbers, terms, state)
        else:
            triplets(plan, anchors, numbers, order, terms, kinds)
    reduce_terms(plan.reduction, terms, loss, divisors)


def pair_backward(
    plan: PairPlan,
    results: list[Tensor],
    x: Tensor,
    refs: Tensor | None,
    upstream: Tensor,
    labels: Tensor | None,
    self_index: Tensor | None,
    terms: Tensor,
    divisors: Tensor,
    numbers: Tensor,
    kept: Tensor,
    state: Tensor,
    order: Tensor,
    pivot: Tensor,
    *vectors: Tensor,
) -> None:
    (dx, d_refs), prepared = results, Vectors(*vectors[:4])
    if not (len(x) and len(prepared.labels)):
        dx.zero_()
        d_refs.zero_()
        return
    dtype, distance = slope_dtype(plan), plan.measure != "dot"
    arithmetic = "tf32x3" if distance else precision(plan.product)

    def summed(slopes: LogitGradient, rows: int, others: Vectors, into: Partials | None = None) -> Partials:
        """The slopes times the other side's vectors, and for a distance the slopes' own sums."""
        buffers = into
        if buffers is None:
            splits = split_count(x, dtype, plan.workspace, rows, len(others.labels), x.shape[1])
            buffers = terms.new_empty((splits, rows, x.shape[1])), terms.new_empty((splits, rows)) if distance else None
        operand = others.operand if distance else others.units
        pull(slopes, operand, None, None, dtype, buffers[0], into is not None, buffers[1], arithmetic)
        return buffers

    pushed, buffer = None, None
    for anchors in _chunks(plan, x, labels, self_index, kept, pivot, list(vectors), filled=True):
        rows, size = anchors.rows, len(anchors.values)
        buffer = torch.empty_like(anchors.values, dtype=dtype) if buffer is None else buffer[:size]
        backward = backward_arguments(upstream, divisors, buffer)
        if plan.mining == "pooled":
            pooled_slopes(plan, anchors, numbers, state, backward)
        else:
            triplets(plan, anchors, numbers, order, backward=backward)
        both = plan.mirrored and not plan.symmetric and size == len(x)  # then (G + G.T) @ x is one product
        if plan.need_x:
            pulled = summed(LogitGradient(buffer, transposed=both), size, prepared)
            pair_gradients(plan, x[rows], anchors.vectors, *pulled, terms[0, rows], dx[rows])
        if plan.need_refs or (plan.mirrored and not (both or plan.symmetric)):
            slopes = LogitGradient(buffer, direct=False, transposed=True)
            pushed = summed(slopes, len(prepared.labels), anchors.vectors, pushed)
    if pushed is not None:
        out = torch.empty_like(x, dtype=torch.float32) if refs is None else d_refs
        pair_gradients(plan, x if refs is None else refs, prepared, *pushed, None, out)
        if refs is None:
            dx += out
