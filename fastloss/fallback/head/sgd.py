"""SGD on some rows of a parameter, a cache-sized piece at a time."""

from torch import Tensor

from fastloss.core.checks import Number
from fastloss.core.plans import accumulator
from fastloss.fallback.common import tile_elements
from fastloss.formulas.sgd import sgd_step


def sgd_rows(
    weight: Tensor, velocity: Tensor | None, rows: Tensor, gradient: Tensor, numbers: tuple[Number, ...], nesterov: bool
) -> None:
    exact, step = accumulator(weight.dtype), max(tile_elements(weight) // 8 // gradient[0].numel(), 1)
    for own, values in zip(rows.split(step), gradient.split(step), strict=True):
        before = 0.0 if velocity is None else velocity.index_select(0, own).to(exact)
        moved, after = sgd_step(weight.index_select(0, own).to(exact), before, values, *numbers, nesterov)  # type: ignore[arg-type, call-arg]
        weight.index_copy_(0, own, moved.to(weight.dtype))
        if velocity is not None:
            velocity.index_copy_(0, own, after.to(velocity.dtype))
