"""The base of the classification modules."""

from typing import Any, ClassVar

from torch import Tensor

from fastloss import checks
from fastloss.checks import Labels
from fastloss.losses.classification import check_inputs, checked_scale
from fastloss.losses.head import Head, HeadResult
from fastloss.losses.matrices import plain_logits
from fastloss.nn.weighted import WeightedLoss


class ClassificationHead(WeightedLoss):
    """Called as `head(x, labels)`. Keywords in the call replace the attributes for that call."""

    call_only = ("classes",)
    takes_sub_centers: ClassVar[bool] = False

    def __init__(self, num_classes: int, embedding_size: int, *, sub_centers: int = 1, **options: Any) -> None:
        super().__init__(num_classes, embedding_size)
        self.sub_centers = checks.integer("sub_centers", sub_centers, at_least=1)
        if sub_centers > 1 and not self.takes_sub_centers:
            raise ValueError(f"sub_centers needs CosFace, ArcFace or MarginSoftmax, got {type(self).__name__}")
        self._create_weight((num_classes,) if sub_centers == 1 else (num_classes, sub_centers), options)
        self.reset_parameters()

    def forward(self, x: Tensor, labels: Labels, **overrides: Any) -> HeadResult:
        return self._loss(x, labels, self._options(overrides))

    def _loss(self, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        return type(self).function(x, self.weight, labels, **options)

    def logits(self, x: Tensor) -> Tensor:
        """[B, C] scores without the margin."""
        check_inputs(x, self.weight, sub_centers=True)
        return plain_logits(x, self.weight, self._plain_head(x))

    def _plain_head(self, x: Tensor) -> Head:
        scale = self._option("scale")
        return Head(None if scale is None else checked_scale(scale, x))
