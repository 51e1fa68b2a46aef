"""Queries against a gallery, a tile at a time, where only a few scores of each tile matter.

A back end has three routines for this.

- `search_operand` prepares rows for its product.
- `segment_scores` gives a tile as [rows, segments, width], and each segment's maximum. The scores of a segment
  whose maximum is not above its row's floor may be left unwritten.
- `sift` takes [N, 2] ascending windows, each from a low cosine up to but not including a high one. It counts the
  cosines above each window, and lists those within any. With [rows, 2] `spans`, a row has only those columns.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastloss import _compat, settings
from fastloss.core.outputs import class_count, sub_centers
from fastloss.core.plans import SEGMENT, SearchPlan, accumulator
from fastloss.fallback.common import on_host
from fastloss.ops.operators import backend_module

Advance = Callable[[int], object]  # is told how many more scores are done


@contextmanager
def searching(x: Tensor, name: str, scores: int, progress: bool) -> Iterator[Advance]:
    """Without gradients or autocast, on the device of `x`, and with a bar once the work has taken two seconds."""
    from tqdm import tqdm  # slow to import

    with (
        torch.no_grad(),
        torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False),
        torch.cuda.device_of(x),
        tqdm(desc=name, total=scores, unit=" scores", unit_scale=True, delay=2, disable=not progress) as bar,
    ):
        yield bar.update


def plan_search(x: Tensor, gallery: Tensor, *, k: int, normalize: bool = True, half: bool = False) -> SearchPlan:
    """Tiles in which each row keeps `k` scores. They take three quarters of the workspace.

    `half` lets the kernels round the operands to float16.
    """
    product = accumulator(torch.promote_types(x.dtype, gallery.dtype))
    if half or x.itemsize == gallery.itemsize == 2:
        product = torch.float16
    backend = settings.backend_for(x, product)
    host, room = backend == "torch" and on_host(x), settings.workspace_limit(gallery) // accumulator(product).itemsize
    # On CPU a tile stays within the cache. Elsewhere it is wide, so that its rows are merged seldom.
    elements, columns = (2**21, max(2**11, 8 * k)) if host else (2**27, 2**17)
    columns = _even_share(gallery.shape[:-1].numel(), min(columns, room // 4 // (4 * x.shape[1])), SEGMENT)
    row_room = columns + 8 * min(columns, k * SEGMENT) + 24 * k  # its scores, the candidates' and the merge's
    rows = _even_share(len(x), min(max(elements // columns, 256), room // 2 // row_room), 16)
    return SearchPlan(backend=backend, product=product, normalize=normalize, on_host=host, rows=rows, columns=columns)


def _even_share(count: int, most: int, multiple: int) -> int:
    """The length of each of the fewest equal parts."""
    units = max(math.ceil(count / multiple), 1)
    return math.ceil(units / math.ceil(units / max(most // multiple, 1))) * multiple


def best_scores(
    x: Tensor,
    weight: Tensor,
    k: int,
    *,
    normalize: bool = True,
    bias: Tensor | None = None,
    classes: Tensor | None = None,
    half: bool = False,
    advance: Advance,
) -> tuple[Tensor, Tensor]:
    """Each row's `k` best scores, descending, and their rows of `weight`. Ties go to the lower id, and NaN is best.

    With `classes`, which ascend and end in -1s, the ids are places in that list. Where it runs out they are -1.
    """
    centers = sub_centers(weight)
    kept = (k - 1) * centers + 1  # so many sub-centers belong to at least k classes
    plan = plan_search(x, weight, k=kept, normalize=normalize, half=half)
    values = x.new_full((len(x), kept), -torch.inf, dtype=accumulator(plan.product))
    ids = torch.full_like(values, -1, dtype=torch.int64)
    if not len(x):
        return values[:, :k], ids[:, :k]
    backend = backend_module(plan.backend)
    queries = backend.search_operand(plan, x, left=True)
    if classes is not None:
        bias = torch.where(classes < 0, -torch.inf, 0.0 if bias is None else bias[classes])
        bias = bias[:, None].expand(-1, centers).flatten()
    for first in range(0, class_count(weight, classes) * centers, plan.columns):
        gallery = backend.search_operand(plan, _flat_rows(weight, classes, first, plan.columns), left=False)
        biases = None if bias is None else bias[first : first + plan.columns]
        for start in range(0, len(x), plan.rows):
            rows = slice(start, start + plan.rows)
            floors = values[rows, -1].contiguous()
            tile = backend.segment_scores(plan, queries.part(rows), gallery, bias=biases, floors=floors)
            _merge(plan, *tile, first=first, values=values[rows], ids=ids[rows])
            del tile
            advance(len(floors) * gallery.count)
    if centers > 1:
        ids //= centers
        places = _first_of_each(ids)[:, :k]
        repeats, places = places >= kept, places % kept
        values, ids = (
            values.gather(1, places).masked_fill_(repeats, -torch.inf),
            ids.gather(1, places).masked_fill_(repeats, -1),
        )
    return values.masked_fill_(values == torch.inf, torch.nan), ids


@torch.library.custom_op("fastloss::nearest_classes", mutates_args=())
def nearest_classes(
    x: Tensor, weight: Tensor, classes: Tensor | None, k: int, product: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`best_scores` as one operator of a loss that multiplies in `product`."""
    with _compat.without_autocast(), torch.cuda.device_of(x):
        values, ids = best_scores(x, weight, k, classes=classes, half=product.itemsize == 2, advance=lambda _: None)
    return values.contiguous(), ids.contiguous()


