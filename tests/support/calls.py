"""Every call that reaches another kernel, with its float64 reference.

These are the variants, and what only modules, the optimizer, the drop-ins, mixed dtypes and the settings reach.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import fastloss
from fastloss.ops.search import plan_search
from fastloss.search import top_classes
from support import pair_reference, reference
from support.compare import DTYPES, LIMITS
from support.extensions import EXTENSIONS
from support.fused_step import through_fused_step
from support.pair_variants import PAIRS, infonce_inputs, pair_inputs
from support.variants import HEADS, Variant, head_inputs

DTYPE_NAMES = dict(zip(("fp32", "bf16", "fp16"), DTYPES, strict=True))
WIDTH = 512  # the least at which each dtype takes its own kernels
PLAIN = ("arcface", "arcface-fused-step", "circle")


class Prepared(NamedTuple):
    fused: Callable
    dense: Callable
    arguments: dict[str, Any]


class Call(NamedTuple):
    name: str
    prepare: Callable[[torch.dtype, int, str], Prepared]  # from the dtype, the width and the device
    dtype_name: str = "bf16"
    features: int = WIDTH
    workspace: int | None = None
    tf32: bool = False
    waits: bool = False  # it reads values on the host, as sparse gradients and drop-ins may

    def __str__(self):
        return f"{self.name}-{self.dtype_name}-{self.features}"

    @property
    def dtype(self):
        return DTYPE_NAMES[self.dtype_name]

    @property
    def limit(self):
        return LIMITS[torch.bfloat16 if self.tf32 else self.dtype]

    @contextmanager
    def prepared(self, device):
        """With the call's settings in force."""
        torch.manual_seed(0)
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if self.tf32 else "ieee"
        fastloss.set_workspace_limit(self.workspace)
        try:
            with fastloss.use_backend("triton"):
                yield self.prepare(self.dtype, self.features, device)
        finally:
            matmul.fp32_precision = before
            fastloss.set_workspace_limit(None)


def _function(variant, dtype, features, device):
    is_head = hasattr(reference, variant.loss)
    return Prepared(
        fused=getattr(fastloss, variant.loss),
        dense=getattr(reference if is_head else pair_reference, variant.loss),
        arguments=(head_inputs if is_head else pair_inputs)(variant, dtype, features=features),
    )


def _module(kind, variant, dtype, features, device, **options):
    """A module keeps its options on the device, where a function passes numbers."""
    _, dense, arguments = _function(variant, dtype, features, device)
    key = next((key for key in ("W", "centers", "proxies") if key in arguments), None)
    module = kind(*(arguments[key].shape if key else ()), **options).to(device)
    if "sample_rate" in options:
        dense = partial(dense, classes=module.sampled_classes(arguments["labels"].to(device)).cpu())

    def fused(x, labels, **weights):
        return torch.func.functional_call(module, {"weight": weights[key]} if key else {}, (x, labels))

    return Prepared(fused, dense, arguments)


def _infonce(dtype, features, device, clip=False):
    options = {"scale": torch.tensor(14.0, requires_grad=True), "symmetric": True} if clip else {}
    return Prepared(fastloss.infonce, pair_reference.infonce, infonce_inputs(features=features) | options)


def _extension(extension, dtype, features, device):
    return Prepared(extension.fused, extension.dense, extension.inputs(dtype, features=features))


def _fused_step(variant, dtype, features, device):
    prepared = _function(variant, dtype, features, device)
    return prepared._replace(fused=through_fused_step(prepared.fused))


def _namesakes(name, **options):
    kinds = getattr(fastloss.optim, f"Sparse{name}"), getattr(torch.optim, name)
    return [partial(kind, lr=0.1, weight_decay=0.01, **options) for kind in kinds]


def _sparse_steps(optimizers, dtype, features, device):
    """The weights after two steps on every third row."""
    rows, (ours, theirs) = torch.arange(0, 300, 3), optimizers

    def stepped(kind, weight, gradient):
        optimizer = kind([weight])
        for _ in range(2):
            weight.grad = gradient
            optimizer.step()
        return weight

    def fused(W, gradient):
        sparse = torch.sparse_coo_tensor(on_device, gradient, W.shape, is_coalesced=True, check_invariants=False)
        return stepped(ours, W, sparse).float()

    def dense(W, gradient):
        return W.index_copy(0, rows, stepped(theirs, W[rows], gradient))

    on_device = rows[None].to(device)
    W, gradient = (torch.randn(count, features).to(dtype) for count in (300, len(rows)))
    return Prepared(fused, dense, {"W": W, "gradient": gradient})


