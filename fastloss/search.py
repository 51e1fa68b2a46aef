"""The nearest classes or gallery rows of each embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.checks import Labels
from fastloss.core.outputs import with_centers
from fastloss.distributed.exchange import Group, Rows, agree, reduced, whole_batch
from fastloss.distributed.shards import Shard, local, split_of
from fastloss.formulas.geometry import divisor
from fastloss.ops.search import best_scores, searching


class TopK(NamedTuple):
    """What `topk` returns. As in `torch.topk`, `values` [B, k] descend along each row, and `indices` are their ids."""

    values: Tensor
    indices: Tensor


class NearestSubCenter(NamedTuple):
    """What `nearest_sub_center` returns.

    Attributes:
        indices: [B], the sub-center of each row's own class that is nearest to it, or -1 for an ignored row.
        cosines: [B, K], each row's cosines to all of its class's sub-centers, or 0 for an ignored row.
    """

    indices: Tensor
    cosines: Tensor


def topk(x: Tensor, W: Tensor, k: int, *, progress: bool = True) -> TopK:
    """The `k` largest cosines between each row of `x` and the rows of `W`, without the matrix of them all.

    The search is exhaustive, ignores autocast and has no gradient. Ties go to the lower id. A NaN ranks first.

    Args:
        x: [B, D] queries.
        W: [C, D] class weights or gallery rows. With [C, K, D], a class has the cosine of its nearest sub-center. With
            a DTensor that has `Shard(0)`, every rank makes the call with its own queries, and searches all classes.
        k: From 1 to C.
        progress: Whether a search that takes over two seconds shows a bar on stderr.

    Returns:
        The [B, k] cosines, descending, and their [B, k] rows of `W`.

    Example:
        >>> W = torch.randn(1000, 64)
        >>> cosines, ids = fastloss.topk(W[[7, 3]], W, 5)
        >>> ids[:, 0]
        tensor([7, 3])
    """
    return top_classes(x, local(W), k, split=split_of(W) if checks.is_dtensor(W) else None, progress=progress)


@_compat.disable_compile
def top_classes(
    x: Tensor,
    weight: Tensor,
    k: int,
    *,
    split: tuple[Shard, Group] | None,
    normalize: bool = True,
    bias: Tensor | None = None,
    progress: bool,
) -> TopK:
    """With `split`, `weight` is this rank's block of classes."""

    def checked() -> list[Tensor]:
        checks.embeddings("x", x)
        checks.vectors("W", weight, x, sub_centers=True)
        checks.flag("progress", progress)
        classes = len(weight) if split is None else split[0].num_classes
        if checks.integer("k", k, at_least=1) > classes:
            raise ValueError(f"k must be at most the number of classes, {classes}, got {k}")
        return [x.detach(), x.new_empty((0, k))]  # ranks compare the widths

    def best(queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        shown = progress and (split is None or split[1].rank() == 0)
        with searching(queries, "topk", len(queries) * weight.shape[:-1].numel(), shown) as advance:
            return best_scores(queries, weight.detach(), count, normalize=normalize, bias=bias, advance=advance)

    if split is None:
        return TopK(*best(checked()[0], int(k)))
    (shard, group), ((own, _), (rows, _)) = split, agree(split[1], checked)
    values, ids = best(rows.gather(own), min(int(k), shard.size))
    ranks, missing = Rows(group, [1] * group.size(), differentiable=False), (0, k - values.shape[1])

    def side_by_side(found: Tensor, filler: float) -> Tensor:
        return torch.cat(
            list(ranks.gather(torch.nn.functional.pad(found, missing, value=filler)[None])[:, rows.own]), 1
        )

    values, order = side_by_side(values, -torch.inf).sort(dim=1, descending=True, stable=True)
    return TopK(values[:, :k], side_by_side(ids + shard.first, -1).gather(1, order[:, :k]))


def nearest_sub_center(x: Tensor, W: Tensor, labels: Labels, *, ignore_index: int = -100) -> NearestSubCenter:
    """Which sub-center of its own class wins for each row, the first on a tie.

    Clean rows gather at one sub-center and noise at the others (Deng et al., Sub-center ArcFace, ECCV 2020).

    Args:
        x: [B, D] embeddings.
        W: [C, K, D] class weights, which may be a DTensor as in `topk`.
        labels: [B] classes.
        ignore_index: The label of rows that take no part.

    Returns:
        The [B] winners, and the [B, K] cosines to each row's own sub-centers. They have no gradient.

    Example:
        >>> W = torch.randn(10, 3, 64)
        >>> fastloss.nearest_sub_center(W[[4, 7], [2, 0]], W, [4, 7]).indices
        tensor([2, 0])
    """
    split = split_of(W) if checks.is_dtensor(W) else None
    return own_sub_centers(x, local(W), labels, split=split, ignore_index=ignore_index)


@_compat.disable_compile
@torch.no_grad()
def own_sub_centers(
    x: Tensor, weight: Tensor, labels: Labels, *, split: tuple[Shard, Group] | None, ignore_index: int
) -> NearestSubCenter:
    def checked() -> list[Tensor]:
        checks.embeddings("x", x)
        checks.vectors("W", weight, x, sub_centers=True)
        checks.integer("ignore_index", ignore_index)
        return [x, checks.labels("labels", labels, x).long()]

    (rows, ids), own = (checked(), slice(None)) if split is None else whole_batch(split[1], checked)
    first, size, classes = Shard.of(len(weight), 0, 1) if split is None else split[0]
    checks.label_range(ids, classes, ignore_index)
    held = (ids >= first) & (ids < first + size) & (ids != ignore_index)
    cosines = paired_cosines(rows[:, None], with_centers(weight)[(ids - first).clamp(0, size - 1)])
    cosines = cosines.where(held[:, None], 0.0)
    cosines = cosines if split is None else reduced(cosines, split[1])[own]
    return NearestSubCenter(cosines.argmax(1).masked_fill_(ids[own] == ignore_index, -1), cosines)


def paired_cosines(a: Tensor, b: Tensor) -> Tensor:
    """Along the last dimension, in float32 or better."""
    exact = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    a, b = a.to(exact), b.to(exact)
    return (a * b).sum(-1) / (divisor(a.norm(dim=-1)) * divisor(b.norm(dim=-1)))
