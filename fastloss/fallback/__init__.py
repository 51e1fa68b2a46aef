"""The PyTorch back end: the engine's routines over cache-sized tiles, for any device."""

from fastloss.fallback.center import center_backward, center_forward
from fastloss.fallback.head import allocate_head_backward, allocate_head_forward, head_backward, head_forward
from fastloss.fallback.loss import loss_forward
from fastloss.fallback.pair_gradients import allocate_pair_backward, pair_backward
from fastloss.fallback.pairs import allocate_pair_forward, pair_forward
from fastloss.fallback.sgd import sgd_rows
from fastloss.outputs import allocate_center_backward, allocate_center_forward, allocate_loss_forward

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
