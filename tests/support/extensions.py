"""Losses written on `fastloss.extend` alone, each with a dense version. Between them they reach all of its kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fastloss.extend import Pool, formula, reduce_classes, reduce_pairs, reduce_rows
from support import reference
from support.pair_variants import pair_inputs
from support.variants import Variant, head_inputs

scaled = formula(lambda s, scale: scale * s)
matched = formula(lambda s, scale, bias: F.softplus(-(scale * s + bias)))
unmatched = formula(lambda s, scale, bias: F.softplus(scale * s + bias))
behind = formula(lambda d, negatives, scale: F.softplus(negatives + scale * d))
nearness = formula(lambda d, scale: -scale * d)


def supcon(x, labels, scale=10.0, **more):
    pools = {"positives": Pool(scaled, "sum"), "others": Pool(scaled, "logsumexp")}
    own, everyone = reduce_pairs(x, labels, **pools, scale=scale, **more)
    rows = everyone.value - own.value / own.count.clamp(min=1)
    return reduce_rows(rows, own.count > 0, process_group=more.get("process_group"))


def siglip(x, labels, scale, bias, **more):
    pools = {"positives": Pool(matched, "sum"), "negatives": Pool(unmatched, "sum")}
    positives, negatives = reduce_pairs(x, labels, **pools, scale=scale, bias=bias, **more)
    return positives.value + negatives.value


def distance_npair(x, labels, scale, **more):
    """The two pools get different gradients, and the first depends on the second."""
    pools = {"positives": Pool(behind, "sum"), "negatives": Pool(nearness, "logsumexp")}
    positives, negatives = reduce_pairs(x, labels, **pools, measure="euclidean", scale=scale, **more)
    return 3 * positives.value + F.softplus(negatives.value)


@formula
def curriculum(c, threshold, t, scale):
    return scale * torch.where(c > threshold, c * (t + c), c)


@formula
def binary(c, margin, scale, bias, power):
    return F.softplus(scale * (2 * ((c + 1) / 2).clamp(min=0) ** power - 1 + margin) + bias)


def curricular(x, W, labels, threshold, t=0.3, scale=64.0, **more):
    rows = reduce_classes(
        x, W, labels, others=Pool(curriculum, "logsumexp"), threshold=threshold, t=t, scale=scale, **more
    )
    return reduce_rows(F.softplus(rows.others - scale * (rows.angle + 0.5).cos()), rows.counted, "none")


def sphereface2(x, W, labels, bias, scale=40.0, **more):
    rows = reduce_classes(
        x, W, labels, others=Pool(binary, "sum"), margin=0.4, scale=scale, bias=bias, power=3.0, **more
    )
    own = F.softplus(-scale * (2 * ((rows.cos + 1) / 2) ** 3 - 1.4) - bias)
    return reduce_rows((0.7 * own + 0.3 * rows.others) / scale, rows.counted)


def _pairs(x, labels, refs=None, ref_labels=None):
    """The unit rows of both sides, and the masks of positives and of negatives."""
    other = ~torch.eye(len(x), dtype=torch.bool) if refs is None else True
    refs, ref_labels = (x, labels) if refs is None else (refs, ref_labels)
    other, same = other & (labels != -100)[:, None] & (ref_labels != -100), labels[:, None] == ref_labels
    return F.normalize(x), F.normalize(refs), other & same, other & ~same


def _lse(terms, mask):
    return terms.masked_fill(~mask, -1e30).logsumexp(1)


def _dense_supcon(x, labels, scale=10.0, **refs):
    a, b, positive, negative = _pairs(x, labels, **refs)
    terms = _lse(scale * a @ b.T, positive | negative)[:, None] - scale * a @ b.T
    return (terms.where(positive, 0).sum(1) / positive.sum(1).clamp(min=1)).sum() / positive.any(1).sum()


def _dense_siglip(x, labels, scale, bias, **refs):
    a, b, positive, negative = _pairs(x, labels, **refs)
    logits = scale * a @ b.T + bias[:, None]
    return (F.softplus(-logits) * positive + F.softplus(logits) * negative).sum(1)


def _dense_distance_npair(x, labels, scale, **refs):
    a, b, positive, negative = _pairs(x, labels, **refs)
    d = scale * (a[:, None] - b).norm(dim=2)
    negatives = _lse(-d, negative)
    return 3 * (F.softplus(negatives[:, None] + d) * positive).sum(1) + F.softplus(negatives)


def _classes(x, W, labels):
    """The cosines, the target's, and the masks of the other classes and of the rows that count."""
    c, own = reference.cosines(x, W), labels.clamp(min=0)
    return c, reference.own(c, own), torch.arange(len(W)) != own[:, None], labels >= 0


def _dense_curricular(x, W, labels, threshold, t=0.3, scale=64.0):
    c, own, other, counted = _classes(x, W, labels)
    others = _lse(curriculum(c, threshold[:, None], t, scale), other)
    return F.softplus(others - scale * (own.acos() + 0.5).cos(), threshold=100) * counted


def _dense_sphereface2(x, W, labels, bias, scale=40.0):
    c, own, other, counted = _classes(x, W, labels)
    others = (F.softplus(scale * (2 * ((c + 1) / 2) ** 3 - 0.6) + bias, threshold=100) * other).sum(1)
    own = F.softplus(-scale * (2 * ((own + 1) / 2) ** 3 - 1.4) - bias)
    return ((0.7 * own + 0.3 * others) / scale)[counted].mean()


def learned(value):
    return torch.as_tensor(value).requires_grad_()


class Extension(NamedTuple):
    fused: Callable
    dense: Callable
    variant: Variant
    numbers: Callable  # of the batch's size

    def inputs(self, dtype=torch.float32, **sizes):
        arguments = (head_inputs if self.variant.loss == "arcface" else pair_inputs)(self.variant, dtype, **sizes)
        return arguments | self.numbers(len(arguments["x"]))


_HEAD, _PAIRS, _REFS = Variant("arcface"), Variant("circle"), Variant("circle", form="refs")
EXTENSIONS = {
    "supcon": Extension(supcon, _dense_supcon, _PAIRS, lambda _: {}),
    "siglip": Extension(
        siglip, _dense_siglip, _REFS, lambda rows: {"scale": learned(10.0), "bias": learned(-torch.rand(rows))}
    ),
    "distance-npair": Extension(distance_npair, _dense_distance_npair, _PAIRS, lambda _: {"scale": learned(4.0)}),
    # The terms meet where c = 1 - t, so that rounding cannot put a cosine on the wrong side of a step.
    "curricular": Extension(
        curricular, _dense_curricular, _HEAD, lambda rows: {"threshold": torch.full((rows,), 0.05), "t": learned(0.95)}
    ),
    "sphereface2": Extension(sphereface2, _dense_sphereface2, _HEAD, lambda _: {"bias": learned(8.0)}),
}
