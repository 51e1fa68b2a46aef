"""The Triton back end: one kernel and its launcher a file. Imported only when a call takes it."""

from fastloss.core.outputs import (
    allocate_center_backward,
    allocate_center_forward,
    allocate_head_backward,
    allocate_head_targets,
    allocate_loss_forward,
    allocate_pair_backward,
)
from fastloss.kernels.head.backward import head_backward, head_update
from fastloss.kernels.head.center import center_backward, center_forward
from fastloss.kernels.head.forward import allocate_head_forward, head_forward, head_targets
from fastloss.kernels.head.loss import loss_forward
from fastloss.kernels.head.update import update_rows
from fastloss.kernels.pairs.backward import pair_backward
from fastloss.kernels.pairs.forward import allocate_pair_forward, pair_forward
from fastloss.kernels.search.operands import search_operand
from fastloss.kernels.search.segments import segment_scores
from fastloss.kernels.search.sift import sift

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
