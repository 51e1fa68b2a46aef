"""A module's options, sizes and state, when something else rebuilds, repeats, traces or captures it."""

import copy
import pickle
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import nn
from fastloss.core import checks
from fastloss.dropin import insightface, pml
from support.backends import running_on

SMALL, LARGE = (6, 8, 40), (300, 64, 5000)  # B, D, C
each_size = pytest.mark.parametrize(
    ("backend_name", "sizes"), [("torch", SMALL), ("torch", LARGE), ("triton", SMALL)], ids=["small", "large", "triton"]
)
STATEFUL = {
    "sampled": lambda B, D, C: nn.ArcFace(C, D, margin=0.2, sample_rate=0.3),
    "annealed": lambda B, D, C: nn.SphereFace(C, D, margin=4, blend_start=10.0, blend_decay=3.0),
    "curricular": lambda B, D, C: nn.CurricularFace(C, D),
    "center": lambda B, D, C: nn.Center(C, D, alpha=0.5),
    "bank": lambda B, D, C: nn.MemoryBank(nn.Circle(gamma=8.0), 2 * B + 1, embedding_size=D),
    "cross-batch": lambda B, D, C: pml.losses.CrossBatchMemory(pml.losses.ContrastiveLoss(), D, 2 * B + 1),
}
NATIVE = ["sampled", "annealed", "curricular", "center", "bank"]


def batch(sizes=SMALL, device="cpu"):
    rows, features, _ = sizes
    return torch.randn(rows, features, device=device, requires_grad=True), torch.arange(rows, device=device) % 3


@each_size
@pytest.mark.parametrize("name", NATIVE)
def test_built_on_meta_and_assigned(backend_name, sizes, name):
    with running_on(backend_name) as backend:
        module, inputs = STATEFUL[name](*sizes).to(backend.device), batch(sizes, backend.device)
        module(*inputs)
        with torch.device("meta"):
            late = STATEFUL[name](*sizes)
        late.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
        assert late(*inputs) == module(*inputs)
    assert [p.requires_grad for p in late.parameters()] == [p.requires_grad for p in module.parameters()]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_has_options_of_its_own(backend, clone):
    head, (x, labels) = nn.CosFace(5, 8, margin=0.1).to(backend.device), batch(device=backend.device)
    head(x, labels)
    other = clone(head)
    other.margin = 0.3
    for module, margin in ((head, 0.1), (other, 0.3)):
        assert f"margin={margin}" in repr(module)
        torch.testing.assert_close(module(x, labels), fastloss.cosface(x, head.weight, labels, margin=margin))


@each_size
@pytest.mark.parametrize("options", [{"sparse_grad": True}, {"sample_rate": 0.5}], ids=str)
def test_sizes_follow_a_replaced_weight(backend_name, sizes, options):
    _, features, classes = sizes
    with running_on(backend_name) as backend:
        head, built = (nn.ArcFace(c, features, **options).to(backend.device) for c in (classes, classes + 50))
        head.weight, head.sampler_state = copy.deepcopy((built.weight, built.sampler_state))
        x, labels = batch(sizes, backend.device)
        for module in (head, built):
            module(x, labels + classes).backward()
    assert repr(head) == repr(built)
    assert torch.equal(head.weight.grad.to_dense(), built.weight.grad.to_dense())


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (nn.Center(3, 2, alpha=0.5), "alpha", 50),
        (nn.SphereFace(3, 2), "blend_decay", -1.0),
        (nn.ArcFace(3, 2), "scale", None),
        (nn.ArcFace(3, 2), "sample_rate", 0),
        (nn.ArcFace(3, 2), "label_smoothing", 2.0),
        (nn.ArcFace(3, 2), "sparse_grad", "no"),
        (nn.ArcFace(3, 2), "num_classes", 5),
        (nn.MemoryBank(nn.Circle(), 4), "size", 9),
        (nn.MemoryBank(nn.Circle(), 4), "loss", torch.nn.MSELoss()),
        (insightface.PartialFC_V2(insightface.CosFace(), 2, 3), "sample_rate", -1),
    ],
)
def test_options_are_checked_whenever_they_are_set(module, name, value):
    before = getattr(module, name)
    with pytest.raises((TypeError, ValueError, AttributeError), match=name):
        setattr(module, name, value)
    assert getattr(module, name) == before


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "build", [partial(nn.ArcFace, 9, 8), partial(nn.ProxyAnchor, 9, 8), nn.Circle, partial(nn.Triplet, soft=True)]
)
def test_an_option_may_change_between_forward_and_backward(backend, build, compiled):
    torch.compiler.reset()
    module, (x, labels) = build(margin=0.5).to(backend.device), batch(device=backend.device)
    loss = (torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module)(x, labels)
    wanted = torch.autograd.grad(module(x, labels), x)
    for name in module.live_options:
        setattr(module, name, 0.1)
    torch.testing.assert_close(torch.autograd.grad(loss, x), wanted)


