"""Fused metric-learning losses for PyTorch."""

from fastloss import nn
from fastloss.losses.center import center
from fastloss.losses.classification import arcface, cosface, lsoftmax, margin_softmax, softmax, sphereface
from fastloss.losses.head import HeadStats
from fastloss.losses.matrices import margin_logits, similarity
from fastloss.settings import set_workspace_limit, use_backend

__version__ = "0.1.0"
__all__ = [
    "HeadStats",
    "arcface",
    "center",
    "cosface",
    "lsoftmax",
    "margin_logits",
    "margin_softmax",
    "nn",
    "set_workspace_limit",
    "similarity",
    "softmax",
    "sphereface",
    "use_backend",
]
