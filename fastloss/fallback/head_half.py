"""A tile's exponentials from a bfloat16 product, on processors that multiply it faster.

Such a product would round each logit, which costs several percent of its exponential. But oneDNN can take
a sigmoid before it rounds, and far below 0 that is `exp`. So each row's logits are shifted down there.
"""

import numpy as np
import torch
from torch import Tensor

from fastloss import arrays as xp
from fastloss.fallback.head_tiles import Exponentials, Folded, drop_targets
from fastloss.fallback.primitives import linear
from fastloss.formulas.geometry import LN_2, LOG2_E

_HEADROOM = 44.0  # how far below 0 the largest logit so far is put
_MOST_SUM = 2.0**-10  # up to here the sigmoid is `exp`, to within bfloat16's rounding
_LEAST_SUM = 2.0**-72  # and from here the smaller terms, times their factors, stay far from underflow
# Rounded operands move a logit by about sqrt(sum(x^2 w^2)) / 400. These allow scale 64 at D = 512.
_MOST_SPREAD = 3.2  # against the tile's weights as a whole...
_MOST_PARALLEL_SPREAD = 7.0  # ...and against one that is parallel to x, as a few may be
_SAMPLE = 256  # weights that stand for a tile
_LEADING_SHARE = 1 / 16  # of a row's sum: such a term's error would not average out, so it is found in float32


class HalfProducts:
    def __init__(self, scaled: Tensor) -> None:
        self.scaled, self.operand = scaled, scaled.bfloat16().T
        self.squares, self.lost = scaled.square(), scaled - self.operand.T
        self.parallel = (xp.row_dot(self.squares, self.squares) / xp.sum(self.squares, 1)).nan_to_num_().max()

    def exponentials(
        self, weight: Tensor, factors: Tensor | None, slots: Tensor, top: Tensor | None
    ) -> Exponentials | None:
        """None if they would not be accurate. `top` is [1, B], near the earlier tiles' log-sum-exp in base 2."""
        if factors is not None or not weight.is_contiguous():  # the quickest way to transpose, too
            weight = torch.mul(weight, 1.0 if factors is None else factors, out=weight.new_empty(weight.shape))
        sample = weight[:: -(-len(weight) // _SAMPLE)]
        energy = sample.square().mean(0)
        if factors is None:  # as if all were as long as the longest
            energy *= xp.row_norm(weight).max() ** 2 / energy.sum()
        spread, parallel = xp.row_dot(self.squares, energy).max(), self.parallel * energy.sum()
        if not (spread <= _MOST_SPREAD**2 and parallel <= _MOST_PARALLEL_SPREAD**2):
            return None
        guess = self.scaled.new_zeros(len(self.scaled)) if top is None else top[0] * LN_2
        shift = (-guess - _HEADROOM).bfloat16()
        values = linear(weight.bfloat16(), self.operand, shift, "sigmoid").float()
        shift = shift - xp.row_dot(self.lost, sample.mean(0))[:, 0]  # what rounding x took from all its logits alike
        drop_targets(values, slots, 0.0)
        sums = Folded(values).over_classes(xp.sum, values)
        least, most = sums.aminmax()
        if not (most < _MOST_SUM and (top is not None or least > _LEAST_SUM)):
            return None

        leading = (sums if top is None else sums + (guess + shift).exp_())[0] * _LEADING_SHARE
        (classes,) = ((values - leading).amax(1) > 0).nonzero(as_tuple=True)
        if len(classes):
            flat = np.flatnonzero(xp.take(values, classes).numpy() > leading.numpy())
            places, rows = map(torch.from_numpy, np.divmod(flat, len(shift)))
            classes = classes[places]
            exact = xp.row_dot(xp.take(weight, classes), xp.take(self.scaled, rows))[:, 0].add_(shift[rows]).exp_()
            sums[0].index_add_(0, rows, exact - values[classes, rows])
            values[classes, rows] = exact
        return Exponentials(values, shift[None] * -LOG2_E, sums)
