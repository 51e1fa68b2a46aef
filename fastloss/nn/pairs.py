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
    """Contrastive loss (Hadsell et al., CVPR 2006), as a module.

    At distance d, a positive pair adds d^2 / 2 and a negative pair max(margin - d, 0)^2 / 2.
    The call is `module(x, labels)`, with [B, D] embeddings and [B] ids. It also takes `refs`, `ref_labels` and
    `self_index`.

    Args:
        **options: Those of `fastloss.contrastive`, which become attributes.

    Example:
        >>> module = fastloss.nn.Contrastive(margin=0.8)
        >>> loss = module(torch.randn(32, 64), torch.arange(32) // 4)
    """

    function = pairs.contrastive
    live_options = {"margin": NON_NEGATIVE}


class Triplet(PairLoss):
    """Triplet loss (Schroff et al., FaceNet, CVPR 2015), as a module.

    Each mined triplet adds max(margin + dist(anchor, positive) - dist(anchor, negative), 0).
    The call is `module(x, labels)`, with [B, D] embeddings and [B] ids. It also takes `refs`, `ref_labels` and
    `self_index`.

    Args:
        **options: Those of `fastloss.triplet`, which become attributes.

    Example:
        >>> module = fastloss.nn.Triplet(mining="batch_hard")
        >>> loss = module(torch.randn(32, 64), torch.arange(32) // 4)
    """

    function = pairs.triplet
    live_options = {"margin": FINITE}
    choices = {"reduction": pairs.TRIPLET_REDUCTIONS, "mining": pairs.MINING, "distance": pairs.DISTANCES}


class NPair(PairLoss):
    """N-pair loss (Sohn, NeurIPS 2016), as a module.

    With s the dot product, a positive pair adds log(1 + sum_n exp(scale (s_an - s_ap))).
    The call is `module(x, labels)`, with [B, D] embeddings and [B] ids. It also takes `refs`, `ref_labels` and
    `self_index`.

    Args:
        **options: Those of `fastloss.npair`, which become attributes.

    Example:
        >>> module = fastloss.nn.NPair(scale=10.0, normalize=True)
        >>> loss = module(torch.randn(32, 64), torch.arange(32) // 4)
    """

    function = pairs.npair
    live_options = {"scale": POSITIVE}


class SupCon(PairLoss):
    """Supervised contrastive loss (Khosla et al., NeurIPS 2020), as a module.

    With s the cosine, an anchor adds the mean over its positives of log sum_k exp(scale s_ak) - scale s_ap.
    The call is `module(x, labels)`, with [B, D] embeddings and [B] ids. It also takes `refs`, `ref_labels` and
    `self_index`.

    Args:
        **options: Those of `fastloss.supcon`, which become attributes.

    Example:
        >>> module = fastloss.nn.SupCon(scale=1 / 0.07)
        >>> loss = module(torch.randn(32, 64), torch.arange(32) // 4)
    """

    function = pairs.supcon
    live_options = {"scale": POSITIVE}


class MultiSimilarity(PairLoss):
    """Multi-similarity loss (Wang et al., CVPR 2019), as a module.

    With s the cosine, an anchor adds log(1 + sum_p exp(-alpha (s - base))) / alpha over its mined positives, and
    log(1 + sum_n exp(beta (s - base))) / beta over its mined negatives.
    The call is `module(x, labels)`, with [B, D] embeddings and [B] ids. It also takes `refs`, `ref_labels` and
    `self_index`.

    Args:
        **options: Those of `fastloss.multi_similarity`, which become attributes.

    Example:
        >>> module = fastloss.nn.MultiSimilarity()
        >>> loss = module(torch.randn(32, 64), torch.arange(32) // 4)
    """

    function = pairs.multi_similarity
    live_options = {"alpha": POSITIVE, "beta": POSITIVE, "base": FINITE, "epsilon": FINITE}
    optional = ("epsilon",)


class Circle(PairLoss):
    """Circle loss (Sun et al., CVPR 2020), as a module.

    An anchor adds log(1 + sum_n exp(gamma a_n (s - margin)) * sum_p exp(-gamma a_p (s - 1 + margin))), where s is
    the cosine and each weight a is how far s is from its optimum.
    The call is `module(x, labels)`, with [B, D] embeddings and [B] ids. It also takes `refs`, `ref_labels` and
    `self_index`.

    Args:
        **options: Those of `fastloss.circle`, which become attributes.

    Example:
        >>> module = fastloss.nn.Circle(margin=0.25)
        >>> loss = module(torch.randn(32, 64), torch.arange(32) // 4)
    """

    function = pairs.circle
    live_options = {"margin": FINITE, "gamma": POSITIVE}
