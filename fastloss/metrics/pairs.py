"""How well one threshold on the cosine tells genuine pairs from impostors."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss import settings
from fastloss.core import checks
from fastloss.core.checks import Labels, Rule
from fastloss.core.plans import SEGMENT, accumulator
from fastloss.metrics.inputs import labelled_rows, require_finite
from fastloss.metrics.roc import EVERY_COSINE, GENUINE, IMPOSTOR, Curve, Tally, Verification
from fastloss.ops.operators import backend_module
from fastloss.ops.search import Advance, plan_search, searching
from fastloss.search import paired_cosines

_RATE = Rule("above 0 and below 1", lambda rate: 0 < rate < 1)
_COPIES = 8  # of a kept score, while it is sorted
_PAIRS_A_SAMPLE = 2048  # a listed pair costs as much as a hundred of a product's

Rates = float | Iterable[float] | None


def verification(
    x: Tensor,
    labels: Labels | None = None,
    *,
    pairs: Tensor | None = None,
    same: Tensor | None = None,
    far: Rates = None,
    ignore_index: int = -100,
    progress: bool = True,
) -> Verification:
    """The true accept rate (TAR) at chosen false accept rates (FAR), their thresholds, and the equal error rate (EER).

    A pair is accepted if its cosine is at least the threshold. TAR is the share of the genuine pairs that are
    accepted, and FAR that of the impostor pairs.

    Args:
        x: [N, D] embeddings.
        labels: [N] ids. A pair is genuine if its two rows have the same one.
        pairs: [P, 2] rows of `x`, such as a protocol's list of trials. By default every two rows are a pair.
        same: [P] booleans that say which listed pairs are genuine, in place of `labels`.
        far: One or several rates, each at least 1 / (the number of impostor pairs). By default, every power of ten
            that is.
        ignore_index: The label of rows that take no part.
        progress: Whether work that takes over two seconds shows a bar on stderr.

    Example:
        >>> labels = torch.arange(400) // 4
        >>> x = torch.randn(100, 64)[labels] + 0.1 * torch.randn(400, 64)
        >>> result = fastloss.metrics.verification(x, labels, far=[1e-2, 1e-4])
        >>> result.tar[1e-4], result.eer
        (1.0, 0.0)
    """
    checks.flag("progress", progress)
    if (labels is None) == (same is None) or (same is not None and pairs is None):
        raise ValueError("verification needs either labels, or pairs= with same=")
    if pairs is not None:
        return _listed(x, *_checked_trials(x, labels, pairs, same, ignore_index), far, progress)
    assert labels is not None
    x, labels = labelled_rows("x", x, "labels", labels, ignore_index)
    labels, order = labels.cpu().sort(stable=True)
    groups = _Groups(torch.searchsorted(labels, labels, right=True))
    return _every_pair(x[order.to(x.device)], groups, _checked_rates(far, groups.totals()), progress)


def _checked_rates(far: Rates, totals: tuple[int, int]) -> list[float]:
    genuine, impostors = totals
    if not (genuine and impostors):
        raise ValueError(
            f"verification needs pairs of both kinds, got {genuine} genuine and {impostors} impostor pairs"
        )
    if far is None:
        return [float(f"1e-{digits}") for digits in range(1, len(str(impostors)))]
    listed = far.tolist() if isinstance(far, Tensor) else far
    rates = [checks.constant("far", rate, _RATE) for rate in (listed if isinstance(listed, Iterable) else [listed])]
    if (least := min(rates, default=1.0)) < 1 / impostors:
        raise ValueError(f"far={least:g} needs at least {math.ceil(1 / least):,} impostor pairs, got {impostors:,}")
    return rates


def _checked_trials(
    x: Tensor, labels: Labels | None, pairs: Tensor, same: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The pairs that take part, and which of them are genuine."""
    checks.embeddings("x", x)
    pairs = checks.integers("pairs", pairs, x).long()
    if pairs.dim() != 2 or pairs.shape[1] != 2:
        raise ValueError(f"pairs must have shape [P, 2], got {list(pairs.shape)}")
    if len(outside := pairs[(pairs < 0) | (pairs >= len(x))]):
        raise ValueError(f"pairs must hold rows of x, in [0, {len(x)}), got {int(outside[0])}")
    if labels is None:
        same = torch.as_tensor(same, device=x.device)
        if same.shape != pairs.shape[:1] or ((same != 0) & (same != 1)).any():
            raise ValueError(f"same must hold {len(pairs)} booleans, or 0 and 1, got {same}")
    else:
        ids = checks.labels("labels", labels, x).long()[pairs]
        used = (ids != checks.integer("ignore_index", ignore_index)).all(1)
        pairs, same = pairs[used], ids[used, 0] == ids[used, 1]
    require_finite("x", x, x.new_zeros(len(x), dtype=torch.bool).index_fill_(0, pairs.flatten(), True))
    return pairs, same.bool()


