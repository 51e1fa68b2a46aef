"""Both back ends against the float64 reference."""

import math
from unittest.mock import patch

import pytest
import torch

import fastloss
from support import pair_reference, reference
from support.backends import HAS_GPU, backend_fixture, running_on
from support.compare import DTYPES, assert_matches, differentiate, errors, place, relative_error, under
from support.pair_variants import PAIRS, pair_inputs
from support.variants import HEADS, Variant, head_inputs

backend = backend_fixture("torch", "torch-gpu", "triton")
LOSSES = ["softmax", "lsoftmax", "sphereface", "cosface", "arcface"]
CASES = [(name, dtype) for name, variant in HEADS.items() for dtype in (DTYPES if variant.products else DTYPES[:2])]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_variant(backend, name, dtype):
    assert_matches(backend, HEADS[name].loss, head_inputs(HEADS[name], dtype), dtype)


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("name", ["arcface", "arcface-everything", "cosface-learned"])
def test_bfloat16_at_the_width_of_a_face_model(backend, name, limit):
    fastloss.set_workspace_limit(limit)
    arguments = head_inputs(HEADS[name], torch.bfloat16, batch=9, classes=140, features=512)
    assert_matches(backend, HEADS[name].loss, arguments, torch.bfloat16)


@pytest.mark.parametrize("name", HEADS)
def test_float64(name):
    arguments = place(head_inputs(HEADS[name]), "cpu", torch.float64)
    with running_on("torch") as backend:
        assert_matches(backend, HEADS[name].loss, arguments, torch.float64)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "name",
    ["arcface", "arcface-everything", "softmax-bias", "softmax-sampled", "margin-logits", "arcface-hard-everything"],
)
def test_past_the_workspace_limit(backend, name, dtype):
    fastloss.set_workspace_limit(1)
    assert_matches(backend, HEADS[name].loss, head_inputs(HEADS[name], dtype, batch=21), dtype)


def test_part_of_the_exponentials_kept():
    fastloss.set_workspace_limit(300_000)
    with running_on("torch") as backend:
        assert_matches(backend, "arcface", head_inputs(HEADS["arcface"], classes=3000))


