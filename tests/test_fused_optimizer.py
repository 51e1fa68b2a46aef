"""`fuse=`: a loop gives what it gives with `torch.optim`, or raises."""

import copy
import gc
import io
import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import nn
from fastloss.distributed import clip_grad_norm_, shard_classes
from fastloss.dropin import insightface
from fastloss.optim import SparseAdamW, SparseSGD
from support import pair_reference
from support.backends import backend_fixture
from support.compare import assert_matches
from support.fused_step import through_fused_step
from support.pair_variants import PAIRS, pair_inputs
from support.variants import HEADS, head_inputs

any_backend = backend_fixture("torch", "torch-gpu", "triton")
CLASSES, FEATURES = 23, 8
NAMESAKES = {SparseSGD: torch.optim.SGD, SparseAdamW: torch.optim.AdamW}
SGD = partial(SparseSGD, lr=0.1, momentum=0.9, weight_decay=0.01)
ADAMW = partial(SparseAdamW, lr=0.01, eps=1e-3)
both_optimizers = pytest.mark.parametrize("optimizer", [SGD, ADAMW], ids=["sgd", "adamw"])

TAKING_W = [
    name
    for name, variant in HEADS.items()
    if "frozen-W" not in variant.form and variant.loss not in ("center", "similarity", "margin_logits")
]
# The others reach no other kernel.
INTERPRETED = ["arcface", "arcface-everything", "arcface-smoothing", "arcface-transposed", "softmax-bias"]


@pytest.mark.parametrize("name", TAKING_W)
@pytest.mark.parametrize("workspace", [None, 1])
def test_each_head(any_backend, name, workspace):
    if any_backend.name == "triton" and name not in INTERPRETED:
        pytest.skip("it adds nothing in the interpreter")
    variant, dtype = HEADS[name], torch.float16 if "half" in name else torch.float32
    fastloss.set_workspace_limit(workspace)
    fused = through_fused_step(getattr(fastloss, variant.loss))
    assert_matches(any_backend, variant.loss, head_inputs(variant, dtype), dtype, fused=fused)


def test_rows_wider_than_a_tile(backend):
    fastloss.set_workspace_limit(2**23)  # all is kept, and the gradient's buffer takes three pieces
    arguments = head_inputs(HEADS["arcface-sampled"], batch=9, classes=1400, features=520)
    assert_matches(backend, "arcface", arguments, fused=through_fused_step(fastloss.arcface))


def test_proxy_nca(backend):
    functions = {"dense": pair_reference.proxy_nca, "fused": through_fused_step(fastloss.proxy_nca)}
    assert_matches(backend, "proxy_nca", pair_inputs(PAIRS["proxy-nca"]), **functions)


class Model(torch.nn.Module):
    def __init__(self, head=None):
        super().__init__()
        self.backbone = torch.nn.Linear(FEATURES, FEATURES)
        self.head = nn.ArcFace(CLASSES, FEATURES, scale=4.0) if head is None else head
        torch.nn.init.normal_(self.head.weight)

    def forward(self, x, labels):
        return self.head(self.backbone(x), labels)


def batches(like, count=4):
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        x, labels = torch.randn(6, FEATURES, generator=generator), torch.randint(CLASSES, (6,), generator=generator)
        yield x.to(like.device, like.dtype), labels.to(like.device)


def namesake(optimizer):
    return partial(NAMESAKES[optimizer.func], **optimizer.keywords)


def plain_loop(model, optimizer, loss=None):
    for x, labels in batches(model.backbone.weight):
        optimizer.zero_grad()
        (loss or Model.__call__)(model, x, labels).backward()
        optimizer.step()


def follows_torch(loop, optimizer=SGD, model=None, formed=False, unfused=None):
    """Unless the gradient may be `formed`, it must never be in memory."""
    plain = Model().double() if model is None else model
    fused = copy.deepcopy(plain)
    theirs = (unfused or namesake(optimizer))(plain.parameters())
    ours = optimizer(fused.parameters(), fuse=[fused.head.weight])
    loop(plain, theirs)
    allocate = fastloss.core.outputs.allocate_head_backward
    with patch("fastloss.core.outputs.allocate_head_backward", side_effect=allocate) as allocated:
        loop(fused, ours)
    assert formed or not any(call.args[0].need_weight for call in allocated.call_args_list)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert type(fused.head.weight) is torch.nn.Parameter
    return fused


