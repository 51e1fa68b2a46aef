"""Fused metric-learning losses for PyTorch."""

from fastloss import distributed, extend, metrics, nn, optim, paired, sampling
from fastloss.core.head import HeadStats
from fastloss.losses.center import center
from fastloss.losses.classification import arcface, cosface, lsoftmax, margin_softmax, softmax, sphereface
from fastloss.losses.comparison import TripletStats
from fastloss.losses.infonce import infonce
from fastloss.losses.matrices import margin_logits, similarity
from fastloss.losses.other_classes import circle_softmax, curricularface, sphereface2
from fastloss.losses.pairs import circle, contrastive, multi_similarity, npair, supcon, triplet
from fastloss.losses.proxies import proxy_anchor, proxy_nca
from fastloss.search import nearest_sub_center, topk
from fastloss.settings import set_workspace_limit, use_backend

__version__ = "0.1.0"
__all__ = [
    "HeadStats",
    "TripletStats",
    "arcface",
    "center",
    "circle",
    "circle_softmax",
    "contrastive",
    "cosface",
    "curricularface",
    "distributed",
    "extend",
    "infonce",
    "lsoftmax",
    "margin_logits",
    "margin_softmax",
    "metrics",
    "multi_similarity",
    "nearest_sub_center",
    "nn",
    "npair",
    "optim",
    "paired",
    "proxy_anchor",
    "proxy_nca",
    "sampling",
    "set_workspace_limit",
    "similarity",
    "softmax",
    "sphereface",
    "sphereface2",
    "supcon",
    "topk",
    "triplet",
    "use_backend",
]
