"""A pair loss's backward pass: the matrix of slopes times the vectors, then the normalisation's Jacobian."""

import torch
from torch import Tensor

from fastloss.core import outputs
from fastloss.core.plans import PairPlan
from fastloss.fallback.common import on_host
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.pairs.blocks import AnchorBlocks
from fastloss.fallback.pairs.near import NearPairs, add_differences, add_listed_differences, any_near
from fastloss.fallback.pairs.operands import Operands
from fastloss.fallback.pairs.pools import weighs_late
from fastloss.fallback.products import fit_range, operand_dtype, product, times
from fastloss.formulas import xp

_MIRROR_MIN_FEATURES = 96  # from here on, a transposition costs less than a product
_MIRROR_ROWS = 240  # a transposed read at a power of two would keep evicting itself from the cache


def allocate_pair_backward(plan: PairPlan, *tensors: Tensor) -> list[Tensor]:
    return [on_huge_pages(gradient) for gradient in outputs.allocate_pair_backward(plan, *tensors)]


def pair_backward(
    plan: PairPlan,
    results: list[Tensor],
    x: Tensor,
    refs: Tensor | None,
    upstream: Tensor,
    labels: Tensor | None,
    self_index: Tensor | None,
    table: Tensor | None,
    terms: Tensor,
    divisors: Tensor,
    numbers: Tensor,
    *saved: Tensor,
) -> None:
    """`upstream` is [2, B]: the gradient of each anchor's two parts, before their divisors."""
    dx, d_refs, d_learned = results
    blocks = AnchorBlocks(plan, x, labels=labels, self_index=self_index, numbers=numbers, table=table, saved=saved)
    if not (len(x) and len(blocks.refs.units)):
        dx.zero_()
        d_refs.zero_()
        d_learned.zero_()
        return
    # Each anchor's share of the upstream gradient. Where its loss is NaN, so is this.
    (first_part, *_), (_, divisor) = terms, divisors
    weights = (first_part * 0.0 + upstream[1] * (plan.coefficient / divisor))[:, None]
    if weighs_late(plan):  # the slopes will have it in them, but for an overflow, which a distance of 0 would drop
        weights = weights * 0.0 + (upstream[0, :, None] * 0.0 + plan.coefficient)
    if (ignored := blocks.ignored()) is not None:
        weights.masked_fill_(ignored[:, None], 0.0)

    if _can_mirror(blocks):
        _mirrored(blocks, weights, dx)
        return
    # Where the anchors are their own refs, both sides' gradients add up here.
    total = torch.zeros_like(blocks.refs.units) if plan.need_refs or (plan.mirrored and plan.need_x) else None
    for rows in [slice(0, len(x))] if plan.mining == "batch_hard" else blocks.spans():
        anchors, d_anchors = blocks.operands(rows), None
        if plan.need_x:
            d_anchors = total[rows] if total is not None and plan.mirrored else torch.zeros_like(anchors.units)
        d_others = None if plan.symmetric else total
        if plan.mining == "batch_hard":  # two pairs for each anchor need no product
            slopes, index = blocks.kept.slopes * weights, blocks.kept.hardest
            add_listed_differences(slopes, index, anchors, blocks.refs, d_anchors=d_anchors, d_refs=d_others)
        else:
            if weighs_late(plan):
                by_part = (upstream[:, rows] / divisors[:, None])[..., None]
                slopes, near = _late_slopes(blocks, rows, anchors, upstream=by_part, d_learned=d_learned[:, rows])
            else:
                slopes, near = _slopes(blocks, rows, anchors, divisors)
            _add_pairs(plan, slopes * weights[rows], anchors, blocks.refs, near, d_anchors=d_anchors, d_refs=d_others)
        if d_anchors is not None and not plan.mirrored:
            _to_inputs(plan, d_anchors, anchors, ignored=blocks.ignored(rows), out=dx[rows])
    if total is not None:
        _to_inputs(plan, total, blocks.refs, ignored=blocks.ignored_refs, out=dx if plan.mirrored else d_refs)