OPTIONS = [
    partial(SparseSGD, lr=0.1, weight_decay=0.1),
    partial(SGD, dampening=0.3, maximize=True),
    partial(SGD, nesterov=True, lr=torch.tensor(0.125)),
    ADAMW,
    partial(ADAMW, amsgrad=True, betas=(0.5, 0.6), maximize=True),
    partial(ADAMW, fused=True),
]


@pytest.mark.parametrize("optimizer", OPTIONS)
def test_each_rule(any_backend, optimizer):
    follows_torch(plain_loop, optimizer, Model().to(any_backend.device))


@both_optimizers
def test_schedulers_groups_and_closures(optimizer):
    def loop(model, optimizer):
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "weight_decay": 0.3})
        steps, scheduler = [], torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=5)
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        for x, labels in batches(model.backbone.weight):
            model.zero_grad()
            optimizer.step(lambda: model(x, labels).backward())  # noqa: B023
            scheduler.step()
        assert len(steps) == 4

    follows_torch(loop, optimizer)


def _set_to_none(model, _):
    for parameter in model.parameters():
        parameter.grad = None


@pytest.mark.parametrize("clear", [lambda _, o: o.zero_grad(), lambda m, _: m.zero_grad(), _set_to_none])
def test_skipped_steps_and_steps_after_zero_grad(clear):
    def loop(model, optimizer):
        for number, (x, labels) in enumerate(batches(model.backbone.weight, 5)):
            model(x, labels).backward()
            if number == 2:
                clear(model, optimizer)
            if number != 1:
                optimizer.step()
            clear(model, optimizer)

    follows_torch(loop)


def accumulating(model, optimizer, loss=None):
    buffer = torch.empty_like(next(batches(model.backbone.weight))[0])
    for number, (x, labels) in enumerate(batches(model.backbone.weight, 6)):
        (loss or Model.__call__)(model, buffer.copy_(x), labels).backward()
        if getattr(optimizer, "fused_gradients", None):
            assert model.head.weight.grad is None
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


@both_optimizers
def test_accumulation(backend, optimizer):
    loop = partial(accumulating, loss=lambda model, x, labels: model.head(x, labels))
    follows_torch(loop, optimizer, Model().to(backend.device), formed=True)


def _weight(model):
    return model.head.weight


OTHER_LOSSES = {
    "two-heads": lambda m, x, y: m(x, y) + fastloss.cosface(x, _weight(m), y, scale=3.0),
    "regulariser": lambda m, x, y: m(x, y) + _weight(m).square().mean(),
    "center": lambda m, x, y: fastloss.center(x, _weight(m), y) + m(x, y),
    "logits": lambda m, x, y: m(x, y) + m.head.logits(x).square().mean(),
    "slice": lambda m, x, y: fastloss.softmax(x, _weight(m)[:20], y % 20),
    "derived": lambda m, x, y: fastloss.softmax(x, 2 * _weight(m), y),
    "two-layouts": lambda m, x, y: m(x, y) + fastloss.softmax(x, _weight(m).view(FEATURES, CLASSES).T, y),
    "empty-batch": lambda m, x, y: m(x[:0], y[:0]),
    "gradient-penalty": lambda m, x, y: m(x, y) * torch.autograd.grad(m(x, y), _weight(m))[0].norm(),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_other_gradients_reach_the_weight(name):
    follows_torch(partial(plain_loop, loss=OTHER_LOSSES[name]), formed=True)


def test_a_hook_on_the_weight_sees_its_gradient():
    def loop(model, optimizer):
        model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        plain_loop(model, optimizer)

    follows_torch(loop, formed=True)


def _stored_transposed(model, x, labels):
    return fastloss.arcface(model.backbone(x), _weight(model).view(FEATURES, CLASSES).T, labels, scale=4.0)


def _offloaded(model, x, labels):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.clone(memory_format=torch.contiguous_format), lambda t: t
    ):
        return _stored_transposed(model, x, labels)


