"""A head's work on each row and its own class, before and after the tiles of the other classes."""

import torch
from torch import Tensor

from fastloss import checks
from fastloss.checks import Number
from fastloss.fallback import arrays as xp
from fastloss.fallback.arrays import Array
from fastloss.fallback.primitives import add_rows, first_minimum, length_of, marked, without
from fastloss.formulas.geometry import cosine_and_sine, divisor, row_gradients, target_gain
from fastloss.plans import BIAS, COS, COUNT, ELSEWHERE, GAIN, HAS_TARGET, IGNORED, SIN, HeadPlan, accumulator

# The fields of the [STATE_FIELDS, B] state that the forward pass leaves for the backward.
STATE_FIELDS = 6
ROW_FACTOR, SCALE, X_GAIN, W_GAIN = range(4)  # x times the first is x as the logits see it
TOP, SUM = 4, 5  # the others' log-sum-exp is TOP + log2(SUM), in base 2
# And of its [3, B] places: the target's row of the weight, its sub-center, and its place among the classes in use.
TARGET, CENTER, SLOT = range(3)


class Batch:
    """The embeddings, with zeros in the ignored rows, in the library that suits their size."""

    def __init__(self, plan: HeadPlan, x: Tensor, places: Array, state: Array) -> None:
        self.plan, self.numpy, self.exact = plan, not isinstance(places, Tensor), accumulator(plan.product)
        self.places, self.state, self.target = places, state, places[TARGET]
        self.absent = marked(self.target < 0)
        self.ignored = None if self.absent is None else marked(self.target == IGNORED)
        self.x = without(xp.given(x, self.exact, self.numpy), self.ignored)
        self.safe_target = xp.beside(self.target if self.absent is None else xp.maximum(self.target, 0), x)

    def own(self, parameter: Tensor) -> Array:
        """Each row's part of a weight or bias."""
        return xp.shared(xp.given(xp.take(parameter, self.safe_target), self.exact), self.numpy)

    def scaled(self) -> Array:
        return self.x * self.state[ROW_FACTOR][:, None] if self.plan.normalize_x else self.x

    def describe(self, weight: Tensor, bias: Tensor | None, classes: Tensor | None, scale: Number, rows: Array) -> None:
        """Fill the places and the state, and the statistics that need no other class."""
        plan, x, scale = self.plan, self.x, xp.number(scale, self.x)
        x_norm = xp.row_norm(x)
        x_length, w = divisor(x_norm), self.own(weight)
        x_unit = x / x_length
        if w.ndim == 3:
            self.places[CENTER] = first_minimum(-xp.row_dot(w / length_of(w), x_unit[:, None])[..., 0])[:, 0]
            w = self._at_center(w)
        else:
            self.places[CENTER] = 0
        self.places[SLOT] = self.target if classes is None else self._slots(classes)

        w_norm, stats, state = xp.row_norm(w), rows[..., None], self.state[..., None]
        x_gain, w_gain = target_gain(x_norm, w_norm, scale, plan.normalize_x, plan.normalize_weight, plan.true_norms)
        state[ROW_FACTOR], state[SCALE], state[X_GAIN], state[W_GAIN] = scale / x_length, scale, x_gain, w_gain
        rows[:] = 0.0
        stats[COS], stats[SIN] = cosine_and_sine(x_unit, w / divisor(w_norm))
        stats[GAIN], rows[HAS_TARGET] = x_gain * w_gain, 1.0
        if bias is not None:
            rows[BIAS] = self.own(bias)
        if self.absent is not None:
            xp.fill(rows, self.absent, 0.0)
        rows[COUNT] = weight.shape[0] if classes is None else xp.number((classes >= 0).sum(), x)

    def _at_center(self, w: Array) -> Array:
        return w[xp.arange(w, w.shape[0]), self.places[CENTER]]

    def _slots(self, classes: Array) -> Array:
        target, (ordered, order) = xp.shared(self.target, numpy=False), xp.shared(classes, numpy=False).sort()
        found = torch.searchsorted(ordered, target).clamp_(max=classes.shape[0] - 1)
        return xp.shared(torch.where(target < 0, target, order[found]), self.numpy)

    def add_gradients(self, weight: Tensor, upstream: Array, pulled: Array, results: list[Tensor]) -> None:
        """Finish dx from what the other classes pull, and add the targets' terms. `upstream` is [B, fields]."""
        plan, (dx, d_weight, d_bias, d_scale), state = self.plan, results, self.state[..., None]
        w, upstream = without(self.own(weight), self.absent), without(upstream, self.absent)[..., None]
        own_dx, own_dw, own_scale = row_gradients(
            *(self.x, w if w.ndim == 2 else self._at_center(w), pulled),
            *(state[X_GAIN], without(state[W_GAIN], self.absent), state[SCALE], upstream[:, COS], upstream[:, GAIN]),
            *(plan.normalize_x, plan.normalize_weight),
        )
        if plan.need_x:
            dx[:] = xp.beside(without(own_dx, self.ignored), dx)
            d_scale[:] = xp.beside(without(own_scale[:, 0], self.ignored), dx)
        destination = xp.maximum(self.places[SLOT], 0) if plan.compact else self.safe_target
        if plan.need_weight:
            own_dw = without(own_dw, self.absent)
            if w.ndim == 3:
                own_dw = own_dw[:, None] * (self.places[CENTER][:, None] == xp.arange(w, w.shape[1]))[..., None]
            add_rows(d_weight, destination, own_dw)
        if plan.need_bias:
            add_rows(d_bias, destination, upstream[:, BIAS, 0])


def find_targets(plan: HeadPlan, labels: Tensor | None, count: int, places: Array) -> None:
    """Each label's row among the `count` of this weight, or ELSEWHERE, or IGNORED."""
    if labels is None:
        places[TARGET] = ELSEWHERE
        return
    ids = xp.given(labels, torch.int64, not isinstance(places, Tensor))
    checks.label_range(ids, plan.num_classes, plan.ignore_index)
    target = xp.subtract(ids, plan.first_class, out=places[TARGET])
    if count < plan.num_classes or not xp.on_host(target):
        xp.fill(target, (target < 0) | (target >= count), ELSEWHERE)
    xp.fill(target, ids == plan.ignore_index, IGNORED)
