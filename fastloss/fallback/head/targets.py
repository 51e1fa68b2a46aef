"""Each row against its own class, apart from the tiles of the other classes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import Number
from fastloss.core.plans import BIAS, COS, COUNT, ELSEWHERE, GAIN, HAS_TARGET, IGNORED, SIN, HeadPlan, accumulator
from fastloss.fallback.common import add_rows, as_tensor, divisors_of, mask_or_none, zero_rows
from fastloss.formulas import xp
from fastloss.formulas.geometry import cosine_and_sine, divisor, row_gradients, target_gain


class Places(NamedTuple):
    """Where each row's target is. All are [B]."""

    row: Tensor  # of the weight, or ELSEWHERE, or IGNORED
    center: Tensor  # the nearest of its sub-centers
    slot: Tensor  # among the classes in use


class RowState(NamedTuple):
    """What the forward pass leaves for the backward. All are [B]."""

    x_factor: Tensor  # scale / |x|
    scale: Tensor
    x_gain: Tensor
    w_gain: Tensor
    offset: Tensor  # in base 2, the other classes' log-sum-exp is offset + log2(total)
    total: Tensor


class HeadGradients(NamedTuple):
    """Each is empty if nobody needs it."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    scale: Tensor  # [B], each row's share


def find_targets(plan: HeadPlan, labels: Tensor | None, count: int, *, out: Tensor) -> None:
    """Each label's row among the `count` of this weight."""
    if labels is None:
        out.fill_(ELSEWHERE)
        return
    labels = labels.long()
    checks.label_range(labels, plan.num_classes, plan.ignore_index)
    torch.sub(labels, plan.first_class, out=out)
    out.masked_fill_((out < 0) | (out >= count), ELSEWHERE).masked_fill_(labels == plan.ignore_index, IGNORED)


class Batch:
    """The embeddings, with zeros in the ignored rows, and their targets."""

    def __init__(self, plan: HeadPlan, x: Tensor, places: Places, state: RowState) -> None:
        self.plan, self.places, self.state = plan, places, state
        self.no_target = mask_or_none(places.row < 0)
        self.ignored = None if self.no_target is None else mask_or_none(places.row == IGNORED)
        self.x = zero_rows(x.to(accumulator(plan.product)), self.ignored)
        self._rows = places.row.clamp(min=0)

    def scaled(self) -> Tensor:
        """x as the logits see it."""
        return self.x * self.state.x_factor[:, None] if self.plan.normalize_x else self.x

    def _of_targets(self, parameter: Tensor) -> Tensor:
        return parameter.index_select(0, self._rows).to(self.x.dtype)

    def _at_center(self, w: Tensor) -> Tensor:
        return w if w.ndim == 2 else w[torch.arange(len(w), device=w.device), self.places.center]

    def forward(
        self, weight: Tensor, *, bias: Tensor | None, classes: Tensor | None, scale: Number, rows: Tensor
    ) -> None:
        """Fill the places, the state and those of the `rows` of statistics that need no other class."""
        plan, places, state, scale = self.plan, self.places, self.state, as_tensor(scale, self.x)
        x_norm, w = xp.row_norm(self.x), self._of_targets(weight)
        x_divisor = divisor(x_norm)
        x_unit = self.x / x_divisor
        places.center[:] = xp.row_dot(w / divisors_of(w), x_unit[:, None])[..., 0].argmax(1) if w.ndim == 3 else 0
        places.slot[:] = places.row if classes is None else _slots(places.row, classes)

        w = self._at_center(w)
        w_norm = xp.row_norm(w)
        cos, sin = cosine_and_sine(x_unit, w / divisor(w_norm))
        x_gain, w_gain = target_gain(
            x_norm[:, 0],
            w_norm[:, 0],
            scale,
            normalize_x=plan.normalize_x,
            normalize_weight=plan.normalize_weight,
            true_norms=plan.true_norms,
        )
        state.x_factor[:], state.scale[:] = scale / x_divisor[:, 0], scale
        state.x_gain[:], state.w_gain[:] = x_gain, w_gain
        rows.zero_()
        rows[COS], rows[SIN], rows[GAIN], rows[HAS_TARGET] = cos[:, 0], sin[:, 0], x_gain * w_gain, 1.0
        if bias is not None:
            rows[BIAS] = self._of_targets(bias)
        if self.no_target is not None:
            rows.masked_fill_(self.no_target, 0.0)
        rows[COUNT] = weight.shape[0] if classes is None else (classes >= 0).sum()

    def backward(self, weight: Tensor, *, d_rows: Tensor, d_scaled: Tensor, out: HeadGradients) -> None:
        """Add the targets' terms to the other classes'. `d_scaled` is their gradient of `scaled()`."""
        plan, terms = self.plan, self.gradients(weight, d_rows=d_rows, d_scaled=d_scaled)
        if plan.need_x:
            out.x[:], out.scale[:] = zero_rows(terms.x, self.ignored), zero_rows(terms.scale, self.ignored)
        destination = self.places.slot.clamp(min=0) if plan.compact else self._rows
        if plan.need_weight:
            add_rows(out.weight, destination, terms.weight)
        if plan.need_bias:
            add_rows(out.bias, destination, terms.bias)

    def gradients(self, weight: Tensor, *, d_rows: Tensor, d_scaled: Tensor) -> HeadGradients:
        """Each row's own, and what it adds to those of its target's weight and bias."""
        plan, state = self.plan, self.state
        w = zero_rows(self._at_center(self._of_targets(weight)), self.no_target)
        d_rows = zero_rows(d_rows.T, self.no_target).T
        dx, dw, d_scale = row_gradients(
            self.x,
            w,
            d_scaled,
            x_gain=state.x_gain[:, None],
            w_gain=zero_rows(state.w_gain[:, None], self.no_target),
            scale=state.scale[:, None],
            d_cos=d_rows[COS, :, None],
            d_gain=d_rows[GAIN, :, None],
            normalize_x=plan.normalize_x,
            normalize_weight=plan.normalize_weight,
        )
        dw = zero_rows(dw, self.no_target)
        if weight.ndim == 3:
            nearest = self.places.center[:, None] == torch.arange(weight.shape[1], device=dw.device)
            dw = dw[:, None] * nearest[..., None]
        return HeadGradients(x=dx, weight=dw, bias=d_rows[BIAS], scale=d_scale[:, 0])


def _slots(rows: Tensor, classes: Tensor) -> Tensor:
    ordered, order = classes.sort()
    found = torch.searchsorted(ordered, rows).clamp_(max=len(classes) - 1)
    return torch.where(rows < 0, rows, order[found])
