"""A head's forward pass: the targets on their own, then the other classes tile by tile."""

import torch
from torch import Tensor

from fastloss.core import outputs
from fastloss.core.checks import Number
from fastloss.core.plans import HeadPlan, accumulator
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.head.lse import KeptTiles, OtherClasses
from fastloss.fallback.head.targets import Batch, Places, RowState, find_targets
from fastloss.fallback.head.tiles import plan_tiles


def _allocate_targets(plan: HeadPlan, x: Tensor) -> list[Tensor]:
    """The places and the state."""
    return [
        x.new_empty((len(Places._fields), x.shape[0]), dtype=torch.int64),
        x.new_empty((len(RowState._fields), x.shape[0]), dtype=accumulator(plan.product)),
    ]


def _batch(plan: HeadPlan, x: Tensor, weight: Tensor, labels: Tensor | None, *, places: Tensor, state: Tensor) -> Batch:
    found = Places._make(places)
    find_targets(plan, labels, len(weight), out=found.row)
    return Batch(plan, x, found, RowState._make(state))


def head_targets(plan: HeadPlan, results: list[Tensor], x: Tensor, weight: Tensor, labels: Tensor) -> None:
    places, state = _allocate_targets(plan, x)
    batch = _batch(plan, x, weight, labels, places=places, state=state)
    batch.forward(weight, bias=None, classes=None, scale=1.0, rows=results[0])


def allocate_head_forward(
    plan: HeadPlan, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None, *_: object
) -> list[Tensor]:
    batch, centers, exact = x.shape[0], outputs.sub_centers(weight), accumulator(plan.product)
    tiling, count = plan_tiles(plan, x, weight, classes), outputs.class_count(weight, classes)
    rows, predicted, matrix = outputs.head_results(plan, x, weight)
    kept = KeptTiles(
        inverse_norms=x.new_empty((count * centers if plan.normalize_weight else 0, 1), dtype=exact),
        exponentials=on_huge_pages(x.new_empty((tiling.kept * centers, batch), dtype=tiling.backward)),
        offsets=x.new_empty(((tiling.kept + tiling.size - 1) // tiling.size, batch), dtype=exact),
        numbers=x.new_empty((plan.table_rows, batch), dtype=exact),
        hard=x.new_empty((plan.hard_k, batch), dtype=torch.int64),
        class_weights=x.new_empty(count if plan.weighted else 0, dtype=exact),
    )
    return [rows, predicted, on_huge_pages(matrix), *_allocate_targets(plan, x), *kept]


def head_forward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    labels: Tensor | None,
    scale: Number,
    hard: Tensor | None,
    class_weights: Tensor | None,
    *numbers: Number,
) -> None:
    rows, predicted, matrix, places, state, *kept = results
    if not len(x):
        return
    batch = _batch(plan, x, weight, labels, places=places, state=state)
    batch.forward(weight, bias=bias, classes=classes, scale=scale, rows=rows)
    others = OtherClasses(batch, weight, bias=bias, classes=classes, kept=KeptTiles._make(kept))
    for row, number in zip(others.kept.numbers, numbers, strict=True):
        row[:] = number
    for copy, given in ((others.kept.hard, hard), (others.kept.class_weights, class_weights)):
        if given is not None:
            copy.copy_(given)
    if plan.matrix:
        others.fill_matrix(matrix)
    else:
        others.fill_statistics(rows, predicted)
