"""Dense versions of the pair and proxy losses, written from their definitions and sharing no code."""

import math

import torch

from support.reference import at_least_float, own, reduce, softplus, unit

LOW = -1e30


def _setting(x, labels, normalize, refs=None, ref_labels=None, self_index=None, ignore_index=-100):
    """Anchors, refs, and the masks of positives and of negatives."""
    if refs is None:
        refs, ref_labels, self_index = x, labels, torch.arange(len(x))
    present = (labels != ignore_index)[:, None] & (ref_labels != ignore_index)
    if self_index is not None:
        present &= self_index[:, None] != torch.arange(len(refs))
    same = labels[:, None] == ref_labels
    return *((unit(x), unit(refs)) if normalize else (x, refs)), present & same, present & ~same


def distances(a, b, kind):
    if kind == "cosine":
        return 1 - (unit(a)[:, None] * unit(b)).sum(2)
    if kind == "squared":  # exact on a grid of integers, where squaring a root is not
        return a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def pooled(terms, mask):
    return terms.masked_fill(~mask, LOW).logsumexp(1)


def contrastive(x, labels, margin=1.0, normalize=True, reduction="mean", **others):
    a, b, positive, negative = _setting(x, labels, normalize, **others)
    d = distances(a, b, "euclidean")
    return reduce(
        0.5 * (positive * d**2 + negative * (margin - d).relu() ** 2).sum(1), (positive | negative).sum(), reduction
    )


def mined_gaps(x, labels, margin=0.2, mining="semihard", distance="squared", normalize=True, **others):
    """For each anchor, the gaps of its mined triplets."""
    a, b, positive, negative = _setting(x, labels, normalize, **others)
    for row, is_positive, is_negative in zip(distances(a, b, distance), positive, negative, strict=True):
        near, far = row[is_positive], row[is_negative]
        gaps = far - near[:, None]
        if not gaps.numel():
            yield row[:0]
        elif mining == "batch_hard":
            yield gaps[near.argmax(), far.argmin()][None]
        elif mining == "nearest_semihard":
            beyond = gaps.masked_fill(gaps <= 0, math.inf).argmin(1)
            yield own(gaps, torch.where((gaps > 0).any(1), beyond, far.argmax()))
        else:
            yield gaps[{"all": gaps == gaps, "hard": gaps <= 0, "semihard": (gaps > 0) & (gaps < margin)}[mining]]


def triplet(x, labels, margin=0.2, soft=False, reduction="mean", return_stats=False, **others):
    terms = [(softplus if soft else torch.relu)(margin - gaps) for gaps in mined_gaps(x, labels, margin, **others)]
    count = sum(int((t > 0).sum()) if reduction == "mean_active" else len(t) for t in terms)
    return reduce(torch.stack([t.sum() for t in terms]), count, reduction.removesuffix("_active"))


def npair(x, labels, scale=1.0, normalize=False, reduction="mean", **others):
    a, b, positive, negative = _setting(x, labels, normalize, **others)
    s = scale * at_least_float(a @ b.T)
    return reduce((softplus(pooled(s, negative)[:, None] - s) * positive).sum(1), positive.sum(), reduction)


def supcon(x, labels, scale=10.0, reduction="mean", **others):
    a, b, positive, negative = _setting(x, labels, True, **others)
    s = scale * at_least_float(a @ b.T)
    terms = (pooled(s, positive | negative)[:, None] - s).where(positive, 0)
    return reduce(terms.sum(1) / positive.sum(1).clamp(min=1), positive.any(1).sum(), reduction)


def infonce(queries, keys, scale=20.0, symmetric=False, reduction="mean"):
    s, count = scale * at_least_float(unit(queries) @ unit(keys).T), len(queries)
    sides = [s, s[:, :count].T] if symmetric else [s]
    rows = [softplus(pooled(side, ~torch.eye(*side.shape, dtype=torch.bool)) - side.diagonal()) for side in sides]
    return reduce(sum(rows) / len(rows), count, reduction)


def multi_similarity(x, labels, alpha=2.0, beta=50.0, base=0.5, epsilon=0.1, reduction="mean", **others):
    a, b, positive, negative = _setting(x, labels, True, **others)
    s = at_least_float(a @ b.T)
    if epsilon is not None:
        hardest_negative = s.masked_fill(~negative, -math.inf).amax(1, keepdim=True)
        hardest_positive = s.masked_fill(~positive, math.inf).amin(1, keepdim=True)
        positive, negative = positive & (s < hardest_negative + epsilon), negative & (s > hardest_positive - epsilon)
    rows = (
        softplus(pooled(-alpha * (s - base), positive)) / alpha + softplus(pooled(beta * (s - base), negative)) / beta
    )
    return reduce(rows, (labels != others.get("ignore_index", -100)).sum(), reduction)


def circle(x, labels, margin=0.4, gamma=80.0, reduction="mean", **others):
    a, b, positive, negative = _setting(x, labels, True, **others)
    s = at_least_float(a @ b.T)
    pull = pooled(-gamma * (1 + margin - s).relu().detach() * (s - 1 + margin), positive)
    push = pooled(gamma * (s + margin).relu().detach() * (s - margin), negative)
    return reduce(softplus(pull + push), (positive.any(1) & negative.any(1)).sum(), reduction)


def proxy_nca(x, proxies, labels, scale=1.0, include_positive=False, reduction="mean"):
    d, live = scale * (2 - 2 * at_least_float(unit(x) @ unit(proxies).T)), labels != -100
    rows = own(d, labels) + pooled(-d, torch.arange(len(proxies)) != labels[:, None])
    return reduce((softplus(rows) if include_positive else rows) * live, live.sum(), reduction)


def proxy_anchor(x, proxies, labels, alpha=32.0, margin=0.1, ignore_index=-100):
    c, live = at_least_float(unit(proxies) @ unit(x).T), labels != ignore_index
    same = torch.arange(len(proxies))[:, None] == labels
    pull = softplus(pooled(-alpha * (c - margin), same & live)).sum() / max((same & live).any(1).sum(), 1)
    return pull + softplus(pooled(alpha * (c + margin), ~same & live)).mean()
