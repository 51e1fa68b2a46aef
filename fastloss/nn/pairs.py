"""The pair losses as modules. Their options are those of the functions."""

from typing import Any

from torch import Tensor

from fastloss.core.checks import FINITE, NON_NEGATIVE, POSITIVE, Labels
from fastloss.losses import pairs
from fastloss.losses.comparison import TripletResult
from fastloss.nn.options import LossModule
from fastloss.nn.recomputation import Call


class PairLoss(LossModule):
    """Called as `loss(x, labels)`. The call also takes `refs`, `ref_labels` and `self_index`."""

    call_only = ("refs", "ref_labels", "self_index")
    ignore_index: int
    process_group: object

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._set_options(options)

    def forward(self, x: Tensor, labels: Labels, **overrides: Any) -> TripletResult:
        return type(self).function(x, labels, **self._options(Call(self), overrides))


class Contrastive(PairLoss):
    """`fastloss.contrastive`."""

    function = pairs.contrastive
    live_options = {"margin": NON_NEGATIVE}


class Triplet(PairLoss):
    """`fastloss.triplet`."""

    function = pairs.triplet
    live_options = {"margin": FINITE}
    choices = {"reduction": pairs.TRIPLET_REDUCTIONS, "mining": pairs.MINING, "distance": pairs.DISTANCES}


class NPair(PairLoss):
    """`fastloss.npair`."""

    function = pairs.npair
    live_options = {"scale": POSITIVE}


class MultiSimilarity(PairLoss):
    """`fastloss.multi_similarity`."""

    function = pairs.multi_similarity
    live_options = {"alpha": POSITIVE, "beta": POSITIVE, "base": FINITE, "epsilon": FINITE}
    optional = ("epsilon",)


class Circle(PairLoss):
    """`fastloss.circle`."""

    function = pairs.circle
    live_options = {"margin": FINITE, "gamma": POSITIVE}
