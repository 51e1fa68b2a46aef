"""Unusual and bad inputs to the losses that take class weights."""

import math
import re

import numpy as np
import pytest
import torch

import fastloss
from support.backends import HAS_GPU, running_on
from support.compare import differentiate
from support.small_batch import LABELS, RESHAPING, WEIGHTS, X, head_function

LOSSES = ["softmax", "lsoftmax", "sphereface", "cosface", "arcface", "margin_softmax", "center", *RESHAPING]
each_loss = pytest.mark.parametrize("name", LOSSES)


def run(backend, name, x=X, W=WEIGHTS, labels=LABELS, **options):
    arguments = {"x": backend.tensor(x), "W": backend.tensor(W), "labels": backend.tensor(labels, torch.int64)}
    with backend.audited():
        return differentiate(lambda x, W, labels: head_function(name)(x, W, labels, **options), arguments)


@pytest.mark.parametrize("name", ["arcface", "center"])
def test_label_forms(backend, name):
    x, W, labels = backend.tensor(X), backend.tensor(WEIGHTS), backend.tensor(LABELS, torch.int64)
    dtypes = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32, torch.uint64)
    forms = [LABELS, np.array(LABELS[::-1])[::-1], labels[:, None], labels.repeat_interleave(2)[::2]]
    wanted = getattr(fastloss, name)(x, W, labels)
    assert all(getattr(fastloss, name)(x, W, form) == wanted for form in forms + [labels.to(d) for d in dtypes])


def test_small_label_dtype_does_not_wrap_to_ignore_index(backend):
    x, W = backend.tensor(X[:1]), backend.tensor(torch.randn(200, 3))
    assert fastloss.arcface(x, W, backend.tensor([156], torch.uint8)) == fastloss.arcface(x, W, [156])


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("batch", [0, 6])
def test_nothing_to_learn_from(backend, name, batch, reduction):
    W = torch.tensor(WEIGHTS).float().index_fill(0, torch.tensor(0), math.nan)
    found = run(backend, name, torch.randn(batch, 3), W, [-100] * batch, reduction=reduction)
    assert found["value"].shape == ((batch,) if reduction == "none" else ())
    assert all((t == 0).all() for t in found.values())


