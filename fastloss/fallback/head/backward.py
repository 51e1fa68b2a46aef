"""A head's backward pass: two products for each tile of the other classes, then the targets' terms."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core import outputs
from fastloss.core.plans import FIELDS, OTHERS, TOTAL, HeadPlan, RowUpdate
from fastloss.fallback.common import add_rows, mask_or_none, on_host, zero_rows
from fastloss.fallback.cpu import on_huge_pages
from fastloss.fallback.head.lse import NOT_SMOOTHED, KeptTiles, OtherClasses
from fastloss.fallback.head.targets import Batch, HeadGradients, Places, RowState
from fastloss.fallback.head.tiles import ClassTile
from fastloss.fallback.head.update import update_rows
from fastloss.fallback.products import fit_range, product, times
from fastloss.formulas import xp


def allocate_head_backward(plan: HeadPlan, *tensors: Tensor) -> list[Tensor]:
    return [on_huge_pages(gradient) for gradient in outputs.allocate_head_backward(plan, *tensors)]


def head_backward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    d_rows: Tensor | None,
    d_matrix: Tensor | None,
    places: Tensor,
    state: Tensor,
    *kept: Tensor,
) -> None:
    out = HeadGradients._make(results)
    if not len(x) or (classes is not None and not plan.compact):
        out.weight.zero_()
        out.bias.zero_()
    if not len(x):
        return
    batch = Batch(plan, x, Places._make(places), RowState._make(state))
    d_rows = state.new_zeros((FIELDS, len(x))) if d_rows is None else zero_rows(d_rows.T, batch.ignored).T
    others = OtherClasses(batch, weight, bias=bias, classes=classes, kept=KeptTiles._make(kept))
    d_scaled = torch.zeros_like(others.scaled)
    for tile in others.tiles(find_norms=False):
        _add_tile(others, tile, _logit_gradient(others, tile, d_rows, d_matrix), d_scaled=d_scaled, out=out)
    batch.backward(weight, d_rows=d_rows, d_scaled=d_scaled, out=out)

    if (idle := _all_ignored(batch)) is not None:
        out.weight.masked_fill_(idle, 0.0)
        out.bias.masked_fill_(idle, 0.0)


def head_update(
    plan: HeadPlan,
    update: RowUpdate,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    d_rows: Tensor,
    places: Tensor,
    state: Tensor,
    *kept: Tensor,
) -> None:
    """Step the classes in use by the gradient that `head_backward` would give them, while each tile is in the cache."""
    batch = Batch(plan, x, Places._make(places), RowState._make(state))
    d_rows, idle = zero_rows(d_rows.T, batch.ignored).T, _all_ignored(batch)
    others = OtherClasses(batch, weight, bias=bias, classes=classes, kept=KeptTiles._make(kept))
    terms = batch.gradients(weight, d_rows=d_rows, d_scaled=torch.zeros_like(others.scaled)).weight
    for tile in others.tiles(find_norms=False):
        matrix, by_row = _logit_gradient(others, tile, d_rows, None)
        dw = torch.empty_like(tile.weight)
        _weight_gradient(tile, matrix, others.scaled * by_row, out=dw)
        dw = dw.reshape(-1, *weight.shape[1:])
        _add_targets(dw if idle is None else dw.masked_fill_(idle, 0.0), batch.places.slot - tile.span.start, terms)
        update_rows(update, dw, rows=None if classes is None else classes[tile.span], first=tile.span.start)


def _all_ignored(batch: Batch) -> Tensor | None:
    """Then the loss is 0, and a weight that is not finite must not reach the gradients."""
    return None if batch.ignored is None else mask_or_none(batch.ignored.all())


def _add_targets(dw: Tensor, slots: Tensor, terms: Tensor) -> None:
    """Those whose slot is one of this tile's."""
    inside = (slots >= 0) & (slots < len(dw))
    if on_host(dw):
        add_rows(dw, slots[inside], terms[inside])
    else:
        add_rows(dw, slots.clamp(0, len(dw) - 1), zero_rows(terms, ~inside))


class _LogitGradient(NamedTuple):
    """The gradient of a tile's logits, times the tile's factors, is matrix * by_row.T."""

    matrix: Tensor  # [T * K, B], an operand
    by_row: Tensor  # [B, 1]


def _logit_gradient(others: OtherClasses, tile: ClassTile, d_rows: Tensor, d_matrix: Tensor | None) -> _LogitGradient:
    state, dtype = others.batch.state, others.tiling.backward
    if d_matrix is not None and others.plan.matrix:
        gradient = d_matrix[:, tile.span].T.clone(memory_format=torch.contiguous_format)
    else:
        values, offset, slopes = others.for_backward(tile)
        # A total is at least 1, or 0 with no other class.
        by_row = (offset - state.offset).exp2_() * d_rows[OTHERS] / state.total.clamp(min=1.0)
        if not others.plan.smooth:
            return _LogitGradient(values.to(dtype), by_row[:, None])
        values = values.to(by_row.dtype)
        gradient = torch.addcmul(others.smoothing(tile, d_rows[TOTAL]), values, by_row)
        gradient *= xp.above(values, NOT_SMOOTHED) if slopes is None else slopes
    matrix, factor = fit_range(times(gradient, tile.factors), dtype)
    return _LogitGradient(matrix, times(torch.ones_like(state.total)[:, None], factor))


def _add_tile(
    others: OtherClasses, tile: ClassTile, gradient: _LogitGradient, *, d_scaled: Tensor, out: HeadGradients
) -> None:
    plan, (matrix, by_row) = others.plan, gradient
    scattered = others.classes is not None and not plan.compact
    if plan.need_x:
        d_scaled.addcmul_(product(matrix.T, tile.operand.to(matrix.dtype)), by_row)
    if plan.need_bias:
        _store(out.bias, tile, product(matrix.to(by_row.dtype), by_row)[:, 0], scattered=scattered)
    if plan.need_weight:
        direct = not scattered and out.weight.dtype == by_row.dtype
        direct = direct and (out.weight.ndim == 2 or out.weight.is_contiguous())
        dw = out.weight[tile.span].flatten(0, -2) if direct else torch.empty_like(tile.weight)
        _weight_gradient(tile, matrix, others.scaled * by_row, out=dw)
        if not direct:
            _store(out.weight, tile, dw.reshape(-1, *out.weight.shape[1:]), scattered=scattered)


def _weight_gradient(tile: ClassTile, matrix: Tensor, x: Tensor, *, out: Tensor) -> None:
    """matrix @ x, then the Jacobian of the weights' normalisation."""
    operand, factor = fit_range(x, matrix.dtype)
    # In the weight's own layout, since passes over two layouts at once are slow.
    dw = product(matrix, operand) if out.stride(1) == 1 else product(operand.T, matrix.T).T
    dw = times(dw, factor, tile.inverse_norms if tile.factors is None else None)
    if tile.inverse_norms is None:
        out.copy_(dw)
        return
    dw = dw.to(out.dtype)
    radial = torch.mul(dw, tile.weight, out=out).sum(1, keepdim=True) * tile.inverse_norms
    torch.addcmul(dw, radial * -tile.inverse_norms, tile.weight, out=out)


def _store(gradient: Tensor, tile: ClassTile, values: Tensor, *, scattered: bool) -> None:
    if scattered and tile.ids is not None:
        add_rows(gradient, tile.ids, zero_rows(values, tile.padding).to(gradient.dtype))
    else:
        gradient[tile.span] = values
