"""How well each query's nearest gallery rows match its label."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss import settings
from fastloss.core import checks
from fastloss.core.checks import Labels
from fastloss.metrics.inputs import labelled_rows
from fastloss.ops.search import best_scores, searching

_NEIGHBOUR_BYTES = 64  # its cosine and id, and what the metrics make of them


class Retrieval(NamedTuple):
    """What `retrieval` returns: means over the queries that have a match.

    Attributes:
        recall: For each k, the share of queries with a match among their k nearest rows.
        r_precision: The share of matches among the R nearest rows, where the query has R matches in the gallery.
        map_at_r: The precision at each of those R places that holds a match, summed and divided by R.
        queries: How many queries have a match.
    """

    recall: dict[int, float]
    r_precision: float
    map_at_r: float
    queries: int


def retrieval(
    queries: Tensor,
    labels: Labels,
    gallery: Tensor | None = None,
    gallery_labels: Labels | None = None,
    *,
    k: int | Iterable[int] = 1,
    ignore_index: int = -100,
    progress: bool = True,
) -> Retrieval:
    """Recall@k, R-precision and MAP@R (Musgrave et al., A Metric Learning Reality Check, ECCV 2020).

    Each query ranks the gallery by cosine, with ties to the lower row. A match is a row with the query's label.
    Queries that have none are left out.

    Args:
        queries: [B, D] embeddings.
        labels: [B] ids.
        gallery: [M, D] embeddings. Without it, each query searches the other queries.
        gallery_labels: [M] ids.
        k: One or several ranks at which to measure recall.
        ignore_index: The label of queries and gallery rows that take no part.
        progress: Whether work that takes over two seconds shows a bar on stderr.

    Example:
        >>> x = torch.tensor([[1.0, 0.0], [1.0, 0.1], [1.0, 0.3], [0.0, 1.0]])
        >>> fastloss.metrics.retrieval(x, [0, 0, 1, 1], k=(1, 3))
        Retrieval(recall={1: 0.75, 3: 1.0}, r_precision=0.75, map_at_r=0.75, queries=4)
    """
    if (gallery is None) != (gallery_labels is None):
        raise ValueError("gallery and gallery_labels must be given together")
    checks.flag("progress", progress)
    ranks = [checks.integer("k", rank, at_least=1) for rank in (k if isinstance(k, Iterable) else [k])]
    queries, labels = labelled_rows("queries", queries, "labels", labels, ignore_index)
    if gallery is None or gallery_labels is None:
        gallery, gallery_labels, itself = queries, labels, 1
    else:
        checks.vectors("gallery", gallery, queries, at_least=0)
        gallery, gallery_labels = labelled_rows("gallery", gallery, "gallery_labels", gallery_labels, ignore_index)
        itself = 0
    ordered = gallery_labels.sort().values
    matches = torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(ordered, labels) - itself
    if not (count := int(matches.count_nonzero())):
        raise ValueError("no query has a match: none of their labels is that of another row in the gallery")
    if (deepest := max(ranks, default=1)) > len(gallery) - itself:
        raise ValueError(f"k must be at most the {len(gallery) - itself} rows that a query searches, got {deepest}")

    # Queries with many matches go first, so that the rest need not search as deep.
    waiting, totals = matches.argsort(descending=True, stable=True)[:count], []
    with searching(queries, "retrieval", count * len(gallery), progress) as advance:
        while len(waiting):
            depth = max(int(matches[waiting[0]]), deepest)
            size = max(settings.workspace_limit(gallery) // 4 // (depth * _NEIGHBOUR_BYTES), 1)
            size = min(size, int((matches[waiting].clamp(min=deepest) * 4 >= depth).count_nonzero()))
            rows, waiting = waiting[:size], waiting[size:]
            ids = best_scores(queries[rows], gallery, depth + itself, advance=advance)[1]
            if itself:  # a query is not always first among its duplicates, nor always among them
                ids = torch.where((ids[:, :-1] == rows[:, None]).cumsum(1) > 0, ids[:, 1:], ids[:, :-1])
            totals.append(_summed_metrics(gallery_labels[ids] == labels[rows, None], matches[rows], ranks))
    *recall, r_precision, map_at_r = (torch.stack(totals).sum(0) / count).tolist()
    return Retrieval(dict(zip(ranks, recall, strict=True)), r_precision, map_at_r, count)


def _summed_metrics(hits: Tensor, matches: Tensor, ranks: list[int]) -> Tensor:
    """Over these queries. `hits` marks the matches among each one's neighbours, nearest first."""
    places = torch.arange(1, hits.shape[1] + 1, device=hits.device)
    found, counted = hits.cumsum(1), hits & (places <= matches[:, None])
    recall = [(found[:, rank - 1] > 0).float() for rank in ranks]
    precisions = [counted.sum(1) / matches, (found / places * counted).sum(1) / matches]
    return torch.stack([*recall, *precisions]).cpu().double().sum(1)
