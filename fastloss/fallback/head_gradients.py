"""The other classes' share of a head's gradients: two products a tile."""

from torch import Tensor

from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.head_sweep import EXCLUDED, Sweep
from fastloss.fallback.head_targets import SUM, TOP
from fastloss.fallback.head_tiles import Tile
from fastloss.fallback.primitives import add_rows, product, without
from fastloss.plans import OTHERS, TOTAL


def tile_gradients(sweep: Sweep, upstream: Array, d_matrix: Array, d_weight: Array, d_bias: Array) -> Array:
    """Fills the gradients of the weight and the bias, and returns what the weights pull each row towards."""
    plan, narrow, upstream = sweep.plan, sweep.saved.kept, xp.beside(upstream, d_weight)
    slope = upstream[:, OTHERS] / xp.maximum(sweep.state[SUM], 1.0)  # a sum is at least 1, or 0 with no other class
    pulled, scattered = xp.zeros_like(sweep.scaled), sweep.classes is not None and not plan.compact
    room = xp.empty(narrow, pulled.shape)  # for a tile's share of `pulled`, then for its operand
    if scattered:
        d_weight[...], d_bias[...] = 0.0, 0.0
    in_place = plan.need_weight and not scattered and d_weight.dtype == pulled.dtype
    in_place = in_place and (d_weight.ndim == 2 or (isinstance(d_weight, Tensor) and d_weight.is_contiguous()))

    for tile in sweep.tiles():
        gradient, by_row = _logit_gradient(sweep, tile, slope, upstream, d_matrix)
        if plan.need_bias:
            _store(d_bias, tile, product(xp.cast(gradient, by_row), by_row)[:, 0], scattered)
        gradient = xp.cast(gradient, narrow)
        if plan.need_x:
            own = xp.cast(tile.weight, narrow)
            share = product(own.T, gradient).T if _by_columns(own) else product(gradient.T, own, room=room)
            xp.add_product(pulled, share, by_row, out=pulled)
        if plan.need_weight:
            out = d_weight[tile.span].reshape(tile.weight.shape) if in_place else xp.empty_like(tile.weight)
            _push(gradient, xp.multiply(sweep.scaled, by_row, out=room), tile.weight, sweep.factors(tile), out)
            if not in_place:
                _store(d_weight, tile, out.reshape(-1, *d_weight.shape[1:]), scattered)
    return pulled


def _by_columns(weight: Array) -> bool:
    """Weights stored [D, C] keep their layout, and the products are turned to suit it."""
    return isinstance(weight, Tensor) and weight.stride(1) != 1


def _logit_gradient(sweep: Sweep, tile: Tile, slope: Array, upstream: Array, d_matrix: Array) -> tuple[Array, Array]:
    """The logits' gradient times the weights' factors: a [T * K, B] matrix, and [B, 1] factors for its columns."""
    if sweep.plan.matrix:
        gradient = xp.empty(slope, (tile.weight.shape[0], slope.shape[0]))
        gradient[:] = d_matrix[:, tile.span].T
    else:
        if sweep.keeps(tile):
            kept, offset = sweep.saved.kept[tile.columns], sweep.saved.offsets[tile.number]
        else:
            kept, (offset,), _, _ = sweep.exponentials(tile, *sweep.logits(tile, sweep.products(tile)))
        by_row = xp.exp2(offset - sweep.state[TOP]) * slope
        if not sweep.plan.smooth:
            return kept, by_row[:, None]
        kept = xp.cast(kept, slope)
        gradient = xp.add_product(xp.contiguous(upstream[:, TOTAL]), kept, by_row) * xp.above(kept, EXCLUDED)
    return sweep.times_factors(tile, gradient), xp.zeros_like(slope)[:, None] + 1.0


def _push(gradient: Array, operand: Array, weight: Array, factors: Array, out: Array) -> None:
    """gradient @ operand, then the Jacobian of the normalisation if there are `factors`."""
    direct = factors is None and out.dtype == operand.dtype
    if _by_columns(weight):
        pushed = product(operand.T, gradient.T, room=out.T if direct else None).T
    else:
        pushed = product(gradient, operand, room=out if direct else None)
    if factors is not None:
        pushed = xp.cast(pushed, out)
        radial = xp.sum(xp.multiply(pushed, weight, out=out), 1) * factors
        xp.add_product(pushed, radial * -factors, weight, out=out)
    else:
        out[:] = pushed  # costs nothing if it is there already


def _store(gradient: Array, tile: Tile, values: Array, scattered: bool) -> None:
    if scattered:
        add_rows(gradient, tile.ids, xp.cast(without(values, tile.padding), gradient))
    else:
        gradient[tile.span] = values
