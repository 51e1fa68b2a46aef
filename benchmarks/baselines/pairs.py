"""The pair losses on dense masks, at fastloss's defaults. `largest` is the size of the largest group."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LOW = -1e30
_MOST_BROADCAST = 16  # positives; larger groups sort their negatives, which keeps memory quadratic


class Batch(NamedTuple):
    x: Tensor
    labels: Tensor
    refs: Tensor | None
    ref_labels: Tensor | None
    largest: int

    def masks(self) -> tuple[Tensor, Tensor]:
        if self.refs is not None:
            same = self.labels[:, None] == self.ref_labels
            return same, ~same
        same, rows = self.labels[:, None] == self.labels, torch.arange(len(self.x), device=self.x.device)
        return same & (rows[:, None] != rows), ~same

    def cosines(self) -> Tensor:
        unit = F.normalize(self.x)
        return (unit @ (unit if self.refs is None else F.normalize(self.refs)).T).to(self.x.dtype)

    def squared_distances(self) -> Tensor:
        with torch.autocast(self.x.device.type, enabled=False):  # half precision would mine other triplets
            return (2 - 2 * self.cosines()).clamp(min=1e-12)


def _pooled(terms: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, terms, _LOW).logsumexp(1)


def contrastive(batch: Batch) -> Tensor:
    squared, (positive, negative) = batch.squared_distances(), batch.masks()
    terms = torch.where(negative, (1 - squared.sqrt()).relu().square(), squared * positive)
    return terms.sum() / (2 * (positive | negative).sum())


def npair(batch: Batch) -> Tensor:
    s, (positive, negative) = (batch.x @ (batch.x if batch.refs is None else batch.refs).T), batch.masks()
    s = s.to(batch.x.dtype)
    index, present = _positives(batch)
    return (F.softplus(_pooled(s, negative)[:, None] - s.gather(1, index)) * present).sum() / positive.sum()


def supcon(batch: Batch) -> Tensor:
    s, (positive, negative) = 10 * batch.cosines(), batch.masks()
    counts = positive.sum(1)
    rows = _pooled(s, positive | negative) - torch.where(positive, s, 0).sum(1) / counts.clamp(min=1)
    return torch.where(counts > 0, rows, 0).sum() / (counts > 0).sum()


def infonce(queries: Tensor, keys: Tensor, symmetric: bool) -> Tensor:
    logits, matches = 20 * F.normalize(queries) @ F.normalize(keys).T, torch.arange(len(keys), device=keys.device)
    loss = F.cross_entropy(logits, matches)
    return (loss + F.cross_entropy(logits.T, matches)) / 2 if symmetric else loss


def multi_similarity(batch: Batch) -> Tensor:
    s, (positive, negative) = batch.cosines(), batch.masks()
    ceiling = torch.where(negative, s.detach(), -math.inf).amax(1, keepdim=True) + 0.1
    floor = torch.where(positive, s.detach(), math.inf).amin(1, keepdim=True) - 0.1
    pull = F.softplus(_pooled(-2 * (s - 0.5), positive & (s < ceiling))) / 2
    return (pull + F.softplus(_pooled(50 * (s - 0.5), negative & (s > floor))) / 50).mean()


def circle(batch: Batch) -> Tensor:
    s, (positive, negative) = batch.cosines(), batch.masks()
    pull = _pooled(-80 * (1.4 - s.detach()).relu() * (s - 0.6), positive)
    push = _pooled(80 * (s.detach() + 0.4).relu() * (s - 0.4), negative)
    return F.softplus(pull + push).sum() / (positive.any(1) & negative.any(1)).sum()


def _positives(batch: Batch) -> tuple[Tensor, Tensor]:
    """[B, largest]: each anchor's group, and which places hold a positive."""
    ordered, order = (batch.labels if batch.refs is None else batch.ref_labels).sort()
    places = torch.searchsorted(ordered, batch.labels)[:, None] + torch.arange(batch.largest, device=order.device)
    index = order[places.clamp(max=len(order) - 1)]
    present = places < torch.searchsorted(ordered, batch.labels, right=True)[:, None]
    itself = index == torch.arange(len(index), device=order.device)[:, None]
    return index, present & ~itself if batch.refs is None else present


def triplet(batch: Batch, mining: str) -> Tensor:
    squared, (positive, negative) = batch.squared_distances(), batch.masks()
    others = torch.where(negative, squared, 1e4)
    if mining == "batch_hard":
        terms = (torch.where(positive, squared, -1e4).amax(1) - others.amin(1) + 0.2).relu()
        return terms.sum() / positive.any(1).sum()
    index, present = _positives(batch)
    own, small = squared.gather(1, index), batch.largest <= _MOST_BROADCAST
    ordered = others if small else others.sort(1).values
    if mining == "nearest_semihard":
        if small:
            nearest = torch.where(others[:, None] > own[..., None], others[:, None], 1e4).amin(2)
        else:
            nearest = ordered.gather(1, torch.searchsorted(ordered, own, right=True).clamp(max=others.shape[1] - 1))
        farthest = torch.where(negative, squared, 0).amax(1, keepdim=True)
        return ((own - torch.where(nearest < 1e4, nearest, farthest) + 0.2).relu() * present).sum() / present.sum()

    everything = (present.sum(1) * negative.sum(1)).sum()
    if small:
        gap = others[:, None] - own[..., None]
        active = present[..., None] & (gap <= 0 if mining == "hard" else gap < 0.2)
        active = active & (gap > 0) if mining == "semihard" else active
        return torch.where(active, 0.2 - gap, 0).sum() / (everything if mining == "all" else active.sum().clamp(min=1))
    sums, level = F.pad(ordered.cumsum(1), (1, 0)), torch.searchsorted(ordered, own, right=True)
    stop = level if mining == "hard" else torch.searchsorted(ordered, own + 0.2)
    start = level if mining == "semihard" else torch.zeros_like(stop)
    total = (((stop - start) * (own + 0.2) - sums.gather(1, stop) + sums.gather(1, start)) * present).sum()
    return total / (everything if mining == "all" else ((stop - start) * present).sum().clamp(min=1))
