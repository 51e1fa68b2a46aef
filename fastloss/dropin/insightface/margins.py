"""insightface's margins. `PartialFC_V2` reads their attributes; called, they turn cosines into logits."""

from typing import Any

import torch
from torch import Tensor

from fastloss.core.capture import Capturable


class Margin(Capturable):
    def options(self) -> dict[str, Any]:
        """As `fastloss.margin_softmax` takes them."""
        raise NotImplementedError

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A label of -1 marks a row whose class is on another rank."""
        self._note_capture()
        options, labels = self.options(), labels.view(-1, 1)
        columns = labels.clamp(min=0)
        own = logits.gather(1, columns)
        if options.get("filter_above") is not None:
            logits = logits.masked_fill(logits > options["filter_above"], 0.0)
        if "m2" in options:
            own = own + ((own.clamp(-1, 1).acos() + options["m2"]).cos() - own).detach()
        own = torch.where(labels < 0, logits.gather(1, columns), own - options.get("m3", 0.0))
        return logits.scatter(1, columns, own) * options["scale"]


def _angular(margin: float) -> dict[str, Any]:
    return {"m2": margin, "past_pi": "wrap", "straight_through": True}


class ArcFace(Margin):
    """insightface's margin for `PartialFC_V2`: the target's logit is s * cos(theta + margin), with slope s.

    Example:
        >>> margin = fastloss.dropin.insightface.ArcFace()
        >>> logits = margin(torch.rand(8, 1000), torch.arange(8))  # from cosines
    """

    def __init__(self, s: float = 64.0, margin: float = 0.5) -> None:
        super().__init__()
        self.s, self.margin = s, margin

    def options(self) -> dict[str, Any]:
        return {"scale": self.s} | _angular(self.margin)


class CosFace(Margin):
    """insightface's margin for `PartialFC_V2`: the target's logit is s * (cos(theta) - m).

    Example:
        >>> margin = fastloss.dropin.insightface.CosFace()
        >>> logits = margin(torch.rand(8, 1000), torch.arange(8))  # from cosines
    """

    def __init__(self, s: float = 64.0, m: float = 0.40) -> None:
        super().__init__()
        self.s, self.m = s, m

    def options(self) -> dict[str, Any]:
        return {"scale": self.s, "m3": self.m}


class CombinedMarginLoss(Margin):
    """insightface's margin for `PartialFC_V2`. It is `CosFace` with margin m3 if m3 > 0, else `ArcFace` with m2.

    A positive `interclass_filtering_threshold` turns other classes' cosines above it into 0.

    Example:
        >>> margin = fastloss.dropin.insightface.CombinedMarginLoss(64.0, 1.0, 0.5, 0.0)
        >>> logits = margin(torch.rand(8, 1000), torch.arange(8))  # from cosines
    """

    def __init__(self, s: float, m1: float, m2: float, m3: float, interclass_filtering_threshold: float = 0) -> None:
        super().__init__()
        self.s, self.m1, self.m2, self.m3 = s, m1, m2, m3
        self.interclass_filtering_threshold = interclass_filtering_threshold
        self.options()

    def options(self) -> dict[str, Any]:
        if not (self.m3 > 0 or (self.m1 == 1 and self.m3 == 0)):
            raise ValueError(
                f"the margins must have m3 > 0, or m1 = 1 and m3 = 0, got m1 = {self.m1} and m3 = {self.m3}"
            )
        threshold = self.interclass_filtering_threshold
        common = {"scale": self.s, "filter_above": threshold if threshold > 0 else None}
        return common | ({"m3": self.m3} if self.m3 > 0 else _angular(self.m2))