def two_calls(call, module, inputs):
    """The gradients of two calls before one backward pass, and the state that they leave."""
    views = [x.detach().requires_grad_() for x, _ in inputs]
    (call(views[0], inputs[0][1]) + call(views[1], inputs[1][1])).backward()
    return [x.grad for x in views], [p.grad for p in module.parameters()], module.state_dict()


@each_size
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", STATEFUL)
def test_a_recomputed_call_sees_what_its_first_run_saw(backend_name, sizes, name, reentrant):
    with running_on(backend_name) as backend:
        plain, inputs = STATEFUL[name](*sizes).to(backend.device), [batch(sizes, backend.device) for _ in range(2)]
        module = copy.deepcopy(plain)
        found = two_calls(partial(checkpoint, module, use_reentrant=reentrant), module, inputs)
        torch.testing.assert_close(found, two_calls(plain, plain, inputs))


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints_with_options_that_move(outer, inner):
    def run(head, wrap):
        def block(x):
            return wrap(head, x, labels, use_reentrant=inner) * head(2 * x + 1, labels)

        loss = wrap(block, own := x.detach().requires_grad_(), use_reentrant=outer)
        head.eval().margin = 0.4
        loss.backward()
        return own.grad, head.state_dict()

    head, (x, labels) = STATEFUL["sampled"](*SMALL), batch()
    torch.testing.assert_close(run(copy.deepcopy(head), checkpoint), run(head, lambda f, *inputs, **_: f(*inputs)))


@pytest.mark.parametrize("order", ["checkpoint(compile)", "compile(checkpoint)"])
@pytest.mark.parametrize(("name", "sizes"), [*((name, SMALL) for name in STATEFUL), ("sampled", LARGE)], ids=str)
def test_compiled_recomputation_is_right_or_raises(name, sizes, order):
    torch.compiler.reset()
    plain, inputs = STATEFUL[name](*sizes), [batch(sizes), batch(sizes)]
    module, compiled = copy.deepcopy(plain), partial(torch.compile, backend="aot_eager")
    if order == "checkpoint(compile)":
        call = partial(checkpoint, compiled(module), use_reentrant=False)
    else:
        call = compiled(lambda x, labels: checkpoint(module, x, labels, use_reentrant=False))
    wanted, refusal = two_calls(plain, plain, inputs), None
    try:
        torch.testing.assert_close(two_calls(call, module, inputs), wanted)
    except RuntimeError as error:
        refusal = str(error)
    # On PyTorch 2.11 autograd can refuse first, as the graph keeps the state that has moved on.
    reasons = ("call it outside the checkpointed function", "modified by an inplace operation")
    assert refusal is None or any(reason in refusal for reason in reasons)
    torch.testing.assert_close(module.state_dict(), wanted[2])


@each_size
def test_a_new_float_margin_compiles_at_most_twice(backend_name, sizes):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fastloss.arcface, fullgraph=True, backend=counter)
    with running_on(backend_name) as backend:
        (x, labels), W = batch(sizes, backend.device), torch.randn(sizes[2], sizes[1], device=backend.device)
        for margin in (0.1, 0.2, 0.3, 0.4):
            torch.testing.assert_close(*(call(x, W, labels, margin=margin) for call in (compiled, fastloss.arcface)))
    assert counter.frame_count <= 2


class Scores(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x):
        return self.head.logits(x)


SCORED = [partial(nn.ArcFace, sub_centers=2, scale=30.0), partial(nn.Softmax, bias=True), nn.SphereFace, nn.ProxyNCA]


