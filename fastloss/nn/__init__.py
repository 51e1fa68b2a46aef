"""The losses as modules, all called as `module(x, labels)`."""

from fastloss.nn.center import Center
from fastloss.nn.classification import ArcFace, CosFace, LSoftmax, MarginSoftmax, Softmax, SphereFace
from fastloss.nn.memory_bank import MemoryBank
from fastloss.nn.other_classes import CircleSoftmax, CurricularFace, SphereFace2
from fastloss.nn.pairs import Circle, Contrastive, MultiSimilarity, NPair, Triplet
from fastloss.nn.proxies import ProxyAnchor, ProxyNCA

__all__ = [
    "ArcFace",
    "Center",
    "Circle",
    "CircleSoftmax",
    "Contrastive",
    "CosFace",
    "CurricularFace",
    "LSoftmax",
    "MarginSoftmax",
    "MemoryBank",
    "MultiSimilarity",
    "NPair",
    "ProxyAnchor",
    "ProxyNCA",
    "Softmax",
    "SphereFace",
    "SphereFace2",
    "Triplet",
]
