"""The tiles of search and evaluation.

A product rounds a ragged edge differently from the rest, which would break the tie between equal rows. So tiles
are padded.
"""

import torch
from torch import Tensor

from fastloss.core.plans import SEGMENT, Operand, SearchPlan, accumulator
from fastloss.fallback import cpu
from fastloss.fallback.common import divisors_of, on_host
from fastloss.fallback.products import product


def search_operand(plan: SearchPlan, x: Tensor, *, left: bool) -> Operand:
    rows = x.to(accumulator(plan.product)).contiguous()
    return Operand(rows / divisors_of(rows, plan.normalize), None)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    missing = -len(rows) % multiple
    return torch.nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows


def segment_scores(
    plan: SearchPlan, queries: Operand, gallery: Operand, *, bias: Tensor | None, floors: Tensor
) -> tuple[Tensor, Tensor]:
    scores = product(queries.values, _padded(gallery.values, plan.columns).T)
    if bias is not None:
        scores[:, : gallery.count] += bias
    scores[:, gallery.count :] = -torch.inf
    scores = scores.unflatten(1, (-1, SEGMENT))
    return scores, scores.amax(2)


def sift(left: Operand, right: Operand, *, spans: Tensor | None, windows: Tensor) -> tuple[Tensor, Tensor]:
    scores = product(_padded(left.values, SEGMENT), _padded(right.values, SEGMENT).T)[: left.count, : right.count]
    if spans is not None:
        columns = torch.arange(right.count, dtype=spans.dtype, device=spans.device)
        scores.masked_fill_((columns < spans[:, :1]) | (columns >= spans[:, 1:]), -torch.inf)
    if on_host(scores):
        return cpu.sifted(scores, windows)
    above, inside = [], torch.zeros_like(scores, dtype=torch.bool)
    for low, high in windows:
        over = scores >= high
        inside |= (scores >= low) ^ over
        above.append(over.count_nonzero())
    return torch.stack(above), scores[inside]
