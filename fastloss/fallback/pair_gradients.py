"""A pair loss's backward pass: the matrix of slopes times the vectors, then the normalisation's Jacobian."""

from torch import Tensor

from fastloss import outputs
from fastloss.fallback import arrays as xp
from fastloss.fallback.anchors import Anchors
from fastloss.fallback.arrays import Array
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.pair_measure import Vectors
from fastloss.fallback.primitives import add_rows, product
from fastloss.plans import PairPlan

_LONG_ROWS = 512  # for products with kept slopes, which need no temporaries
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
    terms: Tensor,
    divisors: Tensor,
    *saved: Tensor,
) -> None:
    (dx, d_refs), anchors = results, Anchors(plan, x, labels, self_index, *saved)
    if not (anchors.count and anchors.ref_labels.shape[0]):
        dx[...], d_refs[...] = 0.0, 0.0
        return
    # Each anchor's share of the upstream gradient. Where its loss is NaN, so is this.
    weights = (terms[0] - terms[0] + upstream * (plan.coefficient / divisors[1]))[:, None]
    if anchors.ignored is not None:
        xp.fill(weights, anchors.ignored[:, None], 0.0)

    both_sides = plan.mirrored and not plan.symmetric
    cheap_to_mirror = x.shape[1] >= _MIRROR_MIN_FEATURES or anchors.count <= _MIRROR_ROWS
    if plan.mining == "batch_hard":
        _from_picks(anchors, weights, dx, d_refs)
    elif both_sides and cheap_to_mirror and anchors.kept.shape[0] == anchors.count:
        _mirrored(anchors, weights, dx)
    else:
        _by_blocks(anchors, weights, divisors, both_sides, dx, d_refs)


def _mirrored(anchors: Anchors, weights: Array, dx: Array) -> None:
    """The anchors are their own refs, so (G + G.T) @ x is one product."""
    plan, kept, size = anchors.plan, anchors.kept, min(_MIRROR_ROWS, 8 * anchors.size)
    for first in range(0, anchors.count, size):
        rows = slice(first, first + size)
        vectors, slopes = anchors.vectors(rows), kept[rows] * weights[rows]
        slopes += (kept[:, rows] * weights).T
        _finish(plan, _pulled(plan, slopes, vectors, anchors.refs), vectors, anchors.ignored_in(rows), dx[rows])


def _by_blocks(anchors: Anchors, weights: Array, divisors: Array, both_sides: bool, dx: Tensor, d_refs: Tensor) -> None:
    plan, refs = anchors.plan, anchors.refs
    pulled = xp.empty_like(refs.units) if both_sides else None
    pushed: Array = None  # [D, M], as its product comes
    pushed_sums: Array = 0.0
    for rows in anchors.spans(_LONG_ROWS if plan.mirrored else 0):
        vectors, weight, slopes = anchors.vectors(rows), weights[rows], anchors.kept_slopes(rows)
        if slopes is None:
            slopes = xp.empty(weight, (weight.shape[0], refs.units.shape[0]))
            anchors.mine(rows, vectors, None, slopes)
            anchors.balance(rows, slopes, divisors)
        if pulled is not None:
            xp.multiply(_pulled(plan, slopes, vectors, refs), weight, out=pulled[rows])
        elif plan.need_x:
            _finish(plan, _pulled(plan, slopes, vectors, refs), vectors, anchors.ignored_in(rows), dx[rows], weight)
        if both_sides or plan.need_refs:
            if slopes.shape[1] < refs.units.shape[1]:  # transpose whichever is smaller
                share = product((slopes * weight).T, vectors.operand).T
            else:
                share = product((vectors.operand * weight).T, slopes)
            pushed = share if pushed is None else xp.add(pushed, share, out=pushed)
            if plan.measure != "dot":
                pushed_sums = pushed_sums + weight.T @ slopes
    if pushed is not None:
        gradient = xp.contiguous(pushed.T)
        if plan.measure != "dot":
            xp.add_product(xp.negative(gradient, out=gradient), pushed_sums.T, refs.centered, out=gradient)
        if pulled is not None:
            gradient += pulled
        _finish(plan, gradient, refs, anchors.ignored_refs, dx if plan.mirrored else d_refs)


def _from_picks(anchors: Anchors, weights: Array, dx: Tensor, d_refs: Tensor) -> None:
    """Batch-hard gives each anchor two pairs, so it needs no product."""
    plan, picks, refs = anchors.plan, anchors.picks.reshape(-1), anchors.refs
    vectors = anchors.vectors(slice(0, anchors.count))
    shares = xp.take(refs.units, picks).reshape(anchors.count, 2, -1)
    shares -= vectors.units[:, None]
    shares *= (anchors.kept * weights)[..., None]
    pulled = shares[:, 0] + shares[:, 1]
    xp.negative(pulled, out=pulled)
    if plan.mirrored or plan.need_refs:
        pushed = pulled if plan.mirrored else xp.zeros_like(refs.units)
        add_rows(pushed, picks, shares.reshape(2 * anchors.count, -1))
    if plan.need_refs:
        _finish(plan, pushed, refs, anchors.ignored_refs, d_refs)
    if plan.need_x:
        _finish(plan, pulled, vectors, anchors.ignored, dx)


def _pulled(plan: PairPlan, slopes: Array, anchors: Vectors, refs: Vectors) -> Array:
    pulled = product(slopes, refs.operand)
    if plan.measure == "dot":
        return pulled
    return xp.add_product(xp.negative(pulled, out=pulled), xp.sum(slopes, 1), anchors.centered, out=pulled)


def _finish(
    plan: PairPlan, gradient: Array, vectors: Vectors, ignored: Array, out: Tensor, weight: Array = 1.0
) -> None:
    """From the units' gradient, times `weight`, to the inputs'."""
    if plan.normalize:
        xp.add_product(gradient, -xp.row_dot(gradient, vectors.units), vectors.units, out=gradient)
    if ignored is not None:
        xp.fill(gradient, ignored[:, None], 0.0)
    xp.multiply(gradient, weight / vectors.lengths, out=out)
