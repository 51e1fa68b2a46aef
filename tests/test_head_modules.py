"""The modules that hold class weights."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import nn

HEADS = {
    nn.Softmax: fastloss.softmax,
    nn.LSoftmax: fastloss.lsoftmax,
    nn.SphereFace: fastloss.sphereface,
    nn.CosFace: fastloss.cosface,
    nn.ArcFace: fastloss.arcface,
    nn.MarginSoftmax: fastloss.margin_softmax,
    nn.CircleSoftmax: fastloss.circle_softmax,
    nn.Center: fastloss.center,
}


def batch(size=6, device="cpu"):
    return torch.randn(size, 8, device=device, requires_grad=True), torch.randint(10, (size,), device=device)


@pytest.mark.parametrize("module", HEADS)
def test_module_is_its_function_at_any_batch_size(backend, module):
    head = module(10, 8).to(backend.device)
    assert head.weight.shape == (10, 8)
    for size in (32, 3, 1):
        x, labels = batch(size, backend.device)
        with backend.audited():
            loss = head(x, labels)
        torch.testing.assert_close(loss, HEADS[module](x, head.weight, labels))


def test_initial_weights():
    assert nn.ArcFace(500, 64).weight.std().item() == pytest.approx(0.01, rel=0.05)
    softmax = nn.Softmax(500, 64, bias=True)
    for parameter in (softmax.weight, softmax.bias, nn.LSoftmax(500, 64).weight):
        assert 0.12 < parameter.abs().max() <= 0.125
    assert not nn.Center(5, 4).weight.any()


def test_logits_have_no_margin(backend):
    x, _ = batch(device=backend.device)
    unit = torch.nn.functional.normalize
    for head, wanted in [
        (nn.ArcFace(10, 8, scale=30), lambda h: 30 * unit(x) @ unit(h.weight).T),
        (nn.CosFace(10, 8, sub_centers=2), lambda h: 64 * (unit(h.weight, dim=2) @ unit(x).T).amax(1).T),
        (nn.SphereFace(10, 8), lambda h: x @ unit(h.weight).T),
        (nn.LSoftmax(10, 8), lambda h: x @ h.weight.T),
        (nn.Softmax(10, 8, bias=True), lambda h: x @ h.weight.T + h.bias),
    ]:
        head.to(backend.device)
        found, exact = (
            (y, *torch.autograd.grad(y.square().mean(), [x, *head.parameters()]))
            for y in (head.logits(x), wanted(head))
        )
        assert all((a - b).norm() <= 1e-5 * b.norm() for a, b in zip(found, exact, strict=True))


@pytest.mark.parametrize("module", [nn.ArcFace, nn.SphereFace])
def test_margin_ramp_compiles_once(module):
    torch.compiler.reset()
    head, counter, (x, labels) = module(10, 8), CompileCounterWithBackend("aot_eager"), batch()
    compiled = torch.compile(head, fullgraph=True, backend=counter)
    for step in range(50):
        head.margin, head.scale = 1 + step / 50, 10.0 + step
        wanted = HEADS[module](x, head.weight, labels, margin=head.margin, scale=head.scale)
        torch.testing.assert_close(compiled(x, labels), wanted)
    assert counter.frame_count == 1


def test_options_survive_casts_and_late_initialisation():
    x, labels = batch()
    with torch.device("meta"):
        late = nn.ArcFace(10, 8, margin=0.3337)
    late.to_empty(device="cpu").reset_parameters()
    for head in (nn.ArcFace(10, 8, margin=0.3337).bfloat16(), nn.ArcFace(10, 8, margin=0.3337).double(), late):
        assert head(x, labels) == fastloss.arcface(x, head.weight, labels, margin=0.3337)
        assert list(head.state_dict()) == ["weight"]


def test_learned_and_per_call_options():
    head, (x, labels) = nn.ArcFace(10, 8, scale=torch.nn.Parameter(torch.tensor(20.0))), batch()
    margin = torch.rand(6)
    loss = head(x, labels, margin=margin)
    loss.backward()
    assert loss == fastloss.arcface(x, head.weight, labels, margin=margin, scale=20.0)
    assert head.scale.grad != 0
    head.scale = 30.0
    assert head(x, labels) == fastloss.arcface(x, head.weight, labels, scale=30.0)


def test_bad_option_changes_nothing():
    head = nn.ArcFace(10, 8)
    for name, value in (("margin", 28.6), ("past_pi", "flip"), ("reduction", "avg")):
        with pytest.raises(ValueError, match=name):
            setattr(head, name, value)
    x, labels = batch()
    assert head(x, labels) == fastloss.arcface(x, head.weight, labels)
    with pytest.raises(TypeError, match="no option 'm'"):
        nn.ArcFace(10, 8, m=0.5)


@pytest.mark.parametrize("wrap", ["plain", "compiled", "checkpointed"])
def test_annealing_resumes(wrap):
    torch.compiler.reset()
    x, labels = batch()
    head = nn.SphereFace(10, 8, margin=4, blend=300.0, blend_start=1000.0, blend_decay=1.0)
    call = {
        "plain": head,
        "compiled": torch.compile(head, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda *inputs: checkpoint(head, *inputs, use_reentrant=False),
    }[wrap]
    for blend in (1000, 500, 1000 / 3, 300):
        found, wanted = call(x, labels), fastloss.sphereface(x, head.weight, labels, margin=4, blend=blend)
        torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, x)) for loss in (found, wanted)))
    head.eval()(x, labels)
    resumed = nn.SphereFace(10, 8, blend_start=1000.0)
    resumed.load_state_dict(head.state_dict())
    assert resumed.step == 4


def test_center_update_counts_the_class(backend):
    center = nn.Center(2, 1, alpha=0.5).to(backend.device)
    x, labels = backend.tensor([[1.0], [3.0], [9.0]]), backend.tensor([0, 0, -100], torch.int64)
    with backend.audited():
        center(x, labels).backward()
    assert center.weight[:, 0].tolist() == pytest.approx([2 / 3, 0])
    assert x.grad[:, 0].tolist() == [0.5, 1.5, 0]
    center.eval()(x, labels)
    center.train()(x * float("nan"), labels)
    assert center.weight[:, 0].tolist() == pytest.approx([2 / 3, 0])
