"""InfoNCE is a head with no margin, whose classes are the keys."""

import torch
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.checks import Number
from fastloss.distributed import exchange
from fastloss.losses.classification import cosface
from fastloss.losses.reductions import reduce_rows


def infonce(
    queries: Tensor,
    keys: Tensor,
    *,
    scale: Number = 20.0,
    symmetric: bool = False,
    reduction: str = "mean",
    process_group: "exchange.Group | None" = None,
) -> Tensor:
    """InfoNCE (van den Oord et al., 2018): each query must pick its own key from among all the keys.

    It is cross-entropy over scale * cos(queries[i], keys[j]), with row i's target in column i.

    Args:
        queries: [B, D].
        keys: [M, D] with M >= B. Row i is the match of `queries[i]`, and the rows past B are extra negatives.
        scale: The inverse of the temperature. A tensor gets a gradient.
        symmetric: Whether to average that with the loss of the first B keys against the queries, as CLIP does
            (Radford et al., ICML 2021).
        reduction: "mean" over the queries, "sum" or "none".
        process_group: Compares this rank's queries with every rank's keys, and returns the whole batch's loss.

    Example:
        >>> queries, keys = torch.randn(8, 64), torch.randn(24, 64)
        >>> loss = fastloss.infonce(queries, keys, symmetric=True)
    """
    if process_group is not None:
        return _across_ranks(queries, keys, scale, symmetric, reduction, process_group)
    _check(queries, keys, symmetric, reduction)
    loss = _pick(queries, keys, first=0, scale=scale, reduction=reduction)
    if not symmetric:
        return loss
    return (loss + _pick(keys[: queries.shape[0]], queries, first=0, scale=scale, reduction=reduction)) / 2


def _check(queries: Tensor, keys: Tensor, symmetric: bool, reduction: str) -> None:
    checks.embeddings("queries", queries)
    checks.vectors("keys", keys, queries, at_least=0)
    if keys.shape[0] < queries.shape[0]:
        raise ValueError(f"keys must have a row for each of the {queries.shape[0]} queries, got {keys.shape[0]}")
    checks.flag("symmetric", symmetric)
    checks.choice("reduction", reduction, checks.REDUCTIONS)


def _pick(rows: Tensor, candidates: Tensor, *, first: int, scale: Number, reduction: str) -> Tensor:
    """Row i's match is `candidates[first + i]`."""
    if not candidates.shape[0]:  # a head needs a class, even for no rows
        candidates = torch.nn.functional.pad(candidates, (0, 0, 0, 1))
    matches = torch.arange(first, first + rows.shape[0], device=rows.device)
    loss = cosface(rows, candidates, matches, margin=0.0, scale=scale, reduction=reduction)
    assert isinstance(loss, Tensor)
    return loss


@_compat.disable_compile
def _across_ranks(
    queries: Tensor, keys: Tensor, scale: Number, symmetric: bool, reduction: str, group: exchange.Group
) -> Tensor:
    exchange.check_group(group)

    def checked() -> list[Tensor]:
        _check(queries, keys, symmetric, reduction)
        checks.number("scale", scale, queries, checks.POSITIVE, learnable=True)
        return [keys, queries] if symmetric else [keys]

    gathered, spreads = exchange.agree(group, checked)
    directions = [
        _pick(rows, spread.gather(candidates), first=spread.own.start, scale=scale, reduction="none")
        for rows, candidates, spread in zip((queries, keys[: len(queries)]), gathered, spreads, strict=False)
    ]
    losses = torch.stack(directions).mean(0)
    return reduce_rows(losses, torch.ones_like(losses, dtype=torch.bool), reduction, process_group=group)
