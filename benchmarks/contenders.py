"""Each way to compute a cell, as a step that can be timed."""

import traceback
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

import fastloss
from benchmarks.baselines import heads, libraries, pairs
from benchmarks.cells import RESHAPING, Cell
from fastloss.measure import Step

OURS = ("function", "module", "drop-in")
YARDSTICK = "arcface"  # fastloss's, beside a head that does more for each class
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MODULES = {name.lower(): getattr(fastloss.nn, name) for name in fastloss.nn.__all__}

Call = tuple[Callable[[], Tensor], list[Tensor]]  # the loss, and what needs its gradient


def _labels(cell: Cell, rows: int) -> Tensor:
    if cell.classes:
        return torch.randint(cell.classes, (rows,))
    return torch.arange(rows) // cell.group if cell.group else (torch.rand(rows) ** 2 * rows / 6).long()


def _compiled(function: Callable) -> Callable:
    return torch.compile(function, fullgraph=True, dynamic=False)


def calls(cell: Cell, device: torch.device) -> dict[str, Call]:
    torch.manual_seed(0)
    torch.compiler.reset()
    with device:
        labels, x = _labels(cell, cell.batch), torch.randn(cell.batch, cell.features)
        options: dict = {"mining": cell.mining} if cell.mining else dict(RESHAPING.get(cell.loss, {}))
        inputs: dict = {}
        if cell.classes:
            W = torch.randn(cell.classes, *[cell.sub_centers][: cell.sub_centers - 1], cell.features).mul_(0.01)
            arguments = (x, (W.T.contiguous().T if cell.transposed else W).requires_grad_(), labels)
            if "bias" in options:  # it is learned
                options["bias"] = torch.tensor(options["bias"], requires_grad=True)
            plain = partial(
                heads.inter_top_k if "hard_k" in options else getattr(heads, cell.function), *arguments, **options
            )
        elif cell.loss == "infonce":
            keys, options = torch.randn_like(x).add_(x, alpha=0.3).requires_grad_(), {"symmetric": cell.symmetric}
            arguments, plain = (x, keys), partial(pairs.infonce, x, keys, **options)
        else:
            x += 0.4 * torch.randn(cell.batch, cell.features)[labels]  # part-way through training
            if cell.refs:
                inputs = {"refs": torch.randn(cell.refs, cell.features), "ref_labels": _labels(cell, cell.refs)}
            arguments, largest = (x, labels), int(inputs.get("ref_labels", labels).bincount().max())
            batch = pairs.Batch(x, labels, inputs.get("refs"), inputs.get("ref_labels"), largest)
            plain = partial(getattr(pairs, cell.function), batch, **options)
    leaves = [x.requires_grad_(), *(tensor for tensor in arguments[1:] if tensor.is_floating_point())]
    function = getattr(fastloss, cell.function)
    found = {"function": (partial(function, *arguments, **options, **inputs), leaves), "eager": (plain, leaves)}
    if cell.loss in RESHAPING:
        found[YARDSTICK] = partial(fastloss.arcface, *arguments), leaves
    if cell.large:
        found["compiled"] = partial(_compiled(plain.func), *plain.args, **plain.keywords), leaves
    if (peer := libraries.sentence_transformers(cell)) is not None:
        found["sentence-transformers"] = partial(peer, x, labels), leaves
    if (chunked := libraries.linear_cross_entropy(cell)) is not None:
        found["linear_cross_entropy"] = partial(chunked, *arguments), leaves
    if cell.every_interface:
        sizes = (cell.classes, cell.features) if cell.classes else ()
        centers = {"sub_centers": cell.sub_centers} if cell.sub_centers > 1 else {}
        module = _MODULES[cell.function.replace("_", "")](*sizes, **centers, **options).to(device)
        found["module"] = partial(module, x, arguments[-1], **inputs), [x, *module.parameters()] if sizes else leaves
    if libraries.HAS_PML:
        found |= _pml_calls(cell, x, labels, tuple(inputs.values()))
    return {name: call for name, call in found.items() if name not in cell.without}


def _pml_calls(cell: Cell, x: Tensor, labels: Tensor, refs: tuple[Tensor, ...]) -> dict[str, Call]:
    import pytorch_metric_learning.losses
    import pytorch_metric_learning.miners

    from fastloss.dropin import pml

    sources = {} if "pml" in cell.without else {"pml": pytorch_metric_learning}
    sources |= {"drop-in": pml} if cell.every_interface else {}

    def call(loss: Callable, miner: Callable | None) -> Tensor:
        return loss(x, labels, None if miner is None else miner(x, labels, *refs), *refs)

    built = {name: libraries.pml_pair(cell, source.losses, source.miners) for name, source in sources.items()}
    return {
        name: (partial(call, *pair), [x, *pair[0].to(x.device).parameters()]) for name, pair in built.items() if pair
    }


def step(cell: Cell, call: Call) -> Step:
    """Returns the loss and its gradients."""
    loss, leaves = call
    device, dtype = leaves[0].device.type, DTYPES[cell.dtype]

    def run() -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(cell.train), torch.autocast(device, dtype, enabled=dtype != torch.float32):
            value = loss()
        return value.detach(), *(torch.autograd.grad(value, leaves) if cell.train else ())

    return run


def out_of_memory(ways: dict[str, Step], ours: Collection[str] = OURS) -> list[str]:
    """The peers whose step the device cannot hold. That is a result; for fastloss itself it is a failure."""
    too_large = []
    for name in [name for name in ways if name not in ours]:
        try:
            ways[name]()
        except Exception as error:
            # The compiler wraps the errors that it meets.
            if "OutOfMemoryError" not in "".join(traceback.format_exception(error)):
                raise
            too_large.append(name)
    return too_large
