"""The other classes' share of a head's gradients: two products a tile."""

from torch import Tensor

from fastloss import arrays as xp
from fastloss.arrays import Array
from fastloss.fallback.head_sweep import EXCLUDED, Sweep
from fastloss.fallback.head_targets import SUM, TOP
from fastloss.fallback.head_tiles import Folded, Tile
from fastloss.fallback.primitives import add_rows, product, without
from fastloss.plans import OTHERS, TOTAL


def tile_gradients(sweep: Sweep, upstream: Array, d_matrix: Tensor | None, d_weight: Tensor, d_bias: Tensor) -> Array:
    """Fills the gradients of the weight and the bias, and returns what the weights pull each row towards."""
    plan, saved, upstream = sweep.plan, sweep.saved, xp.beside(upstream, d_weight)
    slope = upstream[:, OTHERS] / xp.maximum(sweep.state[SUM], 1.0)  # a sum is at least 1, or 0 with no other class
    shift = xp.contiguous(upstream[:, TOTAL]) if plan.smooth else None
    operand, pulled = xp.cast(sweep.scaled, saved.kept), xp.zeros_like(sweep.scaled)
    scattered = sweep.classes is not None and not plan.compact
    if scattered:
        d_weight[...], d_bias[...] = 0.0, 0.0
    in_place = plan.need_weight and not scattered and d_weight.dtype == pulled.dtype
    in_place = in_place and (d_weight.ndim == 2 or (isinstance(d_weight, Tensor) and d_weight.is_contiguous()))

    for tile in sweep.tiles():
        if d_matrix is None or not plan.matrix:
            gradient = _logit_gradient(sweep, tile, slope, shift)
        else:
            gradient = xp.empty(operand, (tile.weight.shape[0], operand.shape[0]), sweep.batch.exact)
            gradient[:] = d_matrix[:, tile.span].T
        if plan.need_bias:
            _store(d_bias, tile, xp.sum(gradient, 1)[:, 0], scattered)
        factors = saved.factors[tile.columns] if plan.normalize_weight else None
        gradient = xp.cast(gradient if factors is None else xp.multiply(gradient, factors, out=gradient), operand)
        if plan.need_x:
            own = xp.cast(tile.weight, operand)
            pulled += product(own.T, gradient).T if _by_columns(own) else product(gradient.T, own)
        if in_place:
            _push(gradient, operand, tile.weight, factors, d_weight[tile.span].reshape(tile.weight.shape))
        elif plan.need_weight:
            pushed = _push(gradient, operand, tile.weight, factors, xp.empty_like(tile.weight))
            _store(d_weight, tile, pushed.reshape(-1, *d_weight.shape[1:]), scattered)
    return pulled


def _by_columns(weight: Array) -> bool:
    """Weights stored [D, C] keep their layout, and the products are turned to suit it."""
    return isinstance(weight, Tensor) and weight.stride(1) != 1


def _logit_gradient(sweep: Sweep, tile: Tile, slope: Array, shift: Array) -> Array:
    """[T * K, B]. `shift` is smoothing's constant for each row."""
    if sweep.keeps(tile):
        kept, offset = sweep.saved.kept[tile.columns], sweep.saved.offsets[tile.number]
    else:
        kept, offset, _, _ = sweep.exponentials(tile, *sweep.logits(tile))
    factor, values = xp.exp2(offset - sweep.state[TOP]) * slope, xp.cast(kept, slope)
    if shift is not None:
        return xp.add_product(shift, values, factor) * xp.above(values, EXCLUDED)
    folded = Folded(values)
    wide = folded.view(values)
    return xp.multiply(wide, folded.repeated(factor), out=None if values is kept else wide).reshape(kept.shape)


def _push(gradient: Array, operand: Array, weight: Array, factors: Array, out: Array) -> Array:
    """gradient @ operand, then the Jacobian of the normalisation if there are `factors`."""
    direct = factors is None and out.dtype == operand.dtype
    if _by_columns(weight):
        pushed = product(operand.T, gradient.T, out=out.T if direct else None).T
    else:
        pushed = product(gradient, operand, out=out if direct else None)
    if factors is not None:
        pushed = xp.cast(pushed, out)
        radial = xp.sum(xp.multiply(pushed, weight, out=out), 1) * factors
        xp.add_product(pushed, radial * -factors, weight, out=out)
    elif not direct:
        out[:] = pushed
    return out


def _store(gradient: Tensor, tile: Tile, values: Array, scattered: bool) -> None:
    if scattered:
        add_rows(gradient, tile.ids, xp.cast(without(values, tile.padding), gradient))
    else:
        gradient[tile.span] = values
