"""A pair loss's forward pass. It leaves each pair's slope in a matrix, as far as the workspace reaches."""

import torch
from torch import Tensor

from fastloss import checks, outputs, pages
from fastloss.checks import Number
from fastloss.fallback.anchors import Anchors, blocking, rows_of
from fastloss.fallback.loss import reduce_terms
from fastloss.fallback.pair_measure import allocate_vectors, center, find_pivot, normalize
from fastloss.fallback.primitives import as_tensor, on_host
from fastloss.plans import PairPlan, accumulator


def allocate_pair_forward(plan: PairPlan, x: Tensor, refs: Tensor | None, *_: object) -> list[Tensor]:
    count, exact = (x if refs is None else refs).shape[0], accumulator(plan.product)
    sparse = plan.mining == "batch_hard"
    return [
        *outputs.pair_results(plan, x),
        pages.warm(x.new_empty((blocking(plan, x, count)[1], 2 if sparse else count), dtype=exact)),
        x.new_empty((x.shape[0] if sparse else 0, 2), dtype=torch.int64),  # batch-hard's picks
        x.new_empty(count, dtype=torch.int64),  # the refs' labels
        x.new_empty(x.shape[1], dtype=exact),  # the pivot
        *allocate_vectors(plan, x, count),
    ]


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
    loss, terms, kinds, divisors, numbers, _, _, ids, pivot = results[:9]
    ids.copy_(labels if ref_labels is None else ref_labels)  # type: ignore[arg-type]
    if labels is None:
        checks.label_range(ids, x.shape[0], plan.ignore_index)
    if self_index is not None:
        checks.self_index(self_index.long(), ids.shape[0])
    if not (x.shape[0] and ids.shape[0]):
        reduce_terms(plan.reduction, terms.zero_(), loss, divisors)
        kinds.zero_()
        return
    if on_host(x):
        numbers.numpy()[:] = [float(value) for value in given]
    else:
        torch.stack([as_tensor(value, numbers) for value in given], out=numbers)

    anchors = Anchors(plan, x, labels, self_index, results[4:])
    normalize(plan, x if refs is None else refs, anchors.ignored_refs, anchors.refs)
    if plan.measure != "dot":
        find_pivot(plan, anchors.refs.units, anchors.ignored_refs, pivot)
        center(anchors.refs, pivot)
    lengths = anchors.refs.lengths.sum()
    for rows in anchors.spans():
        vectors, counts = anchors.vectors(rows), kinds.new_empty((3, rows.stop - rows.start)) if plan.stats else None
        first, *rest = anchors.mine(rows, vectors, counts, anchors.kept_slopes(rows))
        # Mining can hide a NaN, so it is added here.
        first = torch.add(first, lengths if plan.mirrored else vectors.lengths + lengths, alpha=0.0)
        rows_of(terms.T, rows).copy_(torch.cat([first, *rest], 1))
        if counts is not None:
            kinds[:, rows] = counts
    if anchors.ignored is not None:
        terms.masked_fill_(anchors.ignored, 0.0)
        kinds.masked_fill_(anchors.ignored[: kinds.shape[1]], 0)
    reduce_terms(plan.reduction, terms, loss, divisors)
    for rows in anchors.spans() if plan.split else ():
        anchors.balance(rows, anchors.kept_slopes(rows), divisors)
