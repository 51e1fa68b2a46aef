"""A pair loss's backward pass: the matrix of slopes times the vectors, then the normalisation's Jacobian."""

import torch
from torch import Tensor

from fastloss import outputs, pages
from fastloss.checks import Number
from fastloss.fallback.anchors import Anchors, rows_of
from fastloss.fallback.pair_measure import Vectors
from fastloss.fallback.primitives import add_rows, product
from fastloss.formulas import xp
from fastloss.plans import PairPlan

_LONG_ROWS = 512  # for products with kept slopes, which need no temporaries
_MIRROR_MIN_FEATURES = 192  # from here on, a transposition costs less than a product


def allocate_pair_backward(plan: PairPlan, *tensors: Tensor) -> list[Tensor]:
    return [pages.warm(gradient) for gradient in outputs.allocate_pair_backward(plan, *tensors)]


def pair_backward(
    plan: PairPlan,
    results: list[Tensor],
    x: Tensor,
    refs: Tensor | None,
    upstream: Tensor,
    labels: Tensor | None,
    self_index: Tensor | None,
    terms: Tensor,
    divisors: Tensor,
    *saved: Tensor,
) -> None:
    dx, d_refs = results
    if not (x.shape[0] and saved[3].shape[0]):
        dx.zero_()
        d_refs.zero_()
        return
    anchors = Anchors(plan, x, labels, self_index, saved)
    # Each anchor's share of the upstream gradient. Where its loss is NaN, so is this.
    weights = torch.addcdiv(terms[0] - terms[0], upstream, divisors[1], value=plan.coefficient).unsqueeze_(1)
    if anchors.ignored is not None:
        weights.masked_fill_(anchors.ignored[:, None], 0.0)

    kept, both_sides = anchors.kept, plan.mirrored and not plan.symmetric
    wide = x.shape[1] >= _MIRROR_MIN_FEATURES and 4 * kept.nbytes <= plan.workspace
    if plan.mining == "batch_hard":
        _from_picks(anchors, weights, dx, d_refs)
    elif both_sides and kept.shape[0] == anchors.count and (wide or anchors.count <= anchors.size):
        scaled = kept * weights
        _finish(plan, _pulled(plan, scaled + scaled.T, anchors.refs, anchors.refs), anchors.refs, anchors.ignored, dx)
    else:
        _by_blocks(anchors, weights, divisors, both_sides, dx, d_refs)


def _by_blocks(
    anchors: Anchors, weights: Tensor, divisors: Tensor, both_sides: bool, dx: Tensor, d_refs: Tensor
) -> None:
    plan, refs = anchors.plan, anchors.refs
    pulled = torch.empty_like(refs.units) if both_sides else None
    pushed: Tensor | None = None  # [D, M], as its product comes
    pushed_sums: Number = 0.0
    for rows in anchors.spans(_LONG_ROWS if plan.mirrored else 0):
        vectors, weight, slopes = anchors.vectors(rows), rows_of(weights, rows), anchors.kept_slopes(rows)
        if slopes is None:
            slopes = weight.new_empty((weight.shape[0], refs.units.shape[0]))
            anchors.mine(rows, vectors, None, slopes)
            anchors.balance(rows, slopes, divisors)
        if pulled is not None:
            torch.mul(_pulled(plan, slopes, vectors, refs), weight, out=pulled[rows])
        elif plan.need_x:
            ignored = None if anchors.ignored is None else anchors.ignored[rows]
            _finish(plan, _pulled(plan, slopes, vectors, refs).mul_(weight), vectors, ignored, rows_of(dx, rows))
        if both_sides or plan.need_refs:
            if slopes.shape[1] < refs.units.shape[1]:  # transpose whichever is smaller
                share = product((slopes * weight).T, vectors.operand).T
            else:
                share = product((vectors.operand * weight).T, slopes)
            pushed = share if pushed is None else pushed.add_(share)
            pushed_sums = pushed_sums + weight.T @ slopes if plan.measure != "dot" else 0.0
    if pushed is not None:
        gradient = pushed.T.contiguous()
        if isinstance(pushed_sums, Tensor):
            gradient.neg_().addcmul_(pushed_sums.T, refs.centered)
        gradient = gradient if pulled is None else gradient.add_(pulled)
        _finish(plan, gradient, refs, anchors.ignored_refs, dx if plan.mirrored else d_refs)


def _from_picks(anchors: Anchors, weights: Tensor, dx: Tensor, d_refs: Tensor) -> None:
    """Batch-hard gives each anchor two pairs, so it needs no product."""
    plan, picks, refs = anchors.plan, anchors.picks.flatten(), anchors.refs
    vectors = anchors.vectors(slice(0, anchors.count))
    shares = refs.units.index_select(0, picks).view(anchors.count, 2, -1).sub_(vectors.units[:, None])
    pulled = shares.mul_((anchors.kept * weights)[..., None]).sum(1).neg_()
    if plan.mirrored or plan.need_refs:
        pushed = pulled if plan.mirrored else torch.zeros_like(refs.units)
        add_rows(pushed, picks, shares.flatten(0, 1))
    if plan.need_refs:
        _finish(plan, pushed, refs, anchors.ignored_refs, d_refs)
    if plan.need_x:
        _finish(plan, pulled, vectors, anchors.ignored, dx)


def _pulled(plan: PairPlan, slopes: Tensor, anchors: Vectors, refs: Vectors) -> Tensor:
    pulled = product(slopes, refs.operand)
    if plan.measure == "dot":
        return pulled
    return pulled.neg_().addcmul_(slopes.sum(1, keepdim=True), anchors.centered)


def _finish(plan: PairPlan, gradient: Tensor, vectors: Vectors, ignored: Tensor | None, out: Tensor) -> None:
    """From the units' gradient to the inputs'."""
    if plan.normalize:
        gradient.addcmul_(xp.row_dot(gradient, vectors.units), vectors.units, value=-1.0)
    torch.div(gradient, vectors.lengths, out=out)
    if ignored is not None:
        out.masked_fill_(ignored[:, None], 0.0)
