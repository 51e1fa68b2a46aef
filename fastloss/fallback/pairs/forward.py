"""A pair loss's forward pass. It leaves each pair's slope in a matrix, as far as the workspace reaches."""

import torch
from torch import Tensor

from fastloss.core import checks, outputs
from fastloss.core.checks import Number
from fastloss.core.plans import PairPlan
from fastloss.fallback.common import as_tensor
from fastloss.fallback.pairs.blocks import AnchorBlocks, allocate_kept
from fastloss.fallback.pairs.operands import allocate_operands, move_to_origin, normalize


def allocate_pair_forward(plan: PairPlan, x: Tensor, refs: Tensor | None, *_: object) -> list[Tensor]:
    refs = x if refs is None else refs
    return [*outputs.pair_results(plan, x), *allocate_kept(plan, x, refs.shape[0]), *allocate_operands(plan, refs)]


def pair_forward(
    plan: PairPlan,
    results: list[Tensor],
    x: Tensor,
    refs: Tensor | None,
    labels: Tensor | None,
    ref_labels: Tensor | None,
    self_index: Tensor | None,
    table: Tensor | None,
    *options: Number,
) -> None:
    (loss, terms, kinds, divisors, numbers, *saved), refs = results, x if refs is None else refs
    torch.stack([as_tensor(option, numbers) for option in options], out=numbers)
    blocks = AnchorBlocks(plan, x, labels=labels, self_index=self_index, numbers=numbers, table=table, saved=saved)
    blocks.kept.ref_labels[:] = labels if ref_labels is None else ref_labels  # type: ignore[assignment]
    if labels is None:
        checks.label_range(blocks.kept.ref_labels, len(x), plan.ignore_index)
    if self_index is not None:
        checks.self_index(self_index.long(), len(refs))
    if not (len(x) and len(refs)):
        kinds.zero_()
        _reduce(plan.reduction, terms.zero_(), loss=loss, divisors=divisors)
        return

    normalize(plan, refs, blocks.ignored_refs, out=blocks.refs)
    if plan.measure != "dot":
        move_to_origin(blocks.refs, blocks.origin)
    nan_in_refs = blocks.refs.divisors.sum() * 0.0
    for rows in blocks.spans():
        anchors, slopes, own_kinds = blocks.operands(rows), blocks.kept_slopes(rows), kinds[:, rows]
        first, *rest = blocks.mine(
            rows, anchors, near=blocks.near_pairs(rows), slopes=slopes, kinds=own_kinds if plan.stats else None
        )
        first = first + (anchors.divisors * 0.0 + nan_in_refs)  # mining can hide a NaN
        for term, value in zip(terms[:, rows, None], (first, *rest), strict=True):
            term[:] = value
    if (ignored := blocks.ignored()) is not None:
        terms.masked_fill_(ignored, 0.0)
        kinds.masked_fill_(ignored[: kinds.shape[1]], 0)
    _reduce(plan.reduction, terms, loss=loss, divisors=divisors)
    for rows in blocks.spans():
        blocks.share_divisor(rows, blocks.kept_slopes(rows), divisors)


def _reduce(reduction: str, terms: Tensor, *, loss: Tensor, divisors: Tensor) -> None:
    """`terms` is [4, B]: each anchor's two parts of the loss, then what each part adds to its divisor."""
    parts, counts = terms.chunk(2)
    divisors[:] = counts.sum(1).clamp_(min=1.0) if reduction == "mean" else 1.0
    loss.copy_(parts.sum(0) if reduction == "none" else (parts.sum(1) / divisors).sum())
