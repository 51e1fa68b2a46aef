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
    """`fastloss.proxy_nca`."""

    function = proxies.proxy_nca
    live_options = {"scale": POSITIVE}


class ProxyAnchor(_ProxyLoss):
    """`fastloss.proxy_anchor`."""

    function = proxies.proxy_anchor
    live_options = {"alpha": POSITIVE, "margin": FINITE}
