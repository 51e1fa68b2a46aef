"""The proxy losses as modules. `weight` holds the proxies."""

from typing import Any

from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import FINITE, POSITIVE, Labels
from fastloss.losses import proxies
from fastloss.losses.matrices import similarity
from fastloss.nn.recomputation import Call
from fastloss.nn.weighted import WeightedLoss
from fastloss.search import TopK, topk


class _ProxyLoss(WeightedLoss):
    def __init__(self, num_classes: int, embedding_size: int, **options: Any) -> None:
        super().__init__((checks.integer("num_classes", num_classes, at_least=1),), embedding_size, options)
        self.reset_parameters()

    def forward(self, x: Tensor, labels: Labels, **overrides: Any) -> Tensor:
        return type(self).function(x, self.weight, labels, **self._options(Call(self), overrides))

    def logits(self, x: Tensor) -> Tensor:
        """[B, C] cosines to the proxies."""
        return similarity(x, self.weight)

    def topk(self, x: Tensor, k: int, *, progress: bool = True) -> TopK:
        """Each row's `k` nearest proxies, as `fastloss.topk` finds them."""
        return topk(x, self.weight, k, progress=progress)


class ProxyNCA(_ProxyLoss):
    """Proxy-NCA (Movshovitz-Attias et al., ICCV 2017), as a module that holds its proxies.

    A row of class y adds scale d_y + log sum_{j != y} exp(-scale d_j), with d = 2 - 2 cos.
    The call is `module(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        **options: Those of `fastloss.proxy_nca`, which become attributes, and `device` and `dtype`.

    Example:
        >>> module = fastloss.nn.ProxyNCA(1000, 64, scale=8.0)
        >>> loss = module(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = proxies.proxy_nca
    live_options = {"scale": POSITIVE}


class ProxyAnchor(_ProxyLoss):
    """Proxy-Anchor (Kim et al., CVPR 2020), as a module that holds its proxies.

    With c the cosine to a row, each proxy adds log(1 + sum exp(-alpha (c - margin))) over the rows of its class,
    and log(1 + sum exp(alpha (c + margin))) over the rest.
    The call is `module(x, labels)`, with [B, D] embeddings and [B] classes.

    Args:
        num_classes, embedding_size: C and D, the shape of `weight`.
        **options: Those of `fastloss.proxy_anchor`, which become attributes, and `device` and `dtype`.

    Example:
        >>> module = fastloss.nn.ProxyAnchor(1000, 64)
        >>> loss = module(torch.randn(8, 64), torch.randint(1000, (8,)))
    """

    function = proxies.proxy_anchor
    live_options = {"alpha": POSITIVE, "margin": FINITE}