def _listed(x: Tensor, pairs: Tensor, same: Tensor, far: Rates, progress: bool) -> Verification:
    genuine, impostors = pairs[same], pairs[~same]
    rates = _checked_rates(far, (len(genuine), len(impostors)))
    with searching(x, "verification", len(pairs), progress) as advance:
        result = _listed_curve(x, genuine, impostors, rates, advance).result(rates)
    assert result is not None
    return result


def _listed_curve(x: Tensor, genuine: Tensor, impostors: Tensor, rates: list[float], advance: Advance) -> Curve:
    tally = Tally(x.new_tensor([EVERY_COSINE], dtype=accumulator(x.dtype)), capacity=len(genuine) + len(impostors))
    elements = min(2**18 if x.is_cpu else 2**24, settings.workspace_limit() // 64)
    for kind, pairs in ((GENUINE, genuine), (IMPOSTOR, impostors)):
        for part in pairs.split(max(elements // x.shape[1], 1)):
            tally.add(kind, paired_cosines(x.index_select(0, part[:, 0]), x.index_select(0, part[:, 1])))
            advance(len(part))
    return tally.curve((len(genuine), len(impostors)), rates)


class _Groups(NamedTuple):
    """Of rows that are sorted by label. A row pairs with the later ones: its group's, and then the impostors."""

    ends: Tensor  # [N], on the host: where each row's group ends

    def spans(self, kind: int) -> Tensor:
        """[N, 2]: where each row's partners of this kind start and stop. Neither column ever falls."""
        rows = torch.arange(len(self.ends), device="cpu")
        bounds = (rows + 1, self.ends) if kind == GENUINE else (self.ends, torch.full_like(rows, len(rows)))
        return torch.stack(bounds, 1)

    def totals(self) -> tuple[int, int]:
        return int(self.spans(GENUINE).diff().sum()), int(self.spans(IMPOSTOR).diff().sum())

    def sample(self, kind: int, size: int) -> Tensor:
        """[size, 2] pairs of this kind, drawn uniformly and alike in every call."""
        spans = self.spans(kind)
        passed = spans.diff()[:, 0].cumsum(0)
        draws = torch.randint(int(passed[-1]), (size,), generator=torch.Generator().manual_seed(kind), device="cpu")
        rows = torch.searchsorted(passed, draws, right=True)
        return torch.stack([rows, spans[rows, 1] - (passed[rows] - draws)], 1)

    def tiles(self, kind: int, rows: int, columns: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Those that hold pairs of this kind, with each row's span of the tile's columns."""
        for number, spans in enumerate(self.spans(kind).split(rows)):
            start, stop = int(spans[0, 0]), int(spans[-1, 1])
            for first in range(start - start % 16, stop, columns):  # aligned, so that no kernel is compiled again
                width = min(columns, stop - first)
                yield (
                    slice(number * rows, (number + 1) * rows),
                    slice(first, first + width),
                    (spans - first).clamp(0, width),
                )


def _every_pair(x: Tensor, groups: _Groups, rates: list[float], progress: bool) -> Verification:
    """A sample says where the thresholds are likely to be. If it was wrong, or a tally overflows, passes narrow in."""
    totals, plan = groups.totals(), plan_search(x, x, k=1)
    backend, exact = backend_module(plan.backend), accumulator(plan.product)
    capacity = max(settings.workspace_limit() // 2 // (_COPIES * exact.itemsize), 2**10)
    # Strips are low, as each computes its square on the diagonal twice. At worst every score of a tile is kept.
    elements = min(2**20 if plan.on_host else 2**27, settings.workspace_limit() // 2 // (5 * exact.itemsize))
    rows = max(min(512 if plan.on_host else 2048, math.isqrt(elements)) // SEGMENT, 1) * SEGMENT
    columns = max(elements // rows // SEGMENT, 1) * SEGMENT

    size = max(min(sum(totals) // _PAIRS_A_SAMPLE, capacity // 4), 1)
    genuine, impostors = (groups.sample(kind, size).to(x.device) for kind in (GENUINE, IMPOSTOR))
    windows, result = _listed_curve(x, genuine, impostors, [], lambda _: None).likely_windows(rates, size), None
    while result is None:
        with searching(x, "verification", sum(totals), progress) as advance:
            left, right = (backend.search_operand(plan, x, left=side) for side in (True, False))
            tally = Tally(x.new_tensor(windows, dtype=exact), capacity)
            for kind in (GENUINE, IMPOSTOR):
                for own, others, spans in groups.tiles(kind, rows, columns):
                    count = int(spans.diff().sum())
                    whole = count == len(spans) * (others.stop - others.start)
                    cut = None if whole else spans.to(x.device, torch.int32)
                    above, inside = backend.sift(left.part(own), right.part(others), spans=cut, windows=tally.windows)
                    tally.add(kind, inside, above)
                    advance(count)
            curve = tally.curve(totals, rates)
        windows, result = curve.deciding_windows(rates), curve.result(rates)
    return result
