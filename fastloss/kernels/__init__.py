"""The Triton back end: one kernel and its launcher a file. Imported only when a call takes it."""

from fastloss.kernels.center import center_backward, center_forward
from fastloss.kernels.head import allocate_head_forward, head_backward, head_forward
from fastloss.kernels.loss import loss_forward
from fastloss.kernels.pairs import allocate_pair_forward, pair_backward, pair_forward
from fastloss.kernels.sgd import sgd_rows
from fastloss.outputs import (
    allocate_center_backward,
    allocate_center_forward,
    allocate_head_backward,
    allocate_loss_forward,
    allocate_pair_backward,
)

__all__ = [
    "allocate_center_backward",
    "allocate_center_forward",
    "allocate_head_backward",
    "allocate_head_forward",
    "allocate_loss_forward",
    "allocate_pair_backward",
    "allocate_pair_forward",
    "center_backward",
    "center_forward",
    "head_backward",
    "head_forward",
    "loss_forward",
    "pair_backward",
    "pair_forward",
    "sgd_rows",
]
