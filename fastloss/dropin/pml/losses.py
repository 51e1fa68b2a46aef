"""`pytorch_metric_learning.losses`, with the classes that fastloss speeds up replaced."""

from typing import Any

from pytorch_metric_learning import losses as original

from fastloss.dropin.pml.heads import (
    ArcFaceLoss,
    CosFaceLoss,
    LargeMarginSoftmaxLoss,
    NormalizedSoftmaxLoss,
    ProxyAnchorLoss,
    ProxyNCALoss,
    SphereFaceLoss,
    SubCenterArcFaceLoss,
)
from fastloss.dropin.pml.memory import CrossBatchMemory
from fastloss.dropin.pml.pairs import (
    CircleLoss,
    ContrastiveLoss,
    MultiSimilarityLoss,
    NPairsLoss,
    NTXentLoss,
    SupConLoss,
    TripletMarginLoss,
)

__all__ = [
    "ArcFaceLoss",
    "CircleLoss",
    "ContrastiveLoss",
    "CosFaceLoss",
    "CrossBatchMemory",
    "LargeMarginSoftmaxLoss",
    "MultiSimilarityLoss",
    "NPairsLoss",
    "NTXentLoss",
    "NormalizedSoftmaxLoss",
    "ProxyAnchorLoss",
    "ProxyNCALoss",
    "SphereFaceLoss",
    "SubCenterArcFaceLoss",
    "SupConLoss",
    "TripletMarginLoss",
]


def __getattr__(name: str) -> Any:
    return getattr(original, name)