def _fused_steps(optimizers, dtype, features, device):
    """How far two steps move the weights."""

    @torch.enable_grad()
    def moved(loss, kind, x, W, labels):
        weight = W.clone().requires_grad_()
        optimizer = kind([weight])
        for _ in range(2):
            optimizer.zero_grad()
            loss(x, weight, labels, scale=8.0).backward()
            optimizer.step()
        return weight.detach() - W

    ours, theirs = optimizers
    fused = partial(moved, fastloss.arcface, lambda weights: ours(weights, fuse=weights))
    arguments = head_inputs(Variant("arcface", {}, "frozen-x frozen-W"), dtype, features=features)
    return Prepared(fused, partial(moved, reference.arcface, theirs), arguments)


def _optimizer_calls():
    momentum, adamw = _namesakes("SGD", momentum=0.9), _namesakes("AdamW", eps=0.1)
    for dtype_name in DTYPE_NAMES:
        yield Call("sgd-momentum", partial(_sparse_steps, momentum), dtype_name, waits=True)
        for name in ("arcface", "arcface-transposed", "arcface-large-batch", "arcface-everything", "softmax-bias"):
            yield Call(f"{name}-fused-step", partial(_fused_step, HEADS[name]), dtype_name)
        yield Call("adamw-fused-step", partial(_fused_steps, adamw), dtype_name, waits=True)
    for features in (128, 256, 768):
        yield Call("arcface-fused-step", partial(_fused_step, HEADS["arcface"]), features=features)
    yield Call("arcface-fused-step-recomputed", partial(_fused_step, HEADS["arcface"]), workspace=1)
    yield Call("adamw", partial(_sparse_steps, adamw), "fp32", waits=True)
    others = {
        "sgd": _namesakes("SGD"),
        "nesterov": _namesakes("SGD", momentum=0.9, nesterov=True),
        "amsgrad": _namesakes("AdamW", eps=0.1, amsgrad=True, fused=True),
    }
    for name, optimizers in others.items():
        yield Call(f"{name}-fused-step", partial(_fused_steps, optimizers), waits=True)


def _drop_in(loss, miner, dtype, features, device):
    import pytorch_metric_learning.losses
    import pytorch_metric_learning.miners

    from fastloss.dropin import pml

    def call(library, x, labels):
        mined = miner and getattr(library.miners, miner)()(x, labels)
        return getattr(library.losses, loss)()(x, labels, mined)

    arguments = pair_inputs(PAIRS["circle"], dtype, features=features)
    arguments["labels"].clamp_(min=0)
    return Prepared(partial(call, pml), partial(call, pytorch_metric_learning), arguments)


def _topk(dtype, features, device, bias=False):
    """The values alone, as a near tie may swap two ids."""

    def fused(x, W, b):
        return top_classes(x, W, 5, split=None, normalize=not bias, bias=b if bias else None, progress=False).values

    def dense(x, W, b):
        return (x @ W.T + b if bias else reference.cosines(x, W)).topk(5).values

    x, W = (torch.randn(count, features).to(dtype) for count in (37, 300))
    return Prepared(fused, dense, {"x": x, "W": W, "b": torch.randn(300)})


def _sift(dtype, features, device, cut=False):
    """One tile of `metrics.verification`: the counts above two windows, and the sum of the squares within them."""
    spans = torch.stack([torch.arange(150), torch.arange(150).clamp(min=140)], 1).int()

    def fused(x, windows):
        from fastloss import kernels

        left, right = (kernels.search_operand(plan_search(x, x, k=1), x, left=side) for side in (True, False))
        above, inside = kernels.sift(left, right, spans=spans.to(device) if cut else None, windows=windows)
        return torch.cat([above / 1e4, inside.square().sum()[None]])

    def dense(x, windows):
        cosines, columns = reference.cosines(x, x), torch.arange(150)
        cosines = cosines[(columns >= spans[:, :1]) & (columns < spans[:, 1:])] if cut else cosines.flatten()
        low, high = (cosines[:, None] >= edge for edge in windows.T)
        return torch.cat([high.sum(0) / 1e4, cosines[(low ^ high).any(1)].square().sum()[None]])

    windows = torch.tensor([[-0.02, -0.01], [0.05, 0.09]])
    return Prepared(fused, dense, {"x": torch.randn(150, features).to(dtype), "windows": windows})


