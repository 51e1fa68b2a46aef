"""A pair loss's buffers, and how they are fitted into the workspace.

When all the anchors' scores fit, the forward pass keeps them. Otherwise one buffer serves chunk after chunk, and the
backward pass fills it again.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core.plans import PairPlan
from fastloss.kernels.common.arguments import padded
from fastloss.kernels.gemm.matrix import multiply_into_matrix
from fastloss.kernels.gemm.operands import Precision
from fastloss.kernels.gemm.partials import partials_budget
from fastloss.kernels.pairs.anchors import AnchorChunk
from fastloss.kernels.pairs.distances import measure_distances
from fastloss.kernels.pairs.operands import Embeddings, allocate_embeddings, choose_precision, prepare_embeddings
from fastloss.kernels.pairs.pools import STATE_FIELDS


class KeptPairs(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    scores: Tensor  # [B, padded refs], or with no rows
    state: Tensor  # of the pools
    order: Tensor  # the refs by label, for mining that goes through each anchor's positives
    pivot: Tensor  # [D]; distances are measured from it, so that a common offset costs no digits
    refs: Embeddings
    anchors: Embeddings  # with no rows if the scores have none


def _chunk_rows(plan: PairPlan, precision: Precision, x: Tensor, count: int) -> int:
    # The scores, their slopes and the slopes' operand.
    pair_bytes = 4 + (2 + 2 if precision.backward == torch.bfloat16 else 4 + (4 if precision.split else 2))
    row_bytes = padded(count) * pair_bytes + (0 if plan.mirrored else 16 * padded(x.shape[1]))
    return max((plan.workspace - partials_budget(plan.workspace)) // max(row_bytes, 1) // 16, 1) * 16


def allocate_kept(plan: PairPlan, x: Tensor, count: int) -> list[Tensor]:
    (batch, features), precision = x.shape, choose_precision(plan)
    rows = batch if plan.keeps and batch <= _chunk_rows(plan, precision, x, count) else 0
    return [
        x.new_empty((rows, padded(count)), dtype=torch.float32),
        x.new_empty((STATE_FIELDS, batch), dtype=torch.float32),
        x.new_empty(count if plan.mining in ("window", "nearest_semihard") else 0, dtype=torch.int64),
        x.new_empty(features, dtype=torch.float32),
        *allocate_embeddings(plan, precision, x, count),
        *(() if plan.mirrored else allocate_embeddings(plan, precision, x, rows)),
    ]


def unpack(saved: Sequence[Tensor]) -> KeptPairs:
    (scores, state, order, pivot, *sides), fields = saved, len(Embeddings._fields)
    return KeptPairs(
        scores, state, order, pivot, refs=Embeddings(*sides[:fields]), anchors=Embeddings(*sides[-fields:])
    )


def scored_chunks(
    plan: PairPlan, kept: KeptPairs, x: Tensor, *, labels: Tensor | None, self_index: Tensor | None, first_pass: bool
) -> Iterator[AnchorChunk]:
    batch, refs, keeps = x.shape[0], kept.refs, kept.scores.shape[0] > 0
    size = batch if keeps else min(_chunk_rows(plan, refs.precision, x, refs.labels.shape[0]), batch)
    buffer = kept.scores if keeps else kept.scores.new_empty((size, kept.scores.shape[1]))
    for first in range(0, batch, size):
        rows, whole = slice(first, min(first + size, batch)), size == batch
        scores = buffer if whole else buffer[: rows.stop - first]
        if plan.mirrored:
            anchors = refs if whole else refs.part(rows)
        else:
            anchors = kept.anchors if keeps else allocate_embeddings(plan, refs.precision, x, scores.shape[0])
        if first_pass or not keeps:
            if not plan.mirrored:
                own_labels = None if labels is None else labels[rows]
                prepare_embeddings(plan, x[rows], own_labels, anchors, kept.pivot, first=first)
            if plan.measure == "dot":
                multiply_into_matrix(
                    anchors.operand, refs.operand, scores, row_factors=anchors.factors, column_factors=refs.factors
                )
            else:
                measure_distances(anchors, refs, scores, measure=plan.measure, diagonal=first if plan.mirrored else -1)
        yield AnchorChunk(rows, batch, anchors, refs, self_index, scores)
