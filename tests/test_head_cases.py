"""Small inputs with known answers, most of them faults met in other libraries."""

import math

import pytest
import torch

import fastloss
from support import reference
from support.backends import backend_fixture
from support.compare import assert_matches, differentiate, relative_error
from support.small_batch import LABELS, WEIGHTS, X, head_function

backend = backend_fixture("torch", "torch-gpu", "triton")


def direction(degrees):
    return [math.cos(math.radians(degrees)), math.sin(math.radians(degrees))]


def one_row(backend, x, label=0, W=((1, 0), (0, 1)), loss=fastloss.arcface, **options):
    arguments = {"x": backend.tensor([x]), "W": backend.tensor(W), "labels": backend.tensor([label], torch.int32)}
    with backend.audited():
        return differentiate(loss, arguments | options)


@pytest.mark.parametrize(
    ("name", "value", "gradient"),
    [
        ("softmax", 1.535235, 0.528424),
        ("lsoftmax", 2.186284, 0.757044),
        ("sphereface", 1.619392, 0.379725),
        ("cosface", 19.973603, 7.033105),
        ("arcface", 20.541383, 8.387172),
        ("center", 2.416667, 0.897527),
        ("curricularface", 22.983916, 11.443571),
        ("circle_softmax", 140.144950, 28.889028),
        ("sphereface2", 0.303048, 0.087169),
        ("inter_top_k", 21.677903, 8.162713),
    ],
)
def test_defaults(backend, name, value, gradient):
    x = backend.tensor(X)
    loss = head_function(name)(x, backend.tensor(WEIGHTS), LABELS)
    loss.backward()
    assert (loss.item(), x.grad.norm().item()) == pytest.approx((value, gradient), rel=5e-6, abs=1e-6)  # six decimals


@pytest.mark.parametrize(
    ("x", "options", "value"),
    [
        ((1, 0), {"label": 1}, 94.683234),
        ((-1, 0), {"past_pi": "linear"}, 79.341617),
        ((-1, 0), {"past_pi": "continuous"}, 71.834716),
        ((-1, 0), {"past_pi": "clip"}, 64.0),
        ((-1, 0), {"past_pi": "wrap"}, 56.165285),
        ((0, 1), {}, 94.683234),
        ((0.8, 0.6), {}, 11.877720),
        ((0.6, 0.8), {"W": ((3, 0), (0, 3))}, 42.047417),
        ((0, 0), {}, 30.683234),
        ((0, 1), {"W": ((0, 0), (1, 0))}, 30.683234),
        ((-1, 0), {"W": ((1, 0), (1, 0)), "loss": fastloss.cosface, "scale": 256.0}, 89.6),
    ],
)
def test_value_with_bounded_gradients(backend, x, options, value):
    found = one_row(backend, x, **options)
    assert found["value"].item() == pytest.approx(value, rel=2e-6)
    assert found["x"].norm() <= 3 * options.get("scale", 64)
    assert found["W"].norm() <= 3 * options.get("scale", 64)


@pytest.mark.parametrize("x", [(1, 0), (-1, 0)])
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (fastloss.arcface, {}),
        (fastloss.lsoftmax, {}),
        (fastloss.sphereface, {}),
        (fastloss.margin_softmax, {"psi": lambda c: (c.acos() + 0.5).cos()}),
    ],
)
def test_aligned_rows_have_bounded_gradients(backend, x, loss, options):
    assert all(t.norm() < 200 for t in one_row(backend, x, loss=loss, **options).values())


@pytest.mark.parametrize(("straight_through", "slope"), [(False, 1.867472), (True, 1.0)])
def test_slope_of_the_margin(backend, straight_through, slope):
    sin = math.sqrt(1 - 0.9**2)
    x = backend.tensor([[0.9, sin]])
    fastloss.margin_logits(x, backend.tensor(torch.eye(2)), [0], m2=0.5, straight_through=straight_through)[
        0, 0
    ].backward()
    assert x.grad.norm().item() / sin == pytest.approx(64 * slope, rel=1e-5)


def test_accuracy_is_read_before_the_margin(backend):
    _, stats = fastloss.arcface(backend.tensor([[0.8, 0.6]]), backend.tensor(torch.eye(2)), [0], return_stats=True)
    assert int(stats.predicted) == 0


def test_confident_row_keeps_its_gradient(backend):
    found = one_row(backend, (1, 0), W=((1, 0), (0.4, math.sqrt(0.84))), loss=fastloss.cosface)
    assert found["value"].item() == pytest.approx(1.1254e-7, rel=1e-3)
    assert relative_error(found["x"], torch.tensor([[0, 6.601e-6]])) < 1e-3


@pytest.mark.parametrize("features", [2, 128])
def test_margin_is_not_worked_out_in_bfloat16(backend, features):
    x, W = (
        torch.nn.functional.pad(torch.tensor(rows), (0, features - 2))
        for rows in ([direction(3)], [direction(0), direction(-20)])
    )
    arguments = {"x": x.bfloat16().requires_grad_(), "W": W.requires_grad_(), "labels": torch.tensor([0])}
    assert_matches(backend, "arcface", arguments, torch.bfloat16)


def test_half_embeddings_leave_the_weights_alone(backend):
    x, W = backend.tensor(torch.randn(5, 128), torch.float16), backend.tensor(torch.randn(7, 128))
    before = W.detach().clone()
    with backend.audited():
        loss = fastloss.arcface(x, W, torch.arange(5, device=backend.device))
        loss.backward()
    assert (loss.dtype, x.grad.dtype, W.grad.dtype) == (torch.float32, torch.float16, torch.float32)
    assert torch.equal(W, before)


def test_negative_margin_does_not_push_a_good_sample_away(backend):
    x = backend.tensor([direction(10)])
    target = fastloss.margin_logits(x, backend.tensor(torch.eye(2)), [0], m2=-0.4)[0, 0]
    target.backward()
    assert target.item() == pytest.approx(64, rel=1e-6)
    assert x.grad.abs().max() == 0


def test_zero_weights_start_a_softmax(backend):
    arguments = {"x": torch.randn(5, 3), "W": torch.zeros(4, 3, requires_grad=True), "labels": torch.arange(5) % 4}
    assert_matches(backend, "softmax", arguments)


def test_bias_of_minus_infinity_masks_a_class(backend):
    x, W, bias = backend.tensor(X), backend.tensor(WEIGHTS), backend.tensor([0, 0, 0, -math.inf])
    torch.testing.assert_close(fastloss.softmax(x, W, LABELS, bias), fastloss.softmax(x, W[:3], LABELS))


def test_offsets_past_int32(backend):
    stride = 2**29 + 16
    huge = torch.empty(5 * stride, dtype=torch.bfloat16, device=backend.device)  # untouched, so it takes no memory
    W = huge.as_strided((5, 8), (stride, 1)).copy_(torch.randn(5, 8))
    x = huge.as_strided((3, 5), (1, stride), 8).copy_(torch.randn(3, 5))
    for rows, weight in ((torch.randn(3, 8).to(backend.device), W), (x, W.T)):
        arguments = {
            "x": rows.requires_grad_(),
            "W": weight.detach().requires_grad_(),
            "labels": torch.tensor([4, 0, 3]),
        }
        exact = differentiate(
            reference.arcface,
            {k: v.detach().cpu().double().requires_grad_() if k != "labels" else v for k, v in arguments.items()},
        )
        arguments["labels"] = arguments["labels"].to(backend.device)
        with backend.audited():
            found = differentiate(fastloss.arcface, arguments)
        assert max(relative_error(found[key], exact[key]) for key in exact) < 1e-2