def _variant_calls(features):
    for name, variant in (HEADS | PAIRS).items():
        for dtype_name in DTYPE_NAMES if variant.products else ["bf16"]:
            yield Call(name, partial(_function, variant), dtype_name, features)


def _other_calls():
    arcface, circle, nn = partial(_function, HEADS["arcface"]), partial(_function, PAIRS["circle"]), fastloss.nn
    for features in (2, 100, 136, 4096):  # under bfloat16 a head multiplies in float32, float16 or bfloat16 by width
        yield Call("arcface", arcface, features=features)
    yield from (Call("circle", circle, features=features) for features in (100, 4096))
    for form in ("half-x", "half-W"):
        yield Call(f"arcface-{form}", partial(_function, Variant("arcface", {}, form)), features=136)
    yield Call("arcface-tf32", arcface, "fp32", tf32=True)
    searches = {"topk": _topk, "topk-bias": partial(_topk, bias=True), "sift": _sift}
    searches["sift-spans"] = partial(_sift, cut=True)
    sparse = partial(_module, nn.ArcFace, HEADS["arcface"], sample_rate=0.5, sparse_grad=True)
    for dtype_name in DTYPE_NAMES:
        yield Call("sparse-grad", sparse, dtype_name, waits=True)
        for name in ("arcface", "margin-logits", "circle"):
            yield Call(f"{name}-recomputed", partial(_function, (HEADS | PAIRS)[name]), dtype_name, workspace=1)
    for name in ("arcface-everything", "softmax-bias", "triplet", "proxy-anchor"):
        yield Call(f"{name}-recomputed", partial(_function, (HEADS | PAIRS)[name]), workspace=1)
    for kind, loss in [(nn.ArcFace, "arcface"), (nn.Center, "center"), (nn.Circle, "circle"), (nn.Triplet, "triplet")]:
        yield Call(f"{loss}-module", partial(_module, kind, Variant(loss)))
    yield from (Call("infonce", _infonce, dtype_name) for dtype_name in DTYPE_NAMES)
    for dtype_name in ("fp32", "fp16"):  # a search multiplies in one of these
        yield from (Call(name, call, dtype_name, waits=True) for name, call in searches.items())
    yield Call("infonce-clip", partial(_infonce, clip=True))
    for name, extension in EXTENSIONS.items():
        if extension.variant.loss != "arcface":  # the built-in heads reach those kernels
            yield Call(f"extension-{name}", partial(_extension, extension))
    yield Call("sphereface2-recomputed", partial(_function, HEADS["sphereface2"]), "fp16", workspace=1)
    yield Call("arcface-hard-fused-step", partial(_fused_step, HEADS["arcface-hard"]), workspace=1)
    if find_spec("pytorch_metric_learning"):
        yield Call("drop-in-hinge", partial(_drop_in, "ContrastiveLoss", None), "fp32", waits=True)
        yield Call("drop-in-mined", partial(_drop_in, "CircleLoss", "MultiSimilarityMiner"), "fp32", waits=True)


def every_call(widths=(WIDTH,)):
    return [*(call for features in widths for call in _variant_calls(features)), *_other_calls(), *_optimizer_calls()]


def call_named(name):
    return next(call for call in every_call([int(name.rpartition("-")[2])]) if str(call) == name)


def sample(calls, one_in):
    """Some of the variants, which take the dtypes in turn, and the plain calls in every dtype."""
    groups = defaultdict(list)
    for call in calls:
        groups[call.name, call.features].append(call)
    chosen = [group[place % len(group)] for place, group in enumerate(list(groups.values())[::one_in])]
    return [call for call in calls if call in chosen or (call.name in PLAIN and call.features == WIDTH)]
