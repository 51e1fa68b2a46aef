"""The Triton back end: one kernel and its launcher a file. Imported only when a call takes it."""

from fastloss.kernels.center import center_backward, center_forward
from fastloss.kernels.head import allocate_head_forward, head_backward, head_forward
from fastloss.kernels.loss import loss_forward
from fastloss.outputs import (
    allocate_center_backward,
    allocate_center_forward,
    allocate_head_backward,
    allocate_loss_forward,
)

__all__ = [
    "allocate_center_backward",
    "allocate_center_forward",
    "allocate_head_backward",
    "allocate_head_forward",
    "allocate_loss_forward",
    "center_backward",
    "center_forward",
    "head_backward",
    "head_forward",
    "loss_forward",
]