@pytest.mark.parametrize("name", ["softmax", "lsoftmax", "arcface"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_one_class(backend, name, smoothing):
    found = run(backend, name, W=WEIGHTS[:1], labels=[0] * 6, label_smoothing=smoothing)
    assert all(t.abs().max() < 1e-6 for t in found.values())


@each_loss
def test_one_feature_and_zero_vectors(backend, name):
    found = run(backend, name, [[2.0], [0.0], [-1.0]], [[1.0], [-3.0], [0.0]], [0, 1, 2])
    assert all(t.norm() < 500 for t in found.values())


@each_loss
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", ["x", "target", "other"])
def test_non_finite_input_makes_the_loss_nan(backend, name, where, bad):
    x, W = torch.tensor(X).float().abs() + 1, torch.tensor(WEIGHTS).float()
    {"x": x[1], "target": W[0], "other": W[3]}[where][0] = bad
    takes_part = not (name == "center" and where == "other")
    assert run(backend, name, x, W)["value"].isnan() == takes_part


@pytest.mark.parametrize("options", [{"past_pi": "clip"}, {"easy_margin": True}, {"filter_above": 0.1}])
def test_no_option_hides_a_nan(backend, options):
    W = torch.randn(4, 2, 3)
    W[3, 1, 0] = math.nan
    assert run(backend, "arcface", W=W, **options)["value"].isnan()


@each_loss
def test_nan_in_an_ignored_row_affects_nothing(backend, name):
    found = run(backend, name, [*X, [math.nan] * 3], labels=[*LABELS, 2000], ignore_index=2000)
    wanted = run(backend, name)
    wanted["x"] = torch.nn.functional.pad(wanted["x"], (0, 0, 0, 1))
    torch.testing.assert_close(found, wanted)


def test_ignore_index_may_be_a_class(backend):
    found = run(backend, "arcface", ignore_index=0)
    torch.testing.assert_close(found, run(backend, "arcface", labels=[-100, -100, *LABELS[2:]]))


def test_nan_in_an_unused_class_affects_nothing(backend):
    classes = backend.tensor([3, -1, 2, 1], torch.int64)
    found = run(backend, "arcface", W=[[math.nan] * 3, *WEIGHTS[:3]], labels=[y + 1 for y in LABELS], classes=classes)
    wanted = run(backend, "arcface", W=WEIGHTS[:3])
    wanted["W"] = torch.nn.functional.pad(wanted["W"], (0, 0, 1, 0))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("name", [*LOSSES, "margin_logits"])
@pytest.mark.parametrize(("label", "message"), [(4, r"\[0, 4\).* 4"), (-1, "ignore_index")])
def test_label_out_of_range(name, label, message):
    with pytest.raises(ValueError, match=message):
        head_function(name)(torch.randn(2, 3), torch.randn(4, 3), [0, label])


@pytest.mark.skipif(HAS_GPU, reason="a device assert ends the CUDA context")
@pytest.mark.parametrize("name", ["arcface", "center", "margin_logits", "curricularface"])
@pytest.mark.parametrize("label", [4, -1, 2**40])
def test_label_out_of_range_asserts_on_the_device(name, label):
    with running_on("triton") as backend, pytest.raises(RuntimeError, match="label is outside"):
        run(backend, name, labels=[*LABELS[:5], label])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": torch.zeros(6)}, TypeError, "labels must have an integer dtype, got torch.float32"),
        ({"labels": [True] * 6}, TypeError, "got torch.bool"),
        ({"labels": list("abcdef")}, TypeError, "labels must hold integers"),
        ({"labels": None}, TypeError, "got NoneType"),
        ({"labels": [0, 1]}, ValueError, "labels must have shape [6] or [6, 1], got [2]"),
        ({"labels": torch.zeros(6, dtype=torch.int64, device="meta")}, ValueError, "labels must be on cpu"),
        ({"x": torch.zeros(3)}, ValueError, "x must have shape [B, D]"),
        ({"x": torch.zeros(6, 3, dtype=torch.int64)}, TypeError, "x must be float32"),
        ({"x": X}, TypeError, "x must be a tensor"),
        ({"W": torch.zeros(3, 4)}, ValueError, "W.T"),
        ({"W": torch.zeros(0, 3)}, ValueError, "W must have at least 1"),
        ({"W": torch.zeros(4, 3, device="meta")}, ValueError, "W must be on cpu"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of 'mean', 'sum', 'none', got 'avg'"),
        ({"past_pi": "flip"}, ValueError, "past_pi must be one of"),
        ({"margin": 28.6}, ValueError, "radians"),
        ({"margin": torch.full((6,), 28.6)}, ValueError, "radians"),
        ({"margin": torch.zeros(5)}, ValueError, "margin must be a number or a tensor that is 0-d or of shape [6]"),
        ({"margin": "0.5"}, TypeError, "margin must be a number"),
        ({"scale": 0}, ValueError, "scale must be positive"),
        ({"scale": math.nan}, ValueError, "scale must be positive"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"easy_margin": "no"}, TypeError, "easy_margin must be True or False"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
        ({"classes": [0, 1]}, ValueError, "include every label"),
        ({"classes": [0, 1, 2, 2]}, ValueError, "not repeat"),
        ({"classes": [0, 1, 2, 4]}, ValueError, "rows of W"),
    ],
)
def test_bad_argument(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fastloss.arcface(**{"x": torch.randn(6, 3), "W": torch.randn(4, 3), "labels": LABELS} | changes)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lsoftmax", {"margin": 0.5}, "at least 1"),
        ("sphereface", {"blend": -1}, "at least 0"),
        ("sphereface", {"margin": torch.tensor(2.0, requires_grad=True)}, "gets no gradient"),
        ("margin_softmax", {"m1": 2, "past_pi": "linear"}, "needs m1 = 1"),
        ("margin_softmax", {"psi": torch.sum}, "psi must return"),
        ("margin_softmax", {"psi": torch.tanh, "m2": 0.5}, "psi replaces"),
        ("softmax", {"bias": torch.zeros(3)}, "bias must have shape"),
    ],
)
def test_bad_option(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(fastloss, name)(torch.randn(6, 3), torch.randn(4, 3), LABELS, **options)


@pytest.mark.skipif(HAS_GPU, reason="the kernels are compiled")
@pytest.mark.parametrize("name", ["arcface", "circle", "center"])
def test_the_bare_interpreter_refuses_bfloat16(name):
    """It turned a loss of 38 into 1.2e12."""
    x, W = torch.randn(2, 4, 128, dtype=torch.bfloat16)
    with running_on("triton"), pytest.raises(RuntimeError, match="interpreter computes wrong values in bfloat16"):
        getattr(fastloss, name)(x, *([] if name == "circle" else [W]), [0, 0, 1, 1])
