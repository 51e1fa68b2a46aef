"""Every way of calling a loss that builds another kernel. Each is interpreted, and compiled."""

from typing import Any, NamedTuple

import torch


class Variant(NamedTuple):
    loss: str
    options: dict[str, Any] = {}
    form: str = ""  # words that change the inputs; see `head_inputs`
    products: bool = True  # False if its matrix products are those of another variant


def _learned(*shape, low=0.1, high=0.5):
    return lambda batch: (low + (high - low) * torch.rand([batch for _ in shape])).requires_grad_()


HEADS = {
    "softmax": Variant("softmax"),
    "softmax-bias": Variant("softmax", {"label_smoothing": 0.1, "return_stats": True}, "bias"),
    "softmax-bias-only": Variant("softmax", {}, "bias frozen-x frozen-W"),
    "softmax-sampled": Variant("softmax", {}, "bias classes"),
    "softmax-half": Variant("softmax", {}, "half-x half-W"),
    "lsoftmax": Variant("lsoftmax", products=False),
    "sphereface": Variant("sphereface", {"reduction": "sum"}, products=False),
    "sphereface-scaled": Variant("sphereface", {"scale": 20.0, "margin": 4, "blend": 1.0}, products=False),
    "cosface": Variant("cosface", {"reduction": "none"}, "int32", products=False),
    "cosface-learned": Variant("cosface", {"margin": _learned("B"), "scale": _learned(low=20, high=30)}, "", False),
    "cosface-filter": Variant("cosface", {"filter_above": 0.6}, "twins"),
    "arcface": Variant("arcface"),
    "arcface-learned": Variant("arcface", {"margin": _learned(), "reduction": "none"}, products=False),
    "arcface-continuous": Variant("arcface", {"past_pi": "continuous", "margin": _learned("B")}, products=False),
    "arcface-clip": Variant("arcface", {"past_pi": "clip", "straight_through": True}, products=False),
    "arcface-wrap": Variant("arcface", {"past_pi": "wrap", "margin": _learned("B", low=-0.9)}, products=False),
    "arcface-easy": Variant("arcface", {"easy_margin": True}, products=False),
    "arcface-stats": Variant("arcface", {"return_stats": True}),
    "arcface-smoothing": Variant("arcface", {"label_smoothing": 0.2}),
    "arcface-sampled": Variant("arcface", {}, "classes"),
    "arcface-sub-centers": Variant("arcface", {}, "sub-centers"),
    "arcface-transposed": Variant("arcface", {}, "transposed"),
    "arcface-half": Variant("arcface", {}, "half-x half-W"),
    "arcface-frozen-W": Variant("arcface", {}, "frozen-W"),
    "arcface-frozen-x": Variant("arcface", {}, "frozen-x"),
    "arcface-no-grad": Variant("arcface", {}, "frozen-x frozen-W"),
    "arcface-large-batch": Variant("arcface", {}, "large-batch"),
    "arcface-everything": Variant(
        "arcface", {"label_smoothing": 0.1, "return_stats": True, "filter_above": 0.6}, "classes sub-centers twins"
    ),
    "arcface-hard": Variant("arcface", {"hard_k": 5, "hard_margin": 0.06}),
    "arcface-hard-everything": Variant(
        "arcface",
        {
            "hard_k": 3,
            "hard_margin": _learned(high=0.2),
            "scale": _learned(low=20, high=30),
            "label_smoothing": 0.1,
            "return_stats": True,
        },
        "classes sub-centers class-weight",
        products=False,
    ),
    # The two logits meet at c = 1 - t, and few cosines are near a row's step, which rounding could cross.
    "curricularface": Variant("curricularface", {"t": 0.95}),
    "circle-softmax": Variant("circle_softmax", {"gamma": _learned(low=60, high=70), "label_smoothing": 0.1}),
    "sphereface2": Variant("sphereface2", {"bias": _learned(low=7, high=8)}),
    "softmax-class-weight": Variant("softmax", {"label_smoothing": 0.2}, "bias class-weight", products=False),
    "combined": Variant("margin_softmax", {"m1": 1.35, "m2": _learned("B"), "m3": _learned()}, products=False),
    "combined-tensor-m1": Variant("margin_softmax", {"m1": torch.tensor(1.0), "m2": 0.3, "m3": 0.2}, products=False),
    "psi": Variant("margin_softmax", {"psi": lambda c: c**3 - 0.3, "easy_margin": True}, products=False),
    "center": Variant("center"),
    "center-rows": Variant("center", {"reduction": "none"}, "transposed half-x"),
    "similarity": Variant("similarity"),
    "margin-logits": Variant("margin_logits", {"m2": _learned("B"), "scale": _learned(low=20, high=30)}, "aligned"),
}


def head_inputs(variant, dtype=torch.float32, batch=37, classes=300, features=None):
    """Arguments for a variant, part-way through training, with repeated, ignored and opposite rows."""
    form = variant.form.split()
    features = features or (20 if dtype == torch.float32 else 136)
    batch, classes = (520, 130) if "large-batch" in form else (batch, classes)
    W = torch.randn(classes, *([3] if "sub-centers" in form else []), features) / features**0.5
    labels = torch.randint(classes, (batch,))
    labels[batch // 2 :: 3], labels[-1] = int(labels[0]), classes - 1
    if "twins" in form:
        W[1::2] = W[::2] + 0.1 * W[1::2]
    along = torch.empty(batch, 1).uniform_(0, 1.5 if "twins" not in form else 0.1)
    # Summed over a whole matrix, opposite rows would cancel the others in the scale's gradient.
    along[::5] = 4.0 if {"twins", "aligned"} & {*form} else -4.0
    own = W[labels] if W.dim() == 2 else W[labels, torch.randint(3, (batch,))]
    x = 3 * (torch.randn(batch, features) / features**0.5 + along * own)
    labels[3::7] = -100
    x, W = (t.to(dtype) if f"half-{name}" in form else t for name, t in (("x", x), ("W", W)))
    if "transposed" in form:
        x, W = x.T.contiguous().T, W.T.contiguous().T
    x.requires_grad_("frozen-x" not in form)
    W.requires_grad_("frozen-W" not in form)
    if variant.loss == "similarity":
        return {"a": x, "b": W}

    arguments = {"x": x, "centers" if variant.loss == "center" else "W": W}
    arguments["labels"] = labels.int() if "int32" in form else labels
    if "bias" in form:
        arguments["bias"] = torch.randn(classes, requires_grad=True)
    if "class-weight" in form:
        arguments["class_weight"] = 3 * torch.rand(classes) * (torch.arange(classes) % 7 > 0)
    if "classes" in form:
        ids = torch.cat([labels[labels >= 0], torch.randint(classes, (classes // 2,))]).unique()
        ids = torch.cat([ids, torch.full((5,), -1)])
        arguments["classes"] = ids[torch.randperm(len(ids))]
    return arguments | {k: v(batch) if callable(v) and k != "psi" else v for k, v in variant.options.items()}
