"""The dtype in which the matrix products run."""

import torch
from torch import Tensor

# Rounding moves a cosine by about 1 / sqrt(D) units, which scale 64 turns into gradient errors of
# several percent at small D. Such products are cheap, so they stay in float32.
MIN_HALF_FEATURES = 128


def product_dtype(x: Tensor, other: Tensor, *, allow_half: bool = True) -> torch.dtype:
    if torch.float64 in (x.dtype, other.dtype):
        return torch.float64
    if not allow_half or x.shape[-1] < MIN_HALF_FEATURES:
        return torch.float32
    device = "cpu" if x.is_meta else x.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype if other.dtype in (x.dtype, torch.float32) else torch.float32
