"""The pair losses: a positive pair's term, a negative pair's, and an anchor's loss from the two pools.

s is a similarity and d a distance.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastloss.formulas.tracing import AnchorFormula, formula

AnchorLoss = tuple[Tensor | float, ...]


@formula
def contrastive_positive(d: Tensor) -> tuple[Tensor, Tensor]:
    return 0.5 * d * d, d


@formula
def contrastive_negative(d: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    excess = (d - margin).clamp(max=0)
    return 0.5 * excess * excess, excess


@AnchorFormula
def over_all_pairs(positives: Tensor, negatives: Tensor, positive_count: Tensor, negative_count: Tensor) -> AnchorLoss:
    pairs = positive_count + negative_count
    return positives, negatives, pairs, pairs


@formula
def hinge_positive(d: Tensor, near: Tensor) -> Tensor:
    """The contrastive loss without its squares, and with a margin on each side."""
    return (d - near).relu()


@formula
def hinge_negative(d: Tensor, far: Tensor) -> Tensor:
    return (far - d).relu()


@AnchorFormula
def over_each_kind(positives: Tensor, negatives: Tensor, positive_count: Tensor, negative_count: Tensor) -> AnchorLoss:
    return positives, negatives, positive_count, negative_count


@formula
def npair_positive(s: Tensor, negatives: Tensor, scale: Tensor) -> Tensor:
    return softplus(negatives - scale * s)


@formula
def npair_negative(s: Tensor, scale: Tensor) -> Tensor:
    return scale * s


@AnchorFormula
def over_positives(positives: Tensor, positive_count: Tensor) -> AnchorLoss:
    return positives, 0.0, positive_count, positive_count


@formula
def supcon_logit(s: Tensor, scale: Tensor) -> Tensor:
    """Counted from the top, where floats are dense: a confident anchor's loss is a small difference of these."""
    return scale * (s - 1)


def _supcon(positives: Tensor, everyone: Tensor, positive_count: Tensor) -> Tensor:
    return torch.where(positive_count > 0, everyone - positives / positive_count.clamp(min=1), 0.0)


@AnchorFormula
def supcon_anchor(positives: Tensor, negatives: Tensor, positive_count: Tensor) -> AnchorLoss:
    return _supcon(positives, negatives, positive_count), 0.0, positive_count > 0, positive_count > 0


@AnchorFormula
def supcon_active_anchor(positives: Tensor, negatives: Tensor, positive_count: Tensor) -> AnchorLoss:
    loss = _supcon(positives, negatives, positive_count)
    return loss, 0.0, loss > 0, loss > 0


@formula
def multi_similarity_positive(s: Tensor, alpha: Tensor, base: Tensor) -> Tensor:
    return alpha * (base - s)


@formula
def multi_similarity_negative(s: Tensor, beta: Tensor, base: Tensor) -> Tensor:
    return beta * (s - base)


@AnchorFormula
def multi_similarity_anchor(positives: Tensor, negatives: Tensor, alpha: Tensor, beta: Tensor) -> AnchorLoss:
    return softplus(positives) / alpha, softplus(negatives) / beta, 1.0, 1.0


@formula
def circle_positive(s: Tensor, margin: Tensor, gamma: Tensor) -> Tensor:
    return -gamma * (1 + margin - s).relu().detach() * (s - (1 - margin))


@formula
def circle_negative(s: Tensor, margin: Tensor, gamma: Tensor) -> Tensor:
    return gamma * (s + margin).relu().detach() * (s - margin)


@AnchorFormula
def circle_anchor(positives: Tensor, negatives: Tensor, positive_count: Tensor, negative_count: Tensor) -> AnchorLoss:
    has_both = positive_count * negative_count > 0
    return softplus(positives + negatives), 0.0, has_both, has_both


@formula
def proxy_positive(s: Tensor, alpha: Tensor, margin: Tensor) -> Tensor:
    return alpha * (margin - s)


@formula
def proxy_negative(s: Tensor, alpha: Tensor, margin: Tensor) -> Tensor:
    return alpha * (s + margin)


@AnchorFormula
def proxy_as_anchor(positives: Tensor, negatives: Tensor, positive_count: Tensor) -> AnchorLoss:
    return softplus(positives), softplus(negatives), positive_count > 0, 1.0
