"""What is particular to the heads that reshape the other classes, and to class weights."""

import copy
import math
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import nn
from fastloss.extend import Hardest, Pool, class_loss, formula, target_cosines
from fastloss.formulas import xp
from support import reference
from support.backends import running_on
from support.compare import DTYPES, assert_matches, differentiate
from support.small_batch import LABELS, RESHAPING, WEIGHTS, X
from support.variants import Variant, head_inputs

MODULES = {
    "curricularface": nn.CurricularFace,
    "circle_softmax": nn.CircleSoftmax,
    "sphereface2": nn.SphereFace2,
    "inter_top_k": partial(nn.ArcFace, hard_k=2, hard_margin=0.1),
}
each_module = pytest.mark.parametrize("name", MODULES)


def batch(size=6):
    return torch.randn(size, 8, requires_grad=True), torch.randint(10, (size,))


def learned(**values):
    return {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("curricularface", learned(t=0.3, margin=0.9, scale=20.0)),
        ("curricularface", {"t": 0.3} | learned(margin=-0.9)),
        ("circle_softmax", learned(margin=0.3, gamma=30.0)),
        ("sphereface2", {"power": 2.5} | learned(bias=3.0, margin=0.2, scale=20.0, positive_weight=0.6)),
        ("sphereface2", {"bias": 1.0, "power": 1.0, "reduction": "none"}),
    ],
)
def test_every_number(backend, name, options):
    """Some rows are past pi with their margin, and some below 0."""
    arguments = head_inputs(Variant(name, options, "sub-centers classes"), batch=16, classes=30)
    assert_matches(backend, name, arguments)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_circles_scale_does_not_magnify_the_rounding(backend, dtype):
    """With bfloat16 operands the kernels erred by over 2% here."""
    for seed, rival in enumerate((3, 3.5, 4, 4, 5, 5)):
        torch.manual_seed(seed)
        W, labels = torch.randn(40, 512), torch.randint(40, (2,))
        W[1::2] = W[::2] + rival * W[1::2]
        x = reference.unit(W[labels]) + 0.2 * reference.unit(torch.randn(2, 512))
        arguments = {"x": x.requires_grad_(), "W": W.requires_grad_(), "labels": labels}
        assert_matches(backend, "circle_softmax", arguments, dtype)


@pytest.mark.parametrize("name", RESHAPING)
def test_cosines_of_one_and_minus_one(backend, name):
    W = backend.tensor([[1.0, 0.0], [1.0, 0.0], [-1.0, 0.0]])
    found = differentiate(partial(RESHAPING[name], labels=[0, 2, 1]), {"x": backend.tensor(W), "W": W})
    assert found["value"].isfinite()
    assert found["x"].abs().max() + found["W"].abs().max() < 1


def test_tied_hard_classes_go_to_the_lower_id(backend):
    W = backend.tensor(torch.tensor([[0.0, 1.0], [0.6, 0.8]]).repeat(150, 1))
    fastloss.arcface(backend.tensor([[1.0, 0.0]]), W, [3], hard_k=2, hard_margin=0.2).backward()
    pushed = W.grad.norm(dim=1).index_fill(0, backend.tensor([3], torch.int64), 0)
    assert (pushed > 2 * pushed[7]).nonzero()[:, 0].tolist() == [1, 5]


@pytest.mark.parametrize("form", ["", "sub-centers"])
def test_fewer_classes_in_use_than_hard_k(backend, form):
    arguments = head_inputs(Variant("arcface", {"hard_k": 7, "hard_margin": 0.1}, form), batch=3, classes=10)
    classes = torch.cat([arguments["labels"].unique(), torch.tensor([-1, -1])])
    assert_matches(backend, "arcface", arguments | {"classes": classes})


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("name", ["lsoftmax", "sphereface", "cosface", "margin_softmax", "circle_softmax"])
def test_class_weights_are_pytorchs(name, smoothing, reduction):
    options = {"label_smoothing": smoothing, "reduction": reduction}
    with running_on("torch") as backend:
        assert_matches(backend, name, head_inputs(Variant(name, options, "class-weight"), classes=20))


