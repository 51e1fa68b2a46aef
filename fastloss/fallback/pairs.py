"""A pair loss's forward pass. It leaves each pair's slope in a matrix, as far as the workspace reaches."""

import torch
from torch import Tensor

from fastloss import checks, outputs
from fastloss.checks import Number
from fastloss.fallback import arrays as xp
from fastloss.fallback.anchors import Anchors, blocking
from fastloss.fallback.arrays import Array
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.pair_measure import allocate_vectors, center, normalize
from fastloss.plans import PairPlan, accumulator


def allocate_pair_forward(plan: PairPlan, x: Tensor, refs: Tensor | None, *_: object) -> list[Tensor]:
    count, exact = (x if refs is None else refs).shape[0], accumulator(plan.product)
    sparse = plan.mining == "batch_hard"
    return [
        *outputs.pair_results(plan, x),
        on_huge_pages(xp.empty(x, (blocking(plan, x, count)[1], 2 if sparse else count), exact)),
        xp.empty(x, count + (2 * x.shape[0] if sparse else 0), torch.int64),  # the refs' labels, and the picks
        *allocate_vectors(plan, x, count, exact),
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
    (loss, terms, kinds, divisors, numbers, kept, integers, *vectors), others = results, x if refs is None else refs
    count = others.shape[0]
    integers[:count] = labels if ref_labels is None else ref_labels  # type: ignore[assignment]
    if labels is None:
        checks.label_range(integers[:count], x.shape[0], plan.ignore_index)
    if self_index is not None:
        checks.self_index(xp.given(self_index, torch.int64), count)
    if not (x.shape[0] and count):
        terms[:], kinds[:] = 0.0, 0
        _reduce(plan.reduction, terms, loss, divisors)
        return
    if xp.on_host(x):
        xp.shared(numbers, numpy=True)[:] = [float(value) for value in given]
    else:
        torch.stack([xp.number(value, numbers) for value in given], out=numbers)

    anchors = Anchors(plan, x, labels, self_index, numbers, kept, integers, *vectors)
    normalize(plan, xp.given(others, anchors.exact), anchors.ignored_refs, anchors.refs)
    if plan.measure != "dot":
        center(anchors.refs, anchors.pivot)
    lengths = anchors.refs.lengths.sum()
    for rows in anchors.spans():
        own, block = anchors.vectors(rows), terms[:, rows, None]
        first, block[1], block[2], block[3] = anchors.mine(
            rows, own, kinds[:, rows] if plan.stats else None, anchors.kept_slopes(rows)
        )
        # Mining can hide a NaN, so it is added here.
        block[0] = first + (lengths if plan.mirrored else own.lengths + lengths) * 0.0
    if anchors.ignored is not None:
        xp.fill(terms, anchors.ignored, 0.0)
        xp.fill(kinds, anchors.ignored[: kinds.shape[1]], 0)
    _reduce(plan.reduction, terms, loss, divisors)
    for rows in anchors.spans() if plan.split else ():
        anchors.balance(rows, anchors.kept_slopes(rows), divisors)


def _reduce(reduction: str, terms: Array, loss: Array, divisors: Array) -> None:
    """`terms` is [4, B]: each row's two parts of the loss, then what each part adds to its divisor."""
    sums = xp.sum(terms, 1)[:, 0]
    divisors[:] = xp.maximum(sums[2:], 1.0) if reduction == "mean" else 1.0
    parts = terms if reduction == "none" else sums[:2] / divisors
    loss[...] = parts[0] + parts[1]
