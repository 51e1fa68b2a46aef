"""InfoNCE as a module."""

from typing import Any

from torch import Tensor

from fastloss.core.checks import POSITIVE
from fastloss.losses.infonce import infonce
from fastloss.nn.options import LossModule
from fastloss.nn.recomputation import Call


class InfoNCE(LossModule):
    """InfoNCE (van den Oord et al., 2018), as a module.

    It is cross-entropy over scale * cos(queries[i], keys[j]), with row i's target in column i.
    The call is `module(queries, keys)`, with [B, D] and [M, D] rows. The keys past B are extra negatives.

    Args:
        **options: Those of `fastloss.infonce`, which become attributes. A `scale` that is an `nn.Parameter` is learned.

    Example:
        >>> module = fastloss.nn.InfoNCE(scale=torch.nn.Parameter(torch.tensor(20.0)), symmetric=True)
        >>> loss = module(torch.randn(8, 64), torch.randn(8, 64))
    """

    function = infonce
    live_options = {"scale": POSITIVE}

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._set_options(options)

    def forward(self, queries: Tensor, keys: Tensor, **overrides: Any) -> Tensor:
        return infonce(queries, keys, **self._options(Call(self), overrides))