@pytest.mark.parametrize("sizes", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("head", SCORED)
def test_logits_export_as_standard_operators(head, sizes):
    model, x, other = Scores(head(sizes[2], sizes[1])).eval(), batch(sizes)[0].detach(), torch.randn(11, sizes[1])
    other[0] = 0
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    traced = torch.jit.trace(model, x)
    assert "fastloss" not in str([node.target for node in exported.graph.nodes])
    assert not any("fastloss" in node.kind() or "Python" in node.kind() for node in traced.inlined_graph.nodes())
    for graph in (exported, traced):
        torch.testing.assert_close(graph(other), model(other), rtol=1e-5, atol=1e-4)


def test_logits_export_to_onnx():
    from onnx.reference import ReferenceEvaluator

    model, other = Scores(SCORED[0](40, 8)).eval(), torch.randn(11, 8)
    program = torch.onnx.export(model, (torch.randn(6, 8),), dynamic_shapes=[{0: "batch"}], verbose=False)
    (found,) = ReferenceEvaluator(program.model_proto).run(None, {"x": other.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(other), rtol=1e-5, atol=1e-4)


def test_statistics_of_a_sample_are_described():
    head, (x, labels) = nn.CosFace(40, 8, sample_rate=0.3, return_stats=True), batch()
    used = head.sampled_classes(labels)
    assert torch.equal(head(x, labels)[1].predicted, used[head.logits(x)[:, used].argmax(1)])
    assert torch.equal(head.eval()(x, labels)[1].predicted, head.logits(x).argmax(1))
    assert "sampled" in fastloss.HeadStats.__doc__


def test_classes_do_not_turn_sampling_off():
    with pytest.raises(ValueError, match="without sample_rate"):
        nn.ArcFace(40, 8, sample_rate=0.3)(*batch(), classes=range(20))


@contextmanager
def capturing():
    """As a CUDA graph's capture looks from Python. Gives the numeric options that a replay would use."""
    options, number = {}, checks.number

    def recorded(name, *arguments, **keywords):
        options[name] = number(name, *arguments, **keywords)
        return options[name]

    with patch("fastloss.core.capture.capturing", lambda: True), patch.object(checks, "number", recorded):
        yield options


@pytest.mark.parametrize(
    "build",
    [nn.Contrastive, nn.Triplet, nn.NPair, nn.MultiSimilarity, nn.Circle, nn.SupCon]
    + [partial(module, 9, 8) for module in (nn.ProxyNCA, nn.ProxyAnchor, nn.ArcFace, nn.CosFace)],
)
def test_a_new_number_reaches_a_captured_graph(build):
    with running_on("triton") as backend:
        module, (x, labels) = build().to(backend.device), batch(device=backend.device)
        before = module(x, labels)
        with capturing() as options:
            module(x, labels)
        for name in options:
            setattr(module, name, 0.7)
        replayed = type(module).function(x, *module.parameters(), labels, **options)
        assert replayed == module(x, labels) != before


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (nn.Triplet(), "mining", "all"),
        (nn.ArcFace(9, 8), "label_smoothing", 0.1),
        (nn.MultiSimilarity(), "epsilon", None),
        (pml.losses.TripletMarginLoss(), "margin", 0.3),
    ],
)
def test_what_a_captured_graph_would_ignore_is_refused(module, name, value):
    before = getattr(module, name)
    with capturing():
        module(*batch())
    with pytest.raises(RuntimeError, match="capture again"):
        setattr(module, name, value)
    assert getattr(module, name) == before
    module.captured = False
    setattr(module, name, value)


def test_a_cpu_tensor_is_not_frozen_into_a_graph():
    x, margin = torch.empty(6, 8, device="meta"), torch.tensor(0.3)
    labels = torch.empty(6, dtype=torch.int64, device="meta")
    for call in (nn.Circle(margin=margin), partial(fastloss.circle, margin=margin)):
        with capturing(), pytest.raises(RuntimeError, match="margin is a CPU tensor"):
            call(x, labels)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch 2.11 has no norm of a sparse tensor")
def test_pytorchs_clipping_takes_a_sparse_gradient():
    head = nn.ArcFace(40, 8, sample_rate=0.3, sparse_grad=True)
    head(*batch()).backward()
    norm = head.weight.grad.to_dense().norm()
    torch.testing.assert_close(torch.nn.utils.clip_grad_norm_(head.parameters(), 0.5), norm)
    assert head.weight.grad.to_dense().norm() == pytest.approx(0.5)