def _slopes(blocks: AnchorBlocks, rows: slice, anchors: Operands, divisors: Tensor) -> tuple[Tensor, NearPairs]:
    """As they were kept, or mined again."""
    slopes, near = blocks.kept_slopes(rows), blocks.near_pairs(rows)
    if slopes is None:
        slopes = anchors.units.new_empty((len(anchors.units), len(blocks.refs.units)))
        blocks.mine(rows, anchors, near=near, slopes=slopes)
        blocks.share_divisor(rows, slopes, divisors)
    return slopes, near


def _late_slopes(
    blocks: AnchorBlocks, rows: slice, anchors: Operands, *, upstream: Tensor, d_learned: Tensor
) -> tuple[Tensor, NearPairs]:
    scores, near = blocks.kept_slopes(rows), blocks.near_pairs(rows)
    scores = blocks.scores(rows, anchors, near=near) if scores is None else scores
    slopes, ignored = torch.empty_like(scores), blocks.ignored(rows)
    blocks.pooled(rows, scores).fill_slopes(slopes, upstream=upstream, d_learned=d_learned)
    if ignored is not None:
        slopes.masked_fill_(ignored[:, None], 0.0)
        d_learned.masked_fill_(ignored, 0.0)
    return slopes, near


def _add_pairs(
    plan: PairPlan,
    slopes: Tensor,
    anchors: Operands,
    refs: Operands,
    near: NearPairs,
    *,
    d_anchors: Tensor | None,
    d_refs: Tensor | None,
) -> None:
    if plan.measure != "dot":
        add_differences(slopes, anchors, refs, near, d_anchors=d_anchors, d_refs=d_refs)
        return
    slopes, factor = fit_range(slopes, operand_dtype(plan.product, slopes, normalized=plan.normalize))
    if d_anchors is not None:
        d_anchors += times(product(slopes, refs.units.to(slopes.dtype)), factor)
    if d_refs is not None:
        d_refs += times(product(anchors.units.to(slopes.dtype).T, slopes), factor).T


def _can_mirror(blocks: AnchorBlocks) -> bool:
    plan, kept, (batch, features) = blocks.plan, blocks.kept, blocks.x.shape
    if not (plan.mirrored and on_host(blocks.x)) or plan.symmetric or plan.mining == "batch_hard" or weighs_late(plan):
        return False
    return features >= _MIRROR_MIN_FEATURES and len(kept.slopes) == batch and not any_near(kept.direct)


def _mirrored(blocks: AnchorBlocks, weights: Tensor, dx: Tensor) -> None:
    """The anchors are their own refs, so (G + G.T) @ x is one product in place of two."""
    plan, kept, refs, size = blocks.plan, blocks.kept.slopes, blocks.refs, min(_MIRROR_ROWS, 8 * blocks.size)
    for first in range(0, len(dx), size):
        rows = slice(first, first + size)
        anchors, slopes = refs.rows(rows), (kept[rows] * weights[rows]).add_((kept[:, rows] * weights).T)
        if plan.measure == "dot":
            gradient = product(slopes, refs.units)
        else:
            gradient = product(slopes, refs.centered).neg_().addcmul_(slopes.sum(1, keepdim=True), anchors.centered)
        _to_inputs(plan, gradient, anchors, ignored=blocks.ignored(rows), out=dx[rows])


def _to_inputs(plan: PairPlan, gradient: Tensor, operands: Operands, *, ignored: Tensor | None, out: Tensor) -> None:
    """From the gradient of the units, which is overwritten, to that of the inputs."""
    if plan.normalize:
        gradient.addcmul_(xp.row_dot(gradient, operands.units).neg_(), operands.units)
    if ignored is not None:
        gradient.masked_fill_(ignored[:, None], 0.0)
    torch.div(gradient, operands.divisors, out=out)
