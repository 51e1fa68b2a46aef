"""The losses as modules, called as `module(x, labels)`, or InfoNCE as `module(queries, keys)`."""

from fastloss.nn.center import Center
from fastloss.nn.classification import ArcFace, CosFace, LSoftmax, MarginSoftmax, Softmax, SphereFace
from fastloss.nn.infonce import InfoNCE
from fastloss.nn.memory_bank import MemoryBank
from fastloss.nn.other_classes import CircleSoftmax, CurricularFace, SphereFace2
from fastloss.nn.pairs import Circle, Contrastive, MultiSimilarity, NPair, SupCon, Triplet
from fastloss.nn.proxies import ProxyAnchor, ProxyNCA

__all__ = [
    "ArcFace",
    "Center",
    "Circle",
    "CircleSoftmax",
    "Contrastive",
    "CosFace",
    "CurricularFace",
    "InfoNCE",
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
    "SupCon",
    "Triplet",
]