@pytest.mark.parametrize(
    ("batch", "classes", "features", "dtype"),
    [
        (1, 2, 2, torch.float32),
        (3, 129, 3, torch.bfloat16),
        (150, 700, 17, torch.float32),
        (7, 320, 128, torch.bfloat16),
        (130, 260, 300, torch.float32),
        (130, 520, 512, torch.bfloat16),
        (9, 140, 520, torch.float16),
        (2, 5, 4096, torch.bfloat16),
    ],
    ids=str,
)
def test_ragged_sizes(backend, batch, classes, features, dtype):
    assert_matches(backend, "arcface", head_inputs(HEADS["arcface"], dtype, batch, classes, features), dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", ["arcface", "arcface-everything", "softmax-bias", "margin-logits"])
def test_large_transposed_weights_on_the_cpu(name, dtype):
    variant = HEADS[name]
    arguments = head_inputs(variant, dtype, 24, 5000, 256)
    arguments["W"] = arguments["W"].detach().movedim(-1, 0).contiguous().movedim(0, -1).requires_grad_()
    with running_on("torch") as backend:
        assert_matches(backend, variant.loss, arguments, dtype)


@pytest.mark.parametrize("limit", [None, 300_000])
@pytest.mark.parametrize("name", HEADS)
def test_few_rows_against_many_classes_on_the_cpu(name, limit):
    fastloss.set_workspace_limit(limit)
    with running_on("torch") as backend:
        assert_matches(backend, HEADS[name].loss, head_inputs(HEADS[name], classes=3500))


@pytest.mark.parametrize("limit", [None, 2**23, 2**20])
@pytest.mark.parametrize("rival", [100.0, 3.0, 1.5, 0.5])
@pytest.mark.parametrize("name", LOSSES)
def test_bfloat16_products_on_the_cpu(name, rival, limit):
    """One rival's rounding would not average out, and one far above the earlier tiles would saturate."""
    fastloss.set_workspace_limit(limit)
    W, labels = torch.randn(1500, 512), torch.randint(1500, (7,))
    W[1::2] = W[::2] + rival * W[1::2]
    x = 25 * (reference.unit(W[labels]) + 0.3 * reference.unit(torch.randn(7, 512)))
    labels[3] = -100
    arguments = {"x": x.requires_grad_(), "W": (1.5 * reference.unit(W)).requires_grad_(), "labels": labels}
    with running_on("torch") as backend:
        assert_matches(backend, name, arguments, torch.bfloat16, limit=1e-2)


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("features", [slice(1), slice(None)], ids=["one feature", "all features"])
def test_bfloat16_on_the_cpu_when_the_classes_have_much_in_common(features, batch):
    """Their rounding errors then do not average out."""
    W, labels = torch.randn(2000, 512), torch.randint(2000, (batch,))
    W[:, features] += 16 * reference.unit(torch.randn_like(W[:1, features]))
    x = W[labels] + 0.3 * torch.randn(batch, 512)
    arguments = {"x": x.requires_grad_(), "W": W.requires_grad_(), "labels": labels}
    with running_on("torch") as backend:
        assert_matches(backend, "arcface", arguments, torch.bfloat16, limit=1e-2)


def test_bfloat16_on_the_cpu_when_each_class_has_one_large_feature():
    W = torch.randn(1000, 512)
    W[torch.arange(1000), torch.arange(1000) % 40] += 16
    for label in range(20):
        x = W[label] + 0.3 * torch.randn(1, 512)
        arguments = {"x": x.requires_grad_(), "W": W.clone().requires_grad_(), "labels": torch.tensor([label])}
        with running_on("torch") as backend:
            assert_matches(backend, "arcface", arguments, torch.bfloat16, limit=1e-2)


@pytest.mark.parametrize("name", ["softmax", "cosface"])
def test_bfloat16_on_the_cpu_with_logits_far_from_0_or_not_finite(name):
    x = torch.randn(1, 512)
    W = reference.unit(0.3 * torch.randn(300, 512) - x)
    arguments = {"x": (3 * x).requires_grad_(), "W": W.requires_grad_(), "labels": torch.tensor([5])}
    with running_on("torch") as backend:
        assert_matches(backend, name, arguments, torch.bfloat16)
        W.data[7, 0] = -math.inf * x[0, 0]
        with backend.autocast(torch.bfloat16):
            assert getattr(fastloss, name)(**arguments).isnan()


def test_all_rows_ignored_beside_a_nan_weight(backend):
    x, W = backend.tensor([[1.0, 1.0]]), backend.tensor([[1.0, 0.0], [math.nan, 1.0]])
    found = differentiate(fastloss.arcface, {"x": x, "W": W, "labels": [-100]})
    assert all((value == 0).all() for value in found.values())


@pytest.mark.exhaustive
def test_more_tiles_than_one_merge_step(backend):
    assert_matches(backend, "arcface", head_inputs(HEADS["arcface-stats"], batch=3, classes=17000, features=4))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_error_is_within_twice_plain_pytorch(backend, name, dtype):
    arguments = head_inputs(Variant(name), dtype, features=136)
    exact = differentiate(getattr(reference, name), place(arguments, "cpu", torch.float64))
    plain = differentiate(
        under(torch.autocast("cpu", dtype, dtype != torch.float32), getattr(reference, name)), arguments
    )
    for key, error in errors(backend, name, arguments, dtype).items():
        assert error <= 2 * relative_error(plain[key], exact[key]) + 4 * torch.finfo(dtype).eps, key


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("degrees", [0.5, 10.0])
@pytest.mark.parametrize("name", ["cosface", "arcface"])
def test_late_in_training(backend, name, degrees, dtype):
    W, labels = torch.randn(200, 256), torch.randint(200, (24,))
    W[1::2] = W[::2] + 1.5 * W[1::2]  # each class has one near rival
    x = reference.unit(W[labels]) + math.tan(math.radians(degrees)) * reference.unit(torch.randn(24, 256))
    assert_matches(backend, name, {"x": x.requires_grad_(), "W": W.requires_grad_(), "labels": labels}, dtype)


@pytest.mark.parametrize("form", ["half-x", "half-W"])
def test_one_bfloat16_input_to_a_narrow_head(backend, form):
    assert_matches(backend, "arcface", head_inputs(Variant("arcface", {}, form), torch.bfloat16), torch.bfloat16)


@pytest.mark.parametrize(("seed", "rival"), [(3, 3.0), (5, 1.5)])
@pytest.mark.parametrize("x_dtype", DTYPES[:2], ids=str)
def test_one_rival_decides_the_gradient_under_bfloat16(backend, seed, rival, x_dtype):
    """With bfloat16 operands the kernels erred by 2.3% and 2.2% here."""
    torch.manual_seed(seed)
    W, labels = torch.randn(120, 128), torch.randint(120, (2,))
    W[1::2] = W[::2] + rival * W[1::2]
    x = (25 * (reference.unit(W[labels]) + 0.3 * reference.unit(torch.randn(2, 128)))).to(x_dtype)
    arguments = {"x": x.requires_grad_(), "W": (1.5 * reference.unit(W)).requires_grad_(), "labels": labels}
    assert_matches(backend, "arcface", arguments, torch.bfloat16, limit=1e-2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("x_size", "w_size"), [(1e-6, 1e6), (1e6, 1e-6)])
def test_magnitude_does_not_matter(backend, x_size, w_size, dtype):
    arguments = head_inputs(HEADS["arcface"], dtype, batch=9, classes=140)
    arguments["x"].data *= x_size
    arguments["W"].data *= w_size
    assert_matches(backend, "arcface", arguments, dtype)


@pytest.mark.parametrize("upstream", [1e-8, 65536.0])
def test_float16_gradients_keep_their_range(backend, upstream):
    arguments = head_inputs(HEADS["arcface"], torch.float16, batch=9, classes=140)
    exact = differentiate(reference.arcface, place(arguments, "cpu", torch.float64), torch.tensor(upstream))
    inputs, upstream = place(arguments, backend.device), torch.tensor(upstream, device=backend.device)
    with backend.audited():
        found = differentiate(under(backend.autocast(torch.float16), fastloss.arcface), inputs, upstream)
    assert max(relative_error(found[key], exact[key]) for key in exact) < 3e-3


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("name", ["arcface-stats", "softmax-bias", "arcface-everything"])
def test_stats(backend, name, limit):
    fastloss.set_workspace_limit(limit)
    arguments = head_inputs(HEADS[name])
    x, W, labels = (arguments[key].detach() for key in ("x", "W", "labels"))
    _, stats = getattr(fastloss, HEADS[name].loss)(**place(arguments, backend.device))
    cos = reference.cosines(x, W)
    scores = x @ W.T + arguments["bias"] if "bias" in arguments else cos.clone()
    if "classes" in arguments:
        scores[:, ~torch.isin(torch.arange(len(W)), arguments["classes"])] = -math.inf
    assert torch.equal(stats.predicted.cpu(), torch.where(labels < 0, -1, scores.argmax(1)))
    torch.testing.assert_close(stats.target_cos.cpu(), torch.where(labels < 0, 0, reference.own(cos, labels)))
    assert not stats.target_cos.requires_grad


def test_ties_go_to_the_first_class_and_sub_center(backend):
    W = backend.tensor(torch.tensor([[0.0, 1.0], [2.0, 0.0]]).repeat(150, 1)[:, None].repeat(1, 2, 1))
    loss, stats = fastloss.cosface(backend.tensor([[1.0, 0.5]]), W, [201], scale=2.0, return_stats=True)
    loss.backward()
    assert int(stats.predicted) == 1
    assert W.grad[:, 0].norm(dim=1).min() > 0
    assert W.grad[:, 1].abs().max() == 0


def test_margin_logits_with_sub_centers(backend):
    assert_matches(backend, "margin_logits", head_inputs(Variant("margin_logits", {"m2": 0.5}, "sub-centers")))


def test_similarity_with_itself(backend):
    assert_matches(backend, "similarity", {"a": torch.randn(140, 9, requires_grad=True)})


def test_smoothing_is_pytorchs(backend):
    x, W, labels = (
        backend.tensor(torch.randn(9, 5)),
        backend.tensor(torch.randn(7, 5)),
        backend.tensor(range(9), torch.int64) % 7,
    )
    logits = fastloss.margin_logits(x, W, labels, m2=0.5)
    wanted = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.3)
    torch.testing.assert_close(fastloss.arcface(x, W, labels, label_smoothing=0.3), wanted)


@pytest.mark.skipif(HAS_GPU, reason="a GPU takes its own tile shapes")
@pytest.mark.parametrize("capability", [89, 100])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_other_architectures_tile_shapes(capability, dtype):
    """The interpreter otherwise takes sm_90's. sm_80 and sm_120 have sm_89's."""
    with running_on("triton") as backend, patch("fastloss.kernels.common.device.INTERPRETED_CAPABILITY", capability):
        assert_matches(backend, "arcface", head_inputs(HEADS["arcface"], dtype, 70, 140, 264), dtype)
        arguments = pair_inputs(PAIRS["circle-refs"], dtype, batch=9, features=136)
        assert_matches(backend, "circle", arguments, dtype, dense=pair_reference.circle)
