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


def allocate_head_forward(
    plan: HeadPlan, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None, *_: object
) -> list[Tensor]:
    batch, centers, exact = x.shape[0], outputs.sub_centers(weight), accumulator(plan.product)
    tiling, norms = plan_tiles(plan, x, weight, classes), outputs.class_count(weight, classes) * centers
    rows, predicted, matrix = outputs.head_results(plan, x, weight)
    places = x.new_empty((len(Places._fields), batch), dtype=torch.int64)
    state = x.new_empty((len(RowState._fields), batch), dtype=exact)
    kept = KeptTiles(
        inverse_norms=x.new_empty((norms if plan.normalize_weight else 0, 1), dtype=exact),
        exponentials=on_huge_pages(x.new_empty((tiling.kept * centers, batch), dtype=tiling.backward)),
        offsets=x.new_empty(((tiling.kept + tiling.size - 1) // tiling.size, batch), dtype=exact),
        numbers=x.new_empty((plan.table_rows, batch), dtype=exact),
    )
    return [rows, predicted, on_huge_pages(matrix), places, state, *kept]


def head_forward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    labels: Tensor | None,
    scale: Number,
    table: Tensor | None,
) -> None:
    rows, predicted, matrix, place_table, state, *kept = results
    if not len(x):
        return
    places = Places._make(place_table)
    find_targets(plan, labels, len(weight), out=places.row)
    batch = Batch(plan, x, places, RowState._make(state))
    batch.forward(weight, bias=bias, classes=classes, scale=scale, rows=rows)
    others = OtherClasses(batch, weight, bias=bias, classes=classes, kept=KeptTiles._make(kept))
    if table is not None:
        others.kept.numbers[:] = table
    if plan.matrix:
        others.fill_matrix(matrix)
    else:
        others.fill_statistics(rows, predicted)
