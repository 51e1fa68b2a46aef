"""The pair losses, a block of anchors at a time.

The forward pass leaves each pair's slope in a matrix, as far as the workspace reaches, and the
backward pass multiplies that matrix with the vectors.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastloss import checks, outputs, pages
from fastloss.checks import Number
from fastloss.fallback import triplets
from fastloss.fallback.loss import reduce_terms
from fastloss.fallback.pair_masks import Pairs, pairs_by_block
from fastloss.fallback.pair_measure import Vectors, allocate_vectors, center, measure, normalize, pivot_of
from fastloss.fallback.pooled import pool
from fastloss.fallback.primitives import add_rows, as_tensor, on_host, product, tile_elements
from fastloss.formulas import xp
from fastloss.plans import PairPlan, accumulator

_TEMPORARIES = 32  # block-sized tensors alive at once, when one group holds nearly every ref
_MIN_ROWS = 128  # fewer make the products slow
_LONG_ROWS = 512  # for the backward products, which need no temporaries
_MIRROR_MIN_FEATURES = 192  # from here on, a transposition costs less than a product


def _blocking(plan: PairPlan, x: Tensor, count: int) -> tuple[int, int]:
    """Anchors in a block, and how many anchors' slopes are kept for the backward pass."""
    width, exact = max(count, x.shape[1]), accumulator(plan.product).itemsize
    row_bytes = _TEMPORARIES * width * exact
    size = max(min(max(tile_elements(x) // width, _MIN_ROWS), plan.workspace // 2 // row_bytes), 1)
    if not plan.keeps or plan.mining == "batch_hard":
        return size, x.shape[0] * plan.keeps
    blocks = max(plan.workspace - size * row_bytes, 0) // (size * max(count, 1) * exact)
    return size, min(blocks * size, x.shape[0])


def allocate_pair_forward(plan: PairPlan, x: Tensor, refs: Tensor | None, *_: object) -> list[Tensor]:
    count, exact, sparse = (
        (x if refs is None else refs).shape[0],
        accumulator(plan.product),
        plan.mining == "batch_hard",
    )
    return [
        *outputs.pair_results(plan, x),
        pages.warm(x.new_empty((_blocking(plan, x, count)[1], 2 if sparse else count), dtype=exact)),
        x.new_empty((x.shape[0] * sparse, 2), dtype=torch.int64),  # batch-hard's picks
        x.new_empty(count, dtype=torch.int64),  # the refs' labels
        x.new_empty(x.shape[1], dtype=exact),  # the pivot
        *allocate_vectors(plan, x, count),
    ]


def allocate_pair_backward(plan: PairPlan, *tensors: Tensor) -> list[Tensor]:
    return [pages.warm(gradient) for gradient in outputs.allocate_pair_backward(plan, *tensors)]


def _ignored(plan: PairPlan, labels: Tensor | None, others: Tensor | None) -> Tensor | None:
    """The rows that take no part, which is all of them if none of the others does. None if all take part."""
    if labels is None and others is None:
        return None
    if labels is not None and on_host(labels) and plan.ignore_index not in labels.numpy():
        if others is None or others[0] != plan.ignore_index:
            return None
    alone = False if others is None else (others == plan.ignore_index).all()
    return alone if labels is None else (labels == plan.ignore_index) | alone  # type: ignore[return-value]


class _Anchors:
    """One call's anchors, block by block."""

    def __init__(
        self, plan: PairPlan, x: Tensor, labels: Tensor | None, self_index: Tensor | None, saved: Sequence[Tensor]
    ) -> None:
        self.plan, self.x, self.self_index = plan, x, self_index
        self.numbers, self.kept, self.picks, self.ref_labels, self.pivot, *vectors = saved
        self.refs = Vectors(*vectors)
        self.size = _blocking(plan, x, len(self.ref_labels))[0]
        self.labels = self.ref_labels if plan.mirrored else None if labels is None else labels.long()
        self.ignored = _ignored(plan, self.labels, None if plan.mirrored else self.ref_labels)
        if self.ignored is not None and not self.ignored.dim():
            self.ignored = None if on_host(x) and not self.ignored else self.ignored.expand(len(x))
        self.ignored_refs = self.ignored if plan.mirrored else _ignored(plan, self.ref_labels, self.labels)

    def spans(self, kept_size: int = 0) -> Iterator[slice]:
        """Blocks of rows. Those whose slopes are kept may be longer."""
        kept = len(self.kept)
        for start, stop, size in ((0, kept, max(self.size, kept_size)), (kept, len(self.x), self.size)):
            yield from (slice(first, min(first + size, stop)) for first in range(start, stop, size))

    def vectors(self, rows: slice) -> Vectors:
        if self.plan.mirrored:
            return self.refs.rows(rows)
        vectors = allocate_vectors(self.plan, self.x, rows.stop - rows.start)
        normalize(self.plan, self.x[rows], None if self.ignored is None else self.ignored[rows], vectors)
        if self.plan.measure != "dot":
            center(vectors, self.pivot)
        return vectors

    def pairs(self, rows: slice) -> Pairs:
        if not hasattr(self, "_pairs"):
            places = torch.arange(len(self.x), device=self.x.device)
            own = places if self.plan.mirrored else None if self.self_index is None else self.self_index.long()
            labels = places if self.labels is None else self.labels
            self._pairs = pairs_by_block(labels, self.ref_labels, own, self.plan.ignore_index, self.kept.dtype)
        return self._pairs(rows)

    def mine(self, rows: slice, vectors: Vectors, kinds: Tensor | None, slopes: Tensor | None) -> Sequence[Tensor]:
        """The block's four [T, 1] terms."""
        plan, pairs = self.plan, self.pairs(rows)
        values = measure(plan, vectors, self.refs, pairs)
        numbers = self.numbers.tolist() if on_host(values) else self.numbers.unbind()
        if plan.mining == "pooled":
            return pool(plan, values, pairs, numbers, slopes)
        block = triplets.Block(plan, values, pairs, numbers, self.size * values.shape[1], kinds, slopes)
        if plan.mining == "batch_hard":
            loss, count = triplets.batch_hard(block, self.picks[rows])
        else:
            loss, count = triplets.window(block) if plan.mining == "window" else triplets.nearest_semihard(block)
        return loss, torch.zeros_like(loss), count, count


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
    loss, terms, kinds, divisors, numbers, kept, _, ids, pivot = results[:9]
    ids.copy_(labels if ref_labels is None else ref_labels)  # type: ignore[arg-type]
    if labels is None:
        checks.label_range(ids, len(x), plan.ignore_index)
    if self_index is not None:
        checks.require((self_index.long() >= -1) & (self_index.long() < len(ids)), checks.BAD_SELF_INDEX)
    if not (len(x) and len(ids)):
        reduce_terms(plan.reduction, terms.zero_(), loss, divisors)
        kinds.zero_()
        return
    if on_host(x):
        numbers.numpy()[:] = [float(value) for value in given]
    else:
        torch.stack([as_tensor(value, numbers) for value in given], out=numbers)

    anchors = _Anchors(plan, x, labels, self_index, results[4:])
    normalize(plan, x if refs is None else refs, anchors.ignored_refs, anchors.refs)
    if plan.measure != "dot":
        center(anchors.refs, pivot.copy_(pivot_of(anchors.refs.units, anchors.ignored_refs)))
    lengths = anchors.refs.lengths.sum()
    for rows in anchors.spans():
        vectors, counts = anchors.vectors(rows), kinds.new_empty((3, rows.stop - rows.start)) if plan.stats else None
        parts = anchors.mine(rows, vectors, counts, kept[rows] if rows.start < len(kept) else None)
        # Mining can hide a NaN, so it is added here.
        first = torch.add(parts[0], lengths if plan.mirrored else vectors.lengths + lengths, alpha=0.0)
        terms[:, rows] = torch.cat([first, *parts[1:]], 1).T
        if counts is not None:
            kinds[:, rows] = counts
    if anchors.ignored is not None:
        terms.masked_fill_(anchors.ignored, 0.0)
        kinds.masked_fill_(anchors.ignored[: kinds.shape[1]], 0)
    reduce_terms(plan.reduction, terms, loss, divisors)
    for rows in anchors.spans() if plan.split else ():
        if rows.start < len(kept):
            anchors.pairs(rows).scale_positives(kept[rows], divisors[1] / divisors[0])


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
    if not (len(x) and len(saved[3])):
        dx.zero_()
        d_refs.zero_()
        return
    anchors = _Anchors(plan, x, labels, self_index, saved)
    kept, others = anchors.kept, anchors.refs
    weights = torch.add(upstream * plan.coefficient / divisors[1], terms[0], alpha=0.0)[:, None]  # a NaN loss spreads
    if anchors.ignored is not None:
        weights.masked_fill_(anchors.ignored[:, None], 0.0)

    if plan.mining == "batch_hard":
        _sparse_backward(anchors, weights, dx, d_refs)
        return

    both_sides = plan.mirrored and not plan.symmetric
    worth_it = len(x) <= anchors.size or (x.shape[1] >= _MIRROR_MIN_FEATURES and 4 * kept.nbytes <= plan.workspace)
    if both_sides and len(kept) == len(x) and worth_it:
        scaled = kept * weights
        _finish(plan, _pulled(plan, scaled + scaled.T, others, others), others, anchors.ignored, dx)
        return

    # The refs' gradient gathers as [D, M], which is how its product comes.
    pushed: Tensor | None = None
    pushed_sums: Number = 0.0
    pulled = torch.empty_like(others.units) if both_sides else None
    for rows in anchors.spans(_LONG_ROWS if plan.mirrored else 0):
        vectors, weight = anchors.vectors(rows), weights[rows]
        if rows.start < len(kept):
            slopes = kept[rows]
        else:
            slopes = kept.new_empty((len(weight), kept.shape[1]))
            anchors.mine(rows, vectors, None, slopes)
            if plan.split:
                anchors.pairs(rows).scale_positives(slopes, divisors[1] / divisors[0])
        if pulled is not None:
            torch.mul(_pulled(plan, slopes, vectors, others), weight, out=pulled[rows])
        elif plan.need_x:
            own = _pulled(plan, slopes, vectors, others).mul_(weight)
            _finish(plan, own, vectors, None if anchors.ignored is None else anchors.ignored[rows], dx[rows])
        if both_sides or plan.need_refs:
            if len(others.units) < x.shape[1]:  # transpose whichever is smaller
                share = product((slopes * weight).T, vectors.operand).T
            else:
                share = product((vectors.operand * weight).T, slopes)
            pushed = share if pushed is None else pushed.add_(share)
            pushed_sums = pushed_sums + weight.T @ slopes if plan.measure != "dot" else 0.0
    if pushed is not None:
        gradient = pushed.T.contiguous()
        if isinstance(pushed_sums, Tensor):
            gradient.neg_().addcmul_(pushed_sums.T, others.centered)
        gradient = gradient if pulled is None else gradient.add_(pulled)
        _finish(plan, gradient, others, anchors.ignored_refs, dx if plan.mirrored else d_refs)


def _sparse_backward(anchors: _Anchors, weights: Tensor, dx: Tensor, d_refs: Tensor) -> None:
    """Batch-hard gives each anchor two pairs, so it needs no product."""
    plan, picks, refs = anchors.plan, anchors.picks.flatten(), anchors.refs
    vectors = anchors.vectors(slice(0, len(anchors.x)))
    shares = refs.units.index_select(0, picks).view(len(weights), 2, -1).sub_(vectors.units[:, None])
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