@nearest_classes.register_fake
def _(x: Tensor, weight: Tensor, classes: Tensor | None, k: int, product: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], k), dtype=accumulator(product)), x.new_empty((x.shape[0], k), dtype=torch.int64)


def _flat_rows(weight: Tensor, classes: Tensor | None, first: int, count: int) -> Tensor:
    """`weight.flatten(0, -2)[first : first + count]`, which would copy the whole of some layouts."""
    centers = sub_centers(weight)
    span = slice(first // centers, (first + count) // centers + 1)
    # Padding repeats the first class, so that a NaN in a class that is not in use stays out.
    rows = weight[span] if classes is None else weight[classes[span].where(classes[span] >= 0, classes[0])]
    return rows.flatten(0, -2)[first % centers :][:count]


def _merge(plan: SearchPlan, scores: Tensor, maxima: Tensor, *, first: int, values: Tensor, ids: Tensor) -> None:
    """Fold a tile into its rows' best so far. A row's k best scores lie in its k best segments."""
    (_, segments, width), k = scores.shape, values.shape[1]
    maxima = _nan_first(maxima)
    live, rows, wanted = maxima > values[:, -1:], torch.arange(len(values), device=ids.device), min(k, segments)
    if plan.on_host:  # after the first tiles, few rows have a new score among their best
        counts = live.sum(1)
        rows, wanted = counts.nonzero()[:, 0], min(k, int(counts.max()))
        if not wanted:
            return
    chosen = _best_places(maxima[rows], wanted).sort(1).values
    candidates = _nan_first(scores[rows[:, None], chosen])
    candidates = candidates.masked_fill_(~live[rows[:, None], chosen, None], -torch.inf).flatten(1)
    places = _best_places(candidates, min(k, wanted * width))
    new_ids = first + chosen.gather(1, places // width) * width + places % width
    merged, order = torch.cat([values[rows], candidates.gather(1, places)], 1).sort(dim=1, descending=True, stable=True)
    values[rows], ids[rows] = merged[:, :k], torch.cat([ids[rows], new_ids], 1).gather(1, order[:, :k])


def _nan_first(scores: Tensor) -> Tensor:
    return scores.nan_to_num_(torch.inf, torch.inf, -torch.inf)


def _best_places(scores: Tensor, k: int) -> Tensor:
    """Of each row's k best, with equal scores in the order of their places. `torch.topk` breaks ties in any way."""
    count = scores.shape[1]
    cut = scores.topk(k, sorted=False).values.amin(1, keepdim=True)
    earliness = torch.arange(count, 0, -1, dtype=torch.int32, device=scores.device)
    return torch.where(scores > cut, earliness + count, earliness * (scores == cut)).topk(k).indices


def _first_of_each(ids: Tensor) -> Tensor:
    """Each row's places, beginning with those where an id first appears."""
    ordered, order = ids.sort(dim=1, stable=True)
    repeats = torch.nn.functional.pad(ordered.diff(dim=1) == 0, (1, 0))
    return (order + repeats * ids.shape[1]).sort(1).values
