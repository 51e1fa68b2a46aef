"""Cross-entropy with a weight for each class, as `F.cross_entropy` defines it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core import checks
from fastloss.core.head import Subset
from fastloss.core.plans import COUNT, HAS_TARGET, OTHERS, TOTAL
from fastloss.distributed.exchange import reduced


class ClassWeights(NamedTuple):
    own: Tensor  # [B], of each row's target
    # For smoothing, which weighs every class in use.
    relative: Tensor | None = None  # this rank's, divided by `largest` to fit half precision
    largest: Tensor | float = 1.0
    total: Tensor | float = 0.0  # over all ranks

    def losses(self, rows: Tensor, cross_entropy: Tensor, target: Tensor | None, smoothing: float) -> Tensor:
        """From each row's plain cross-entropy, and with smoothing its target's logit."""
        losses, counted = self.own * cross_entropy, rows[HAS_TARGET] > 0
        if target is not None:
            # Not cross_entropy + target, whose slopes in the target would cancel.
            log_sum = torch.logaddexp(rows[OTHERS].where(counted, 0.0), target)
            spread = losses + (self.total - self.own) * log_sum - self.largest * rows[TOTAL]
            losses = (1 - smoothing) * losses + smoothing * spread / rows[COUNT].detach().clamp(min=1.0)
        return losses.where(counted, 0.0)

    def divisor(self, rows: Tensor) -> Tensor:
        total = self.own.where(rows[HAS_TARGET] > 0, 0.0).sum()
        return total.where(total > 0, 1.0)


def checked_weights(
    class_weight: Tensor, weight: Tensor, labels: Tensor, subset: Subset, *, dtype: torch.dtype, smooth: bool
) -> ClassWeights:
    count = weight.shape[0] if subset.num_classes is None else subset.num_classes
    checks.floats("class_weight", class_weight)
    checks.same_device("class_weight", class_weight, labels)
    if class_weight.shape != (count,):
        raise ValueError(f"class_weight must have shape [{count}], one for each class, got {list(class_weight.shape)}")
    if class_weight.requires_grad:
        raise ValueError("class_weight gets no gradient, but the tensor given requires one; detach it")
    checks.require(checks.NON_NEGATIVE.holds(class_weight), f"class_weight must be {checks.NON_NEGATIVE.wanted}")

    own = class_weight[labels.long().clamp(0, count - 1)].to(dtype)
    if not smooth:
        return ClassWeights(own)
    in_use = class_weight[subset.first_class : subset.first_class + weight.shape[0]].to(dtype)
    if subset.ids is not None:
        in_use = in_use[subset.ids].where(subset.ids >= 0, 0.0)
    total = in_use.sum() if subset.group is None else reduced(in_use.sum(), subset.group)
    largest = class_weight.amax().to(dtype).clamp(min=1e-30)
    return ClassWeights(own, relative=in_use / largest, largest=largest, total=total)