def test_a_batch_with_no_weight_has_no_loss():
    x, W = (torch.tensor(values, dtype=torch.float32, requires_grad=True) for values in (X, WEIGHTS))
    found = differentiate(fastloss.arcface, {"x": x, "W": W, "labels": LABELS, "class_weight": torch.eye(4)[3]})
    assert not any(value.any() for value in found.values())


def test_a_modules_class_weights_follow_its_classes_and_keep_their_digits():
    head, (x, labels) = nn.CosFace(12, 8, class_weight=torch.arange(12) / 7).bfloat16(), batch()
    head.keep_classes(range(11, 3, -1))
    head.add_classes(2)
    weights = torch.cat([torch.arange(11, 3, -1) / 7, torch.ones(2)])
    assert head(x, labels) == fastloss.cosface(x, head.weight, labels, class_weight=weights)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("arcface", {"hard_k": 4}, ValueError, "hard_k must be below the number of classes, 4, got 4"),
        ("arcface", {"hard_k": -1}, ValueError, "hard_k must be at least 0"),
        ("arcface", {"hard_k": 1.0}, TypeError, "hard_k must be an integer"),
        ("arcface", {"hard_k": 1, "hard_margin": 3.5}, ValueError, "radians"),
        ("arcface", {"hard_k": 1, "filter_above": 0.4}, ValueError, "only one of them"),
        ("arcface", {"class_weight": [1.0] * 4}, TypeError, "class_weight must be a tensor"),
        ("arcface", {"class_weight": torch.ones(6)}, ValueError, "class_weight must have shape [4]"),
        ("arcface", {"class_weight": -torch.ones(4)}, ValueError, "class_weight must be at least 0"),
        ("arcface", {"class_weight": torch.ones(4, requires_grad=True)}, ValueError, "gets no gradient"),
        ("curricularface", {"t": 0.3, "margin": 28.6}, ValueError, "radians"),
        ("curricularface", {"t": math.nan}, ValueError, "t must be finite"),
        ("circle_softmax", {"gamma": 0}, ValueError, "gamma must be positive"),
        ("sphereface2", {"bias": torch.zeros(4)}, ValueError, "bias must be a number or a tensor that is 0-d"),
        ("sphereface2", {"bias": 0.0, "positive_weight": 2}, ValueError, "positive_weight must be between 0 and 1"),
    ],
)
def test_bad_option(name, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        getattr(fastloss, name)(torch.randn(6, 3), torch.randn(4, 3), LABELS, **options)


@pytest.mark.parametrize("wrap", ["plain", "compiled", "checkpointed"])
def test_t_moves_before_each_training_loss_and_resumes(wrap):
    torch.compiler.reset()
    head, t = nn.CurricularFace(10, 8, sub_centers=2), 0.0
    call = {
        "plain": head,
        "compiled": torch.compile(head, fullgraph=True, backend="aot_eager"),
        "checkpointed": partial(checkpoint, head, use_reentrant=False),
    }[wrap]
    batches, found, wanted = [batch(), batch()], 0, 0
    for x, labels in batches:
        labels[0] = -100
        t = 0.99 * t + 0.01 * reference.own(reference.cosines(x, head.weight), labels)[1:].mean().item()
        found, wanted = found + call(x, labels), wanted + fastloss.curricularface(x, head.weight, labels, t)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, batches[0][0])) for loss in (found, wanted)))

    head(x * math.nan, labels), head(x[:0], labels[:0]), head.eval()(x, labels)
    with pytest.raises(ValueError, match="reduction"):
        head.train()(x, labels, reduction="avg")
    resumed = nn.CurricularFace(10, 8, sub_centers=2).half()
    resumed.load_state_dict(head.state_dict())
    assert resumed.t.item() == pytest.approx(t, rel=1e-5)


@each_module
def test_options_change_without_compiling_again(name):
    torch.compiler.reset()
    head, counter, (x, labels) = MODULES[name](10, 8).eval(), CompileCounterWithBackend("aot_eager"), batch()
    compiled = torch.compile(head, fullgraph=True, backend=counter)
    for value in (0.1, 0.2, 0.3):
        for option in head.live_options:
            setattr(head, option, value)
        torch.testing.assert_close(compiled(x, labels), head(x, labels))
    assert counter.frame_count == 1


