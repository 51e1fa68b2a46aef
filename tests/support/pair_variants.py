"""Every way of calling a pair or proxy loss that builds another kernel. Each is interpreted, and compiled."""

import torch

from support.variants import Variant

MINING = ["all", "hard", "semihard", "batch_hard", "nearest_semihard"]
PAIRS = {
    "circle": Variant("circle"),
    "circle-refs": Variant("circle", {"reduction": "none", "margin": 0.25}, "refs"),
    "circle-half": Variant("circle", {"gamma": torch.tensor(32.0)}, "half transposed int32"),
    "npair": Variant("npair"),
    "npair-normalized": Variant("npair", {"normalize": True, "scale": 8.0, "reduction": "sum"}, "refs frozen-x", False),
    "supcon": Variant("supcon"),
    "supcon-learned": Variant(
        "supcon", {"scale": torch.tensor(6.0, requires_grad=True), "reduction": "none"}, "refs self", False
    ),
    "multi-similarity": Variant("multi_similarity", products=False),
    "multi-similarity-all": Variant("multi_similarity", {"epsilon": None}, "refs frozen-refs self", False),
    "contrastive": Variant("contrastive", {"margin": 1.4}),
    "contrastive-refs": Variant("contrastive", {"margin": 4.0, "normalize": False, "reduction": "none"}, "refs self"),
    "contrastive-no-grad": Variant("contrastive", {}, "frozen-x", False),
    "triplet": Variant("triplet"),
    "triplet-cosine": Variant("triplet", {"distance": "cosine", "normalize": False}, "refs"),
    "proxy-anchor": Variant("proxy_anchor"),
    "proxy-nca": Variant("proxy_nca", products=False),
    "proxy-nca-positive": Variant(
        "proxy_nca", {"include_positive": True, "scale": 8.0, "reduction": "none"}, "", False
    ),
}
for _mining in MINING:
    _euclidean = {"mining": _mining, "distance": "euclidean", "return_stats": True}
    _soft = {"mining": _mining, "soft": True, "normalize": False, "margin": 1.0, "reduction": "none"}
    PAIRS[f"{_mining}"] = Variant("triplet", {"mining": _mining, "reduction": "mean_active"}, products=False)
    PAIRS[f"{_mining}-euclidean"] = Variant("triplet", _euclidean, "refs self", False)
    PAIRS[f"{_mining}-soft"] = Variant("triplet", _soft, products=False)


def clustered(labels, centers, spread=1.5):
    return (centers[labels % len(centers)] + spread * torch.randn(len(labels), centers.shape[1])) / centers.shape[
        1
    ] ** 0.5


def infonce_inputs(queries=19, keys=23, features=12, spread=3.0):
    """The keys past the queries' are extra negatives."""
    centers = torch.randn(max(keys, 1), features) * (12 / features) ** 0.25
    counts = {"queries": queries, "keys": keys}
    return {name: clustered(torch.arange(n), centers, spread).requires_grad_() for name, n in counts.items()}


def pair_inputs(variant, dtype=torch.float32, batch=19, features=None, groups=5, refs=23):
    """Arguments for a variant: shuffled, uneven groups that overlap, a row with no positive, and ignored rows."""
    form = variant.form.split()
    features = features or (12 if dtype == torch.float32 else 136)
    centers, labels = torch.randn(groups, features) * (12 / features) ** 0.25, torch.randint(groups, (batch,))
    x = clustered(labels, centers)
    labels[0], labels[3::7] = groups, -100
    x = x.T.contiguous().T if "transposed" in form else x
    arguments = {"x": (x.to(dtype) if "half" in form else x).requires_grad_("frozen-x" not in form)}
    if variant.loss.startswith("proxy"):
        arguments["proxies"] = clustered(torch.arange(groups + 30), centers).requires_grad_()
    arguments["labels"] = labels.int() if "int32" in form else labels
    if "refs" in form:
        ref_labels = torch.randint(groups, (refs,))
        arguments["refs"] = clustered(ref_labels, centers).requires_grad_("frozen-refs" not in form)
        arguments["ref_labels"] = ref_labels.index_fill(0, torch.tensor(refs // 2), -100)
    if "self" in form:
        arguments["self_index"] = torch.randint(-1, refs, (batch,))
    return arguments | variant.options
