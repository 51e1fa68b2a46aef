"""The nearest equivalent of each loss in other libraries. Each is None where it has none, or is not installed."""

from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cells import Cell

HAS_PML = find_spec("pytorch_metric_learning") is not None
_PML_HEADS = {
    "lsoftmax": "LargeMarginSoftmaxLoss",
    "sphereface": "SphereFaceLoss",
    "cosface": "CosFaceLoss",
    "arcface": "ArcFaceLoss",
    "proxy_nca": "ProxyNCALoss",
    "proxy_anchor": "ProxyAnchorLoss",
}
_PML_PAIRS = {
    "contrastive": "ContrastiveLoss",
    "triplet": "TripletMarginLoss",
    "npair": "NPairsLoss",
    "multi_similarity": "MultiSimilarityLoss",
    "circle": "CircleLoss",
    "supcon": "SupConLoss",
}


def pml_pair(cell: Cell, losses: ModuleType, miners: ModuleType) -> tuple[torch.nn.Module, Callable | None] | None:
    """A loss and its miner, from pytorch-metric-learning's modules or from the drop-ins."""
    if cell.sub_centers > 1:
        return losses.SubCenterArcFaceLoss(num_classes=cell.classes, embedding_size=cell.features), None
    if cell.loss in _PML_HEADS:
        return getattr(losses, _PML_HEADS[cell.function])(cell.classes, cell.features), None
    # Its N-pair loss keeps one pair of each class, so it is a peer only in groups of two.
    other_job = cell.mining == "nearest_semihard" or (cell.function == "npair" and cell.group != 2)
    if cell.function not in _PML_PAIRS or other_job:
        return None
    miner = miners.MultiSimilarityMiner() if cell.function == "multi_similarity" else None
    if cell.mining in ("hard", "semihard"):
        miner = miners.TripletMarginMiner(0.2, cell.mining)
    miner = miners.BatchHardMiner() if cell.mining == "batch_hard" else miner
    return getattr(losses, _PML_PAIRS[cell.function])(**{"margin": 0.2} if cell.mining else {}), miner


def sentence_transformers(cell: Cell) -> Callable[[Tensor, Tensor], Tensor] | None:
    methods = {
        "all": ("BatchAllTripletLoss", "batch_all_triplet_loss"),
        "batch_hard": ("BatchHardTripletLoss", "batch_hard_triplet_loss"),
        "nearest_semihard": ("BatchSemiHardTripletLoss", "batch_semi_hard_triplet_loss"),
    }
    if cell.mining not in methods or cell.refs or find_spec("sentence_transformers") is None:
        return None
    from sentence_transformers.sentence_transformer import losses

    name, method = methods[cell.mining]
    loss = getattr(getattr(losses, name)(None, margin=0.2), method)
    return lambda x, labels: loss(labels, F.normalize(x))


def linear_cross_entropy(cell: Cell) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    if cell.function != "softmax" or not hasattr(F, "linear_cross_entropy"):
        return None
    # Each chunk adds to the whole gradient of W, so smaller chunks are much slower.
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=min(cell.batch, 256), chunking_method=None)
    return lambda x, W, labels: F.linear_cross_entropy(x, W, labels, options=options)