@each_module
def test_built_on_the_meta_device(name):
    with torch.device("meta"):
        late = MODULES[name](10, 8)
    late.to_empty(device="cpu").reset_parameters()
    head, (x, labels) = MODULES[name](10, 8), batch()
    head.weight.data.copy_(late.weight)
    assert late(x, labels) == head(x, labels)


@each_module
def test_sampled_with_a_fused_optimizer(name):
    heads = [MODULES[name](40, 8, sub_centers=2, sample_rate=0.5).double()]
    heads.append(copy.deepcopy(heads[0]))
    heads[0].sparse_grad = True
    optimizers = [
        fastloss.optim.SparseSGD(head.parameters(), 1e-3, 0.9, fuse=[head.weight] * (not head.sparse_grad))
        for head in heads
    ]
    for x, labels in (batch(), batch(), batch()):
        for head, optimizer in zip(heads, optimizers, strict=True):
            optimizer.zero_grad()
            head(x.double(), labels).backward()
            assert (head.weight.grad is None) != head.sparse_grad
            optimizer.step()
    torch.testing.assert_close(*(head.state_dict() for head in heads))


def on_two_ranks(folder):
    rows, (x, labels) = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4), batch()
    replica = nn.CurricularFace(10, 8)
    replica(x[rows], labels[rows])
    torch.testing.assert_close(replica.t, 0.01 * target_cosines(x, replica.weight, labels).cos.mean())

    W = replica.weight.detach().requires_grad_()
    split = distribute_tensor(W.detach(), dist.init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    for function in RESHAPING.values():
        found, wanted = function(x[rows], split, labels[rows]), function(x, W, labels)
        gradient = torch.autograd.grad(found, split)[0].full_tensor()
        torch.testing.assert_close((found, gradient), (wanted, *torch.autograd.grad(wanted, W)), rtol=1e-4, atol=1e-4)

    for name, module in MODULES.items():
        head, resumed = (module(10, 8, process_group=dist.group.WORLD) for _ in range(2))
        optimizer = fastloss.optim.SparseSGD(head.parameters(), 0.1, 0.9, fuse=[head.weight])
        head(x[rows], labels[rows]).backward()
        optimizer.step()
        fastloss.distributed.save(folder / name, head=head, optimizer=optimizer)
        fastloss.distributed.load(folder / name, head=resumed)
        assert resumed(x[rows], labels[rows]) == head(x[rows], labels[rows])


def test_replicas_dtensors_and_checkpoints(pools, tmp_path):
    pools[2].run(on_two_ranks, tmp_path)


def test_a_head_of_your_own(backend):
    target, usual, hard = formula(lambda c: 9 * c - 2), formula(lambda c: 9 * c), formula(lambda c: 9 * c + 1)

    def dense(x, W, labels):
        own, c = F.one_hot(labels, len(W)), reference.cosines(x, W)
        return F.cross_entropy(9 * c - 2 * own + F.one_hot((c - 2 * own).argmax(1), len(W)), labels)

    fused = partial(class_loss, target=target, others=Pool(usual, "logsumexp"), hardest=Hardest(1, hard))
    arguments = dict(zip(("x", "labels"), batch(), strict=True), W=torch.randn(10, 8, requires_grad=True))
    assert_matches(backend, "", arguments, dense=dense, fused=fused)
    with pytest.raises(ValueError, match="need a cross-entropy"):
        class_loss(**arguments, target=target, others=Pool(usual, "sum"), label_smoothing=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_softplus_of_large_tiles_keeps_its_digits(dtype):
    z = torch.cat([torch.linspace(-80, 200, 20_000), torch.tensor([-math.inf, math.inf, math.nan])]).to(dtype)
    exact = torch.logaddexp(z.double(), torch.zeros(())).to(dtype)
    torch.testing.assert_close(xp.softplus(z), exact, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
