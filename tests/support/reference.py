"""Dense versions of the classification losses, written from their definitions and sharing no code."""

import math

import torch
import torch.nn.functional as F


def unit(a):
    norm = a.norm(dim=-1, keepdim=True)
    return a / torch.where(norm < 1e-12, 1, norm)


def softplus(z):
    return F.softplus(z, threshold=50)


def unfolded(angle):
    k = (angle.detach() / math.pi).floor()
    return (1 - 2 * (k % 2)) * angle.cos() - 2 * k


def angular(c, m1=1.0, m2=0.0, m3=0.0, psi=None, past_pi=None, easy_margin=False, straight_through=False):
    m2 = torch.as_tensor(m2, dtype=c.dtype)
    past_pi = past_pi or ("linear" if m1 == 1 else "unfold")
    seen = c.detach() if straight_through else c
    angle = m1 * seen.clamp(-1, 1).acos() + m2
    if psi is not None:
        value = psi(seen)
    elif past_pi == "wrap":
        value = angle.cos() - m3
    else:
        past = {
            "linear": seen - m2 * m2.sin(),
            "continuous": seen - 1 + m2.cos(),
            "clip": -torch.ones_like(c),
            "unfold": unfolded(angle),
        }[past_pi]
        value = torch.where(angle > math.pi, past, angle.clamp(min=0).cos()) - m3
    value = value + (c - c.detach() if straight_through else 0)
    return torch.where(c > 0, value, c) if easy_margin else value


def cosines(x, W):
    c = unit(x) @ unit(W).flatten(0, -2).T
    return c if W.dim() == 2 else c.unflatten(1, W.shape[:2]).max(2).values


def at_least_float(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def own(matrix, labels):
    return matrix.gather(1, labels.clamp(0, matrix.shape[1] - 1)[:, None])[:, 0]


def _in_use(matrix, labels, classes):
    """Masks of the classes in use, and of those but each row's own."""
    ids = torch.arange(matrix.shape[1])
    in_use = torch.ones_like(ids, dtype=torch.bool) if classes is None else torch.isin(ids, classes)
    return in_use, in_use & (ids != labels[:, None])


def cross_entropy(
    logits,
    target,
    labels,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    class_weight=None,
    classes=None,
    return_stats=False,
):
    live = labels != ignore_index
    in_use, others = _in_use(logits, labels, classes)
    if class_weight is not None:
        every = torch.where(others, logits, target[:, None])[:, in_use]
        places = torch.where(live, (in_use.cumsum(0) - 1)[labels.clamp(min=0)], -100)
        options = {"reduction": reduction, "label_smoothing": label_smoothing}
        return F.cross_entropy(every, places, class_weight[in_use].to(every.dtype), **options)
    loss = softplus(logits.masked_fill(~others, -1e30).logsumexp(1) - target)
    if label_smoothing:
        loss = loss + label_smoothing * (target - ((logits * others).sum(1) + target) / in_use.sum())
    return reduce(torch.where(live, loss, 0), live.sum(), reduction)


def reduce(rows, count, reduction):
    return rows if reduction == "none" else rows.sum() / (max(count, 1) if reduction == "mean" else 1)


def softmax(x, W, labels, bias=None, **common):
    logits = at_least_float(F.linear(x, W, bias))
    return cross_entropy(logits, own(logits, labels), labels, **common)


def _blended(x, W, labels, margin, blend):
    c = own(at_least_float(cosines(x, W)), labels)
    return (blend * c + unfolded(margin * c.clamp(-1, 1).acos())) / (1 + blend)


def lsoftmax(x, W, labels, margin=4, blend=5.0, **common):
    gain = x.norm(dim=1) * W.norm(dim=1)[labels.clamp(min=0)]
    return cross_entropy(at_least_float(x @ W.T), gain * _blended(x, W, labels, margin, blend), labels, **common)


def sphereface(x, W, labels, margin=1.5, blend=0.0, scale=None, **common):
    gain = x.norm(dim=1) if scale is None else scale * torch.ones_like(x[:, 0])
    logits = gain[:, None] * at_least_float(cosines(x, W))
    return cross_entropy(logits, gain * _blended(x, W, labels, margin, blend), labels, **common)


def margin_softmax(x, W, labels, scale=64.0, filter_above=None, hard_k=0, hard_margin=0.0, **options):
    names = ("m1", "m2", "m3", "psi", "past_pi", "easy_margin", "straight_through")
    c = at_least_float(cosines(x, W))
    target = scale * angular(own(c, labels), **{name: options.pop(name) for name in names if name in options})
    c = c if filter_above is None else torch.where(c > filter_above, 0, c)
    if hard_k:
        others = _in_use(c, labels, options.get("classes"))[1]
        places = c.masked_fill(~others, -2).argsort(dim=1, descending=True, stable=True).argsort(1)
        hard = others & (places < hard_k)
        c = torch.where(hard, (c.where(hard, 0).acos() - hard_margin).cos(), c)
    return cross_entropy(scale * c, target, labels, **options)


def cosface(x, W, labels, margin=0.35, **options):
    return margin_softmax(x, W, labels, m3=margin, **options)


def arcface(x, W, labels, margin=0.5, **options):
    return margin_softmax(x, W, labels, m2=margin, **options)


def curricularface(x, W, labels, t, margin=0.5, scale=64.0, **common):
    c = at_least_float(cosines(x, W))
    hard = c > (own(c, labels).acos() + margin).cos()[:, None]
    target = scale * angular(own(c, labels), m2=margin)
    return cross_entropy(scale * torch.where(hard, c * (t + c), c), target, labels, **common)


def circle_softmax(x, W, labels, margin=0.25, gamma=256.0, **common):
    c = at_least_float(cosines(x, W))
    target = gamma * own((1 + margin - c).clamp(min=0).detach() * (c - 1 + margin), labels)
    return cross_entropy(gamma * (c + margin).clamp(min=0).detach() * (c - margin), target, labels, **common)


def sphereface2(
    x, W, labels, bias, margin=0.4, scale=40.0, positive_weight=0.7, power=3.0, reduction="mean", classes=None, **_
):
    g, live = 2 * ((at_least_float(cosines(x, W)) + 1) / 2) ** power - 1, labels != -100
    positive = softplus(-scale * (own(g, labels) - margin) - bias)
    negatives = (softplus(scale * (g + margin) + bias) * _in_use(g, labels, classes)[1]).sum(1)
    rows = (positive_weight * positive + (1 - positive_weight) * negatives) / scale
    return reduce(torch.where(live, rows, 0), live.sum(), reduction)


def center(x, centers, labels, reduction="mean", ignore_index=-100):
    live = labels != ignore_index
    return reduce(0.5 * (x - centers[labels.clamp(min=0)]).square().sum(1) * live, live.sum(), reduction)


def similarity(a, b=None):
    return at_least_float(cosines(a, a if b is None else b))


def margin_logits(x, W, labels, scale=64.0, **margins):
    c = at_least_float(cosines(x, W))
    is_target = torch.arange(len(W)) == labels[:, None]
    return scale * torch.where(is_target, angular(own(c, labels), **margins)[:, None], c)