WRAPPED = {
    "transposed": _stored_transposed,
    "offloaded": _offloaded,
    "frozen-x": lambda m, x, y: m.head(x, y),
    "checkpoint": lambda m, x, y: checkpoint(m, x, y, use_reentrant=False),
    "reentrant": lambda m, x, y: checkpoint(m, x.clone().requires_grad_(), y, use_reentrant=True),
    "compiled": lambda m, x, y: torch.compile(m, backend="aot_eager")(x, y),
    "compiled-transposed": lambda m, x, y: torch.compile(_stored_transposed, backend="aot_eager")(m, x, y),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_stays_fused(name):
    torch.compiler.reset()
    follows_torch(partial(plain_loop, loss=WRAPPED[name]))
    follows_torch(partial(accumulating, loss=WRAPPED[name]), formed=True)


@pytest.mark.parametrize("part", ["all", "backward", "step", "zero_grad", "module_zero_grad"])
def test_any_part_of_the_loop_may_be_compiled(part):
    def trained(compiled):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = Model(nn.ArcFace(CLASSES, FEATURES, scale=4.0, sample_rate=0.3)).double()
        optimizer, scaler = SGD(model.parameters(), fuse=[model.head.weight]), torch.amp.GradScaler("cpu")

        def whole(x, labels):
            for zero_grad in ("zero_grad", "module_zero_grad"):
                parts["backward"](model(x + 1, labels))
                parts[zero_grad]()
            parts["backward"](scaler.scale(model(x, labels)))
            assert model.head.weight.grad is None
            parts["step"]()

        parts = {
            "all": whole,
            "backward": lambda loss: loss.backward(),
            "step": lambda: (scaler.step(optimizer), scaler.update()),
            "zero_grad": optimizer.zero_grad,
            "module_zero_grad": model.zero_grad,
        }
        if compiled:
            parts[part] = torch.compile(parts[part], backend="eager")
        for x, labels in batches(model.backbone.weight, 2):
            parts["all"](x, labels)
        return model.state_dict()

    torch.testing.assert_close(trained(compiled=True), trained(compiled=False))


def test_compiled_clipping_raises_too():
    model = Model()
    optimizer = SGD(model.parameters(), fuse=[model.head.weight])
    model(*next(batches(model.backbone.weight))).backward()
    with pytest.raises(RuntimeError, match="no grad to clip"):
        torch.compile(lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1), backend="eager")()
    assert optimizer.fused_gradients[0].pending


def scaled_loop(model, optimizer, every=1, unscale=False):
    scaler = torch.amp.GradScaler(model.backbone.weight.device.type, growth_interval=1)
    for number, (x, labels) in enumerate(batches(model.backbone.weight, 4 * every)):
        loss = model.head(x, labels)  # the head alone must show the overflow
        scaler.scale(loss * math.inf if number == every else loss).backward()
        if number % every == every - 1:
            if unscale:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() == 2**18


@pytest.mark.parametrize("fused", [None, True])
@both_optimizers
def test_grad_scaler(backend, optimizer, fused):
    follows_torch(scaled_loop, partial(optimizer, fused=fused), Model().to(backend.device))


@pytest.mark.parametrize("options", [{"every": 2}, {"unscale": True}])
def test_grad_scaler_with_a_formed_gradient(options):
    follows_torch(partial(scaled_loop, **options), ADAMW, Model(), formed=True)


@pytest.mark.parametrize("where", ["x", "weight"])
def test_grad_scaler_skips_what_is_not_finite(backend, where):
    head, (x, labels) = Model().head.to(backend.device), next(batches(backend.tensor([])))
    (x if where == "x" else head.weight.data)[int(where == "weight") * 22, 0] = math.inf
    optimizer, scaler = SGD([head.weight], fuse=head.weight), torch.amp.GradScaler(backend.device)
    before = head.weight.detach().clone()
    scaler.scale(head(x, labels.clamp(max=21))).backward()
    scaler.step(optimizer)
    assert torch.equal(head.weight, before)
    assert not optimizer.state


