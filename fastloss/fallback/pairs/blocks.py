"""One call's anchors, a block of T at a time against all M refs."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core.plans import PairPlan, accumulator
from fastloss.fallback.common import mask_or_none, tile_elements
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.pairs import triplets
from fastloss.fallback.pairs.masks import PairMask, masks_by_block
from fastloss.fallback.pairs.near import DIRECT_PAIRS, NearPairs
from fastloss.fallback.pairs.operands import Operands, allocate_operands, find_origin, move_to_origin, normalize
from fastloss.fallback.pairs.pools import PooledBlock, weighs_late
from fastloss.fallback.pairs.scores import scores

_TEMPORARIES = 32  # block-sized tensors alive at once, when one group holds nearly every ref
_MIN_ROWS = 128  # fewer make the products slow


class KeptBlocks(NamedTuple):
    """What the forward pass leaves for the backward, beside the refs' operands."""

    # [kept, M], as far as the workspace reaches; [B, 2] for batch-hard. With `weighs_late` these are the scores.
    slopes: Tensor
    hardest: Tensor  # [B, 2], batch-hard's positive and negative
    ref_labels: Tensor
    leaders: Tensor  # these three make up the `NearPairs` of each kept block
    ref_leaders: Tensor
    direct: Tensor


def _block_rows(plan: PairPlan, x: Tensor, refs: int) -> tuple[int, int]:
    """Anchors in a block, and the bytes that the block's work may take."""
    width = max(refs, x.shape[1])
    steps = sum(formula.steps for formula in (plan.positive, plan.negative) if formula) if weighs_late(plan) else 0
    row_bytes = (_TEMPORARIES + 3 * steps) * width * accumulator(plan.product).itemsize
    size = max(min(max(tile_elements(x) // width, _MIN_ROWS), plan.workspace // 2 // row_bytes), 1)
    return size, size * row_bytes


def allocate_kept(plan: PairPlan, x: Tensor, refs: int) -> KeptBlocks:
    batch, exact, (size, scratch) = x.shape[0], accumulator(plan.product), _block_rows(plan, x, refs)
    batch_hard, block_bytes = plan.mining == "batch_hard", max(refs, 1) * (size * exact.itemsize + 4)
    blocks = max(plan.workspace - scratch, 0) // block_bytes if plan.keeps and not batch_hard else 0
    kept = min(blocks * size, batch)
    near = 0 if plan.measure == "dot" else kept
    slopes = (batch if plan.keeps else 0, 2) if batch_hard else (kept, refs)
    return KeptBlocks(
        slopes=on_huge_pages(x.new_empty(slopes, dtype=exact)),
        hardest=x.new_empty((batch if batch_hard else 0, 2), dtype=torch.int64),
        ref_labels=x.new_empty(refs, dtype=torch.int64),
        leaders=x.new_empty(near, dtype=torch.int32),
        ref_leaders=x.new_empty(((near + size - 1) // size, refs), dtype=torch.int32),
        direct=x.new_empty((near, DIRECT_PAIRS), dtype=torch.int64),
    )


class AnchorBlocks:
    def __init__(
        self,
        plan: PairPlan,
        x: Tensor,
        *,
        labels: Tensor | None,
        self_index: Tensor | None,
        numbers: Tensor,
        table: Tensor | None,
        saved: tuple[Tensor, ...] | list[Tensor],
    ) -> None:
        """`saved` is the fields of `KeptBlocks`, then of the refs' `Operands`. Without labels, anchor i has label i."""
        self.plan, self.x, self.numbers, self.table, self.self_index = plan, x, numbers, table, self_index
        self.kept = KeptBlocks._make(saved[: len(KeptBlocks._fields)])
        self.refs = Operands._make(saved[len(KeptBlocks._fields) :])
        self.size = _block_rows(plan, x, len(self.refs.units))[0]
        self._proxies = labels is None
        self._labels = torch.arange(len(x), device=x.device) if labels is None else labels.long()

    @cached_property
    def _ignored(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """One side takes no part if the other takes none."""
        refs = self.kept.ref_labels == self.plan.ignore_index
        anchors = self._labels < 0 if self._proxies else self._labels == self.plan.ignore_index
        if mask_or_none(refs) is None and mask_or_none(anchors) is None:
            return None, None
        return anchors | refs.all(), refs | anchors.all()

    @property
    def ignored_refs(self) -> Tensor | None:
        return self._ignored[1]

    def ignored(self, rows: slice = slice(None)) -> Tensor | None:
        anchors, _ = self._ignored
        return None if anchors is None else anchors[rows]

    @cached_property
    def origin(self) -> Tensor:
        return find_origin(self.plan, self.refs.units, self.ignored_refs)

    def spans(self) -> Iterator[slice]:
        return (slice(first, min(first + self.size, len(self.x))) for first in range(0, len(self.x), self.size))

    def kept_slopes(self, rows: slice) -> Tensor | None:
        return self.kept.slopes[rows] if rows.start < len(self.kept.slopes) else None

    def near_pairs(self, rows: slice) -> NearPairs:
        """The block's record if that is kept, else an empty one."""
        kept, count = self.kept, rows.stop - rows.start
        if rows.start < len(kept.leaders):
            return NearPairs(kept.leaders[rows], kept.ref_leaders[rows.start // self.size], kept.direct[rows])
        return NearPairs(
            leaders=kept.leaders.new_empty(count),
            ref_leaders=kept.leaders.new_empty(len(kept.ref_labels)),
            direct=kept.direct.new_empty((count, DIRECT_PAIRS)),
        )

    def operands(self, rows: slice) -> Operands:
        if self.plan.mirrored:
            return self.refs.rows(rows)
        anchors = allocate_operands(self.plan, self.x[rows])
        normalize(self.plan, self.x[rows], self.ignored(rows), out=anchors)
        if self.plan.measure != "dot":
            move_to_origin(anchors, self.origin)
        return anchors

    @cached_property
    def _mask(self) -> Callable[[slice], PairMask]:
        own = torch.arange(len(self.x), device=self.x.device) if self.plan.mirrored else self.self_index
        return masks_by_block(
            self._labels,
            self.kept.ref_labels,
            own=None if own is None else own.long(),
            ignore_index=self.plan.ignore_index,
            dtype=self.numbers.dtype,
        )

    def scores(self, rows: slice, anchors: Operands, *, near: NearPairs) -> Tensor:
        return scores(self.plan, anchors, self.refs, self._mask(rows), near=near)

    def pooled(self, rows: slice, matrix: Tensor, mask: PairMask | None = None) -> PooledBlock:
        *scalars, epsilon = self.numbers
        numbers = scalars if self.table is None else self.table[:, rows, None].unbind()
        return PooledBlock(self.plan, matrix, mask or self._mask(rows), numbers=numbers, epsilon=epsilon)

    def mine(
        self, rows: slice, anchors: Operands, *, near: NearPairs, slopes: Tensor | None, kinds: Tensor | None = None
    ) -> list[Tensor]:
        """Each anchor's two parts of the loss and what they add to their divisors, all [T, 1].

        Fills `near`, the [T, M] `slopes` and the [3, T] `kinds` of triplet.
        """
        plan, mask = self.plan, self._mask(rows)
        matrix = scores(plan, anchors, self.refs, mask, near=near)
        if plan.mining == "pooled":
            pooled = self.pooled(rows, matrix, mask)
            if slopes is not None:
                slopes.copy_(matrix) if weighs_late(plan) else pooled.fill_slopes(slopes)
            return [*pooled.parts, *pooled.counts]
        margin, lower, upper, _ = self.numbers
        block = triplets.TripletBlock(
            plan, matrix, mask, margin=margin, most_elements=self.size * matrix.shape[1], kinds=kinds, slopes=slopes
        )
        if plan.mining == "batch_hard":
            loss, count = triplets.batch_hard(block, hardest=self.kept.hardest[rows])
        elif plan.mining == "nearest_semihard":
            loss, count = triplets.nearest_semihard(block)
        else:
            loss, count = triplets.window(block, lower=lower, upper=upper)
        return [loss, torch.zeros_like(loss), count, count]

    def share_divisor(self, rows: slice, slopes: Tensor | None, divisors: Tensor) -> None:
        """Where the positives have a divisor of their own, scale them so that the negatives' serves for both."""
        if self.plan.split and slopes is not None and not weighs_late(self.plan):
            of_positives, of_negatives = divisors
            self._mask(rows).scale_positives(slopes, of_negatives / of_positives)
