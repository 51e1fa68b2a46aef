"""The PyTorch back end: the operators' routines in tiles of ordinary operations, for any device."""

from fastloss.core.outputs import (
    allocate_center_backward,
    allocate_center_forward,
    allocate_head_targets,
    allocate_loss_forward,
)
from fastloss.fallback.head.backward import allocate_head_backward, head_backward, head_update
from fastloss.fallback.head.center import center_backward, center_forward
from fastloss.fallback.head.forward import allocate_head_forward, head_forward, head_targets
from fastloss.fallback.head.loss import loss_forward
from fastloss.fallback.head.update import update_rows
from fastloss.fallback.pairs.backward import allocate_pair_backward, pair_backward
from fastloss.fallback.pairs.forward import allocate_pair_forward, pair_forward
from fastloss.fallback.search import search_operand, segment_scores, sift

__all__ = [
    "allocate_center_backward",
    "allocate_center_forward",
    "allocate_head_backward",
    "allocate_head_forward",
    "allocate_head_targets",
    "allocate_loss_forward",
    "allocate_pair_backward",
    "allocate_pair_forward",
    "center_backward",
    "center_forward",
    "head_backward",
    "head_forward",
    "head_targets",
    "head_update",
    "loss_forward",
    "pair_backward",
    "pair_forward",
    "search_operand",
    "segment_scores",
    "sift",
    "update_rows",
]