@pytest.mark.parametrize("loop", [plain_loop, accumulating])
@pytest.mark.parametrize("sparse_grad", [False, True])
@both_optimizers
def test_sampling_moves_only_the_rows_in_use(optimizer, sparse_grad, loop):
    """With 4 classes wanted and 6 rows, the list of classes has padding."""

    def as_sparse(model, optimizer):
        model.head.sparse_grad = sparse_grad or not optimizer.fused_gradients
        loop(model, optimizer)

    model = Model(nn.CosFace(CLASSES, FEATURES, scale=4.0, sample_rate=0.2, sub_centers=2)).double()
    follows_torch(as_sparse, optimizer, model, formed=loop is accumulating, unfused=optimizer)


def test_rows_out_of_use_are_not_touched(any_backend):
    weight, (x, labels) = any_backend.tensor(torch.randn(CLASSES, FEATURES)), next(batches(any_backend.tensor([])))
    optimizer, classes = ADAMW([weight], fuse=[weight]), torch.tensor([3, -1, 5, 20, -1], device=x.device)
    before = weight.detach().clone()
    fastloss.arcface(x, weight, labels % 2 * 2 + 3, classes=classes, scale=4.0).backward()
    optimizer.step()
    assert (weight != before).any(1).nonzero()[:, 0].tolist() == [3, 5, 20]
    assert optimizer.state[weight]["exp_avg"].any(1).nonzero()[:, 0].tolist() == [3, 5, 20]


@both_optimizers
@pytest.mark.parametrize("fused_first", [False, True])
def test_a_run_switches_at_a_checkpoint(optimizer, fused_first):
    """The first optimizer is still alive while the second steps."""

    def loop(model, own):
        if not hasattr(own, "fused_gradients"):
            return plain_loop(model, own), plain_loop(model, own)
        first, second = (own, namesake(optimizer)(model.parameters()))[:: 1 if fused_first else -1]
        plain_loop(model, first)
        second.load_state_dict(first.state_dict())
        plain_loop(model, second)
        own.load_state_dict(second.state_dict())

    follows_torch(loop, optimizer, formed=True)


def test_the_drop_in():
    head = insightface.PartialFC_V2(insightface.CombinedMarginLoss(4.0, 1.0, 0.5, 0.0), FEATURES, CLASSES)
    follows_torch(plain_loop, model=Model(head))


def test_clipping_the_whole_model():
    def loop(model, optimizer):
        for x, labels in batches(model.backbone.weight):
            model(x, labels).backward()
            fused = hasattr(optimizer, "fused_gradients")
            assert (clip_grad_norm_ if fused else torch.nn.utils.clip_grad_norm_)(model.parameters(), 0.1) > 0.1
            assert fused == (model.head.weight.grad is None)
            optimizer.step()
            optimizer.zero_grad()

    follows_torch(loop, model=Model(), formed=True)


@pytest.fixture
def pending():
    model = Model()
    optimizer = SGD(model.parameters(), fuse=[model.head.weight])
    model(*next(batches(model.backbone.weight))).backward()
    return model, optimizer


@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
def test_torchs_clipping_is_refused(pending, clip):
    model, _ = pending
    before = model.backbone.weight.grad.clone()
    with pytest.raises(RuntimeError, match="no grad to clip"):
        clip(model.parameters(), 1e-3)
    assert torch.equal(model.backbone.weight.grad, before)
    clip(model.backbone.parameters(), 1e-3)


@pytest.mark.parametrize("change", [lambda W: W.detach().mul_(2), lambda W: setattr(W, "data", 2 * W.data)])
def test_a_changed_weight_is_refused(pending, change):
    model, optimizer = pending
    change(model.head.weight)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="changed between backward and step"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_stale_graph_is_refused(pending):
    model, optimizer = pending
    stale = model.head(*next(batches(model.backbone.weight)))
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_an_optimizer_that_never_steps_is_refused(pending):
    model, _ = pending
    with patch("fastloss.ops.deferred.MOST_PASSES", 1), pytest.raises(RuntimeError, match="passes and no step"):
        model(*next(batches(model.backbone.weight))).backward()


