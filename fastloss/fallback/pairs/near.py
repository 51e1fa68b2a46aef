"""Squared distances and their gradients, from products, and with all their digits even between near pairs.

|a|^2 + |b|^2 - 2 a.b loses its digits when a - b is short beside a, and so does the gradient's
(sum of slopes) * a - slopes @ b. Two steps of a fixed size mend that, so neither waits for a GPU:

1. The rows of a tight cluster share a leader, which is one of the anchors. Pairs that share a leader are
   multiplied again, as offsets from it.
2. Each anchor's few pairs that are still least sure are subtracted directly.

The CPU skips a step that has nothing to do, and measures every unsure pair directly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.fallback.common import add_rows, on_host
from fastloss.fallback.pairs.masks import PairMask
from fastloss.fallback.pairs.operands import Operands
from fastloss.fallback.products import product
from fastloss.formulas import xp
from fastloss.formulas.geometry import NEAR

FAR = 1e37  # the distance to a ref that takes no part
DIRECT_PAIRS = 8  # for each anchor
_CLUSTER = 4 * NEAR  # wider than NEAR, so that a cluster whose pairs need a leader is seldom cut in two
_UNUSED = -1


class NearPairs(NamedTuple):
    """How a block's near pairs were measured, for the backward pass. On CPU, a skipped step leaves _UNUSED."""

    leaders: Tensor  # [T], each anchor's; T if it has none
    ref_leaders: Tensor  # [M]
    direct: Tensor  # [T, DIRECT_PAIRS], the refs that were subtracted

    @property
    def has_leaders(self) -> bool:
        return not on_host(self.leaders) or bool(self.leaders[0] != _UNUSED)

    @property
    def direct_refs(self) -> Tensor:
        count = int((self.direct[0] != _UNUSED).sum()) if on_host(self.direct) else len(self.ref_leaders)
        return self.direct[:, :count]

    def offsets(self, anchors: Operands, refs: Operands) -> tuple[Tensor, Tensor, Tensor]:
        """The anchors and the refs less their leaders, and the [T, M] mask of the pairs that share one."""
        none = len(self.leaders)
        anchor_offsets = anchors.units - anchors.units.index_select(0, self.leaders.clamp(max=none - 1))
        ref_offsets = refs.units - anchors.units.index_select(0, self.ref_leaders.clamp(max=none - 1))
        shared = self.leaders.masked_fill(self.leaders == none, _UNUSED)[:, None] == self.ref_leaders
        return anchor_offsets, ref_offsets, shared


def any_near(direct: Tensor) -> bool:
    """Whether a block with these direct pairs may have had a near pair."""
    return not on_host(direct) or bool((direct != _UNUSED).any())


def squared_distances(anchors: Operands, refs: Operands, mask: PairMask, *, out: NearPairs) -> Tensor:
    """[T, M]. Fills `out`."""
    squared = mask.drop_unpaired(_by_product(anchors.centered, anchors.squares, refs.centered, refs.squares), FAR)
    limits, host = anchors.squares * NEAR, on_host(squared)
    count = DIRECT_PAIRS
    if host:
        out.leaders.fill_(_UNUSED)
        out.direct.fill_(_UNUSED)
        if not (squared.amin(1, keepdim=True) < limits).any():
            return squared
        count = _most_below(squared, limits)
    if not host or count > DIRECT_PAIRS:
        _find_leaders(squared < anchors.squares * _CLUSTER, out=out)
        a, b, shared = out.offsets(anchors, refs)
        squares = xp.row_dot(a, a)
        torch.where(shared, _by_product(a, squares, b, xp.row_dot(b, b)), squared, out=squared)
        limits = torch.where(shared, squares * NEAR, limits)
        mask.drop_unpaired(squared, FAR)
        count = max(_most_below(squared, limits), 1) if host else count

    sureness, index = (squared - limits).topk(min(count, squared.shape[1]), largest=False)
    out.direct[:, : index.shape[1]] = index[:, :DIRECT_PAIRS]
    for some, sure in zip(index.split(DIRECT_PAIRS, 1), (sureness >= 0).split(DIRECT_PAIRS, 1), strict=True):
        # Sure pairs keep the product's value, so that equal refs stay tied.
        direct = _differences(some, anchors, refs).square_().sum(2)
        squared.scatter_(1, some, torch.where(sure, squared.gather(1, some), direct))
    return squared if host else squared.clamp_(min=0.0)


def _differences(index: Tensor, anchors: Operands, refs: Operands) -> Tensor:
    """[T, a few, D]: the listed refs less their anchor."""
    return refs.units.index_select(0, index.flatten()).unflatten(0, index.shape).sub_(anchors.units[:, None])


def _by_product(a: Tensor, a_squares: Tensor, b: Tensor, b_squares: Tensor) -> Tensor:
    return product(a * -2.0, b.T, bias=b_squares[:, 0]).add_(a_squares)


def _most_below(squared: Tensor, limits: Tensor) -> int:
    return int(torch.lt(squared, limits, out=torch.empty_like(squared)).sum(1).max())


def _find_leaders(close: Tensor, *, out: NearPairs) -> None:
    """A ref follows the first anchor that is close to it, and an anchor the first leader of its close refs."""
    none = len(close)
    places = torch.arange(none, dtype=torch.int32, device=close.device)
    ref_leaders = torch.where(close, places[:, None], none).amin(0)
    out.leaders[:], out.ref_leaders[:] = torch.where(close, ref_leaders, none).amin(1), ref_leaders


def add_differences(
    slopes: Tensor,
    anchors: Operands,
    refs: Operands,
    near: NearPairs,
    *,
    d_anchors: Tensor | None,
    d_refs: Tensor | None,
) -> None:
    """Add each pair's slope * (anchor - ref) to `d_anchors`, and take it from `d_refs`. Overwrites the slopes."""
    if (index := near.direct_refs).shape[1]:
        add_listed_differences(slopes.gather(1, index), index, anchors, refs, d_anchors=d_anchors, d_refs=d_refs)
        slopes.scatter_(1, index, 0.0)
    parts = [(slopes, anchors.centered, refs.centered)]
    if near.has_leaders:
        a, b, shared = near.offsets(anchors, refs)
        parts.append((torch.where(shared, slopes, 0.0), a, b))
        slopes.masked_fill_(shared, 0.0)
    for part, a, b in parts:
        if d_anchors is not None:
            d_anchors.addcmul_(part.sum(1, keepdim=True), a).sub_(product(part, b))
        if d_refs is not None:
            d_refs.addcmul_(part.sum(0)[:, None], b).sub_(product(a.T, part).T)


def add_listed_differences(
    slopes: Tensor, index: Tensor, anchors: Operands, refs: Operands, *, d_anchors: Tensor | None, d_refs: Tensor | None
) -> None:
    """`add_differences` by subtraction, where both `slopes` and the refs' `index` are [T, a few]."""
    shares = _differences(index, anchors, refs).mul_(slopes[..., None])
    if d_anchors is not None:
        d_anchors -= shares.sum(1)
    if d_refs is not None:
        add_rows(d_refs, index.flatten(), shares.flatten(0, 1))
