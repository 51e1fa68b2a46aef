"""Each row's most similar other classes, among those in use on all ranks."""

import torch
from torch import Tensor

from fastloss.core.head import Subset
from fastloss.distributed.exchange import Rows
from fastloss.ops.search import nearest_classes


def hardest_classes(
    x: Tensor, weight: Tensor, labels: Tensor, subset: Subset, *, k: int, product: torch.dtype
) -> Tensor:
    """[k, B] places among this rank's classes in use. -1 stands for another rank's class, or for none."""
    if k >= (count := weight.shape[0] if subset.num_classes is None else subset.num_classes):
        raise ValueError(f"hard_k must be below the number of classes, {count}, got {k}")
    width, group = k + 1, subset.group  # the target may be among them
    cosines, places = nearest_classes(x.detach(), weight.detach(), subset.ids, width, product)
    ids = places if subset.ids is None else subset.ids[places]
    cosines = cosines.masked_fill((places < 0) | (ids + subset.first_class == labels[:, None]), -torch.inf)
    everyone, first = cosines, 0
    if group is not None:
        ranks = Rows(group, [1] * group.size(), differentiable=False)
        everyone, first = torch.cat(list(ranks.gather(cosines[None])), 1), group.rank() * width
    best, order = everyone.sort(dim=1, descending=True, stable=True)
    own = (order[:, :k] - first).clamp(0, width - 1)
    return places.gather(1, own).where((own + first == order[:, :k]) & (best[:, :k] > -torch.inf), -1).T