def test_a_step_outside_the_captured_graph_is_refused():
    """Replays would overwrite the kept work unseen."""
    head = Model().head
    optimizer = SGD([head.weight], fuse=[head.weight])
    with patch("fastloss.ops.deferred.capturing", lambda: True):
        head(*next(batches(head.weight))).backward()
    with pytest.raises(RuntimeError, match="capture the optimizer's step"):
        optimizer.step()


@pytest.mark.parametrize("kind", [torch.nn.Parameter, lambda values: values.requires_grad_()])
def test_a_weight_is_copied_and_saved_as_ever(kind):
    weight, file = kind(torch.randn(CLASSES, FEATURES)), io.BytesIO()
    own_type, optimizer = type(weight), SGD([weight], fuse=[weight])
    fastloss.arcface(*next(batches(weight))[:1], weight, [0] * 6).backward()
    torch.save(weight, file)
    file.seek(0)
    assert {type(torch.load(file)), type(copy.deepcopy(weight))} == {own_type}
    assert type(2 * weight) is torch.Tensor
    optimizer.step()
    assert optimizer.state


def test_the_weight_is_ordinary_again_without_its_optimizer():
    head = Model().head
    SGD([head.weight], fuse=[head.weight])
    gc.collect()
    torch.compile(head, backend="aot_eager", fullgraph=True)(*next(batches(head.weight))).backward()
    assert head.weight.grad is not None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fuse": True}, TypeError, "fuse must be a list"),
        ({"fuse": [torch.zeros(2, 3)]}, ValueError, r"parameters of this optimizer.*\[2, 3\]"),
        ({"differentiable": True}, ValueError, "differentiable"),
    ],
)
@both_optimizers
def test_bad_argument(optimizer, options, error, message):
    with pytest.raises(error, match=message):
        optimizer([torch.zeros(1)], **options)


def _sharded(optimizer, kind, loop_options):
    """Each rank has its share of every batch, and only the last sees the overflow."""
    rank, ranks, whole = dist.get_rank(), dist.get_world_size(), Model().head
    head = nn.ArcFace(CLASSES, FEATURES, scale=4.0, process_group=dist.group.WORLD if kind == "plain" else None)
    head.load_state_dict(whole.state_dict())
    if kind == "dtensor":
        shard_classes(head, dist.init_device_mesh("cpu", (ranks,)))
    runs = [(whole, namesake(optimizer)([whole.weight])), (head, optimizer([head.weight], fuse=[head.weight]))]
    backward = torch.compile(lambda loss: loss.backward(), backend="eager", disable=not loop_options.get("compiled"))
    for module, stepping in runs:
        scaler, every = torch.amp.GradScaler("cpu"), loop_options.get("every", 1)
        for number, (x, labels) in enumerate(batches(whole.weight, 3 * every)):
            loss = whole(x, labels) if module is whole else head(x.chunk(ranks)[rank], labels.chunk(ranks)[rank])
            overflows = number == every and (module is whole or rank == ranks - 1)
            backward(scaler.scale(loss * math.inf if overflows else loss))
            assert module is whole or head.weight.grad is None
            if number % every == every - 1:
                if loop_options.get("clip"):
                    scaler.unscale_(stepping)
                    clip_grad_norm_([module.weight], 0.1)
                scaler.step(stepping)
                scaler.update()
                stepping.zero_grad()
    torch.testing.assert_close(fastloss.distributed.full_state_dict(head)["weight"], whole.weight.detach())


@pytest.mark.parametrize(
    ("optimizer", "options"), [(SGD, {}), (ADAMW, {"every": 2}), (SGD, {"clip": True}), (SGD, {"compiled": True})]
)
@pytest.mark.parametrize("kind", ["plain", "dtensor"])
def test_sharded(pools, kind, optimizer, options):
    pools[2].run(_sharded, optimizer, kind, options)


def _replicated():
    model = Model()
    optimizer = SGD(model.parameters(), fuse=[model.head.weight])
    with pytest.raises(RuntimeError, match="no gradient for DDP"):
        torch.nn.parallel.DistributedDataParallel(model)(*next(batches(model.head.weight))).backward()
    assert not optimizer.fused_gradients[0].pending


def test_a_replicated_weight_is_refused(pools):
    pools[2].run(_replicated)
