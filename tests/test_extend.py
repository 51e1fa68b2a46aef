"""`fastloss.extend`, as a researcher would use it."""

import copy
import gc
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fastloss
from fastloss.extend import Pool, check_slopes, formula, reduce_classes, reduce_pairs, reduce_rows
from fastloss.formulas.expressions import FUNCTIONS
from support import extensions, pair_reference, reference
from support.backends import backend_fixture, running_on
from support.compare import DTYPES, assert_matches, differentiate, place
from support.extensions import EXTENSIONS, learned, scaled
from support.small_batch import LABELS, WEIGHTS, X

backend = backend_fixture("torch", "torch-gpu", "triton")
each_extension = pytest.mark.parametrize("extension", EXTENSIONS.values(), ids=EXTENSIONS)
identity = formula(lambda s: s)


def check(backend, extension, arguments, dtype=torch.float32):
    assert_matches(backend, "", arguments, dtype, dense=extension.dense, fused=extension.fused)


@each_extension
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(backend, extension, dtype):
    check(backend, extension, extension.inputs(dtype), dtype)


@each_extension
def test_past_the_workspace_limit(backend, extension):
    fastloss.set_workspace_limit(1)
    check(backend, extension, extension.inputs(**{"classes": 300} if "W" in extension.inputs() else {}))


@each_extension
def test_float64(extension):
    with running_on("torch") as backend:
        check(backend, extension, place(extension.inputs(), "cpu", torch.float64), torch.float64)


@pytest.mark.parametrize("name", ["distance-npair", "siglip", "sphereface2"])
def test_only_a_number_is_learned(backend, name):
    fastloss.set_workspace_limit(1)
    arguments = {key: value.detach() if value.dim() == 2 else value for key, value in EXTENSIONS[name].inputs().items()}
    check(backend, EXTENSIONS[name], arguments)


@pytest.mark.parametrize("name", ["curricular", "sphereface2"])
def test_sub_centers(backend, name):
    arguments = EXTENSIONS[name].inputs()
    check(
        backend,
        EXTENSIONS[name],
        arguments | {"W": torch.randn(len(arguments["W"]), 3, arguments["W"].shape[1], requires_grad=True)},
    )


def test_some_of_the_classes(backend):
    x, W, classes = torch.randn(6, 8, requires_grad=True), torch.randn(20, 8, requires_grad=True), [3, 7, 8, 19]
    assert_matches(
        backend,
        "",
        {"x": x, "W": W, "labels": torch.tensor([3, 3, 7, 8, 8, 7]), "classes": torch.tensor([*classes, -1])},
        fused=lambda x, W, labels, classes: extensions.sphereface2(x, W, labels, -1.0, classes=classes),
        dense=lambda x, W, **_: EXTENSIONS["sphereface2"].dense(x, W[classes], torch.tensor([0, 0, 1, 2, 2, 1]), -1.0),
    )


def test_a_learned_scale_of_a_head_and_of_npair(backend):
    def cosface(x, W, labels, scale):
        rows = reduce_classes(x, W, labels, scale=scale)
        return reduce_rows(F.softplus(rows.others - scale * (rows.cos - 0.35)), rows.counted)

    arguments = EXTENSIONS["supcon"].inputs() | {"scale": learned(3.0)}
    assert_matches(backend, "npair", arguments, dense=pair_reference.npair)
    arguments["W"] = torch.randn(9, arguments["x"].shape[1], requires_grad=True)
    assert_matches(backend, "", arguments, fused=cosface, dense=reference.cosface)


def circle_softmax(x, W, labels):
    others = Pool(formula(lambda c: 256 * (c + 0.25).relu().detach() * (c - 0.25)), "logsumexp")
    rows = reduce_classes(x, W, labels, others=others)
    return F.softplus(rows.others - 256 * (1.25 - rows.cos.detach()) * (rows.cos - 0.75)).mean()


def curricularface(x, W, labels):
    threshold = (reduce_classes(x, W, labels, scale=1.0).angle.detach() + 0.5).cos()
    return extensions.curricular(x, W, labels, threshold).mean()


def infonce(x, W, labels):
    ids, pools = (
        torch.arange(4, device=x.device),
        {"positives": Pool(scaled, "sum"), "negatives": Pool(scaled, "logsumexp")},
    )
    own, others = reduce_pairs(x[:3], ids[:3], **pools, refs=W, ref_labels=ids, scale=20.0)
    return F.softplus(others.value - own.value).mean()


@pytest.mark.parametrize(
    ("loss", "value", "gradient"),
    [
        (curricularface, 22.983916, 11.443571),
        (circle_softmax, 140.144950, 28.889028),
        (lambda x, W, labels: extensions.sphereface2(x, W, labels, -10.0), 0.303048, 0.087169),
        (lambda x, W, labels: extensions.supcon(x, labels), 2.792954, 1.759291),
        (infonce, 5.970952, 2.959038),
    ],
)
def test_published_losses_on_the_small_batch(backend, loss, value, gradient):
    found = differentiate(loss, {"x": backend.tensor(X), "W": backend.tensor(WEIGHTS), "labels": LABELS})
    assert (float(found["value"]), float(found["x"].norm())) == pytest.approx((value, gradient), rel=2e-5)


@each_extension
def test_nan_shows_unless_its_row_is_ignored(backend, extension):
    arguments = place(extension.inputs(), backend.device)
    wanted, ignored = differentiate(extension.fused, arguments), arguments["labels"] == -100
    for key in {"x", "threshold", "bias"} & arguments.keys():
        if arguments[key].dim():
            arguments[key].data[ignored] = math.nan
    torch.testing.assert_close(differentiate(extension.fused, arguments), wanted)
    arguments["W" if "W" in arguments else "x"].data[1, 0] = math.nan
    assert extension.fused(**arguments).sum().isnan()


@each_extension
@pytest.mark.parametrize("rows", [0, 4])
def test_nothing_to_count(backend, extension, rows):
    arguments = extension.inputs()
    arguments |= extension.numbers(rows) | {"x": arguments["x"][:rows], "labels": torch.full((rows,), -100)}
    assert all(
        (value == 0).all() for value in differentiate(extension.fused, place(arguments, backend.device)).values()
    )


@each_extension
def test_an_overflowing_upstream_comes_through(backend, extension):
    arguments = place(extension.inputs(), backend.device)
    (gradient,) = torch.autograd.grad(extension.fused(**arguments).sum() * math.inf, arguments["x"])
    assert not gradient.isfinite().all()


def test_empty_pools(backend):
    x, pool = backend.tensor(X), Pool(identity, "logsumexp")
    _, negatives = reduce_pairs(x, [0] * 6, positives=pool, negatives=pool)
    others = reduce_classes(x, backend.tensor(WEIGHTS[:1]), [0] * 6, others=pool).others
    assert negatives.count.sum() == 0
    assert (torch.cat([negatives.value, others]) == -1e30).all()
    assert (torch.autograd.grad((negatives.value + others).sum(), x)[0] == 0).all()


def test_the_angle_has_a_bounded_gradient_at_0_and_pi(backend):
    x = backend.tensor([[1.0, 0.0], [-1.0, 0.0]])
    angle = reduce_classes(x, backend.tensor(torch.eye(2)), [0, 0], scale=1.0).angle
    assert angle.tolist() == pytest.approx([0, math.pi])
    assert torch.autograd.grad(angle.sum(), x)[0].abs().max() <= 1


def of_negatives(function, x, **numbers):
    pools = {"positives": Pool(identity, "sum"), "negatives": Pool(function, "sum")}
    return reduce_pairs(x, LABELS, **pools, **numbers)[1].value


def dense_of_negatives(function, x, **numbers):
    cosines, labels = F.normalize(x) @ F.normalize(x).T, torch.tensor(LABELS)
    negative = labels[:, None] != labels
    return function(cosines.where(negative, 0.5), **numbers).where(negative, 0).sum(1)


def assert_pools(backend, function, plain=None, **numbers):
    assert_matches(
        backend,
        "",
        {"x": torch.tensor(X, dtype=torch.float32, requires_grad=True), **numbers},
        fused=lambda **arguments: of_negatives(function, **arguments),
        dense=lambda **arguments: dense_of_negatives(plain or function, **arguments),
    )


OPERATIONS = {
    **{name: lambda s, a, name=name: getattr(torch, name)(a * s) for name in "abs acos cos exp log1p relu".split()},
    **{name: lambda s, a, name=name: getattr(a * s, name)() for name in "sigmoid sin square tanh".split()},
    **{name: lambda s, a, name=name: getattr(torch, name)(s, a) for name in ("maximum", "minimum")},
    "clamp": lambda s, a: (s - a).clamp(min=0).sqrt() + s.clamp(0.1, 0.6),
    "detach": lambda s, a: (a * s).detach() * s,
    "float": lambda s, a: (s > a).float() * s + (s < 0.2) * a,
    "floor": lambda s, a: (3 * s).floor() * s,
    "log": lambda s, a: torch.log(2 + s) / a - 1 / (a + 1 + s),
    "pow": lambda s, a: (s + 1) ** a + s**3 + s**5 + 2**s + (s + 1).pow(-0.5),
    "softplus": lambda s, a: F.softplus(-s) + F.relu(a - s),
    "sqrt": lambda s, a: (a + s * s).sqrt(),
    "where": lambda s, a: torch.where((s > 0.2) & ~(s > a) | (s < 0), 1.0, 0.25) * s.where(s >= a, a),
    "of the number alone": lambda s, a: 2 * a,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(backend, name):
    assert FUNCTIONS.keys() <= OPERATIONS.keys()
    function = formula(lambda s, a: OPERATIONS[name](s, a))
    check_slopes(function, torch.linspace(-0.9, 0.9, 10), a=0.55)
    assert_pools(backend, function, a=learned(0.55))


@pytest.mark.parametrize(
    "function", [lambda s: s.relu(), lambda s: s.clamp(max=0), lambda s: s.maximum(2 * s), lambda s: abs(s)]
)
def test_a_kink_passes_the_check(function):
    assert check_slopes(formula(function), torch.tensor([-1.0, 0.0, 1.0])) is None


def test_a_wrong_or_infinite_slope_is_found():
    scores = torch.linspace(0, 1, 5)
    with pytest.raises(ValueError, match=r"at s = 0.25, the slope of <lambda> in s is 0.25; autograd gives 0.5"):
        check_slopes(formula(lambda s: (s * s, s)), scores)
    with pytest.raises(ValueError, match=r"at s = 0, .* is inf"):
        check_slopes(formula(lambda s: s.sqrt()), scores)


def test_defining_a_formula_again_leaves_the_old_one_alone(backend):
    notebook, versions = {"formula": formula}, []
    for factor in (2, 3):
        exec(f"@formula\ndef term(s):\n    return {factor} * s", notebook)
        versions.append(notebook["term"])
    assert_pools(backend, versions[0], lambda s: 2 * s)
    assert_pools(backend, versions[1], lambda s: 3 * s)


def test_closures(backend):
    def times(factor):
        return formula(lambda s: factor * s)

    for factor in (2.0, 3.0):
        assert_pools(backend, times(factor), lambda s, factor=factor: factor * s)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_changed_constant_raises_until_the_formula_is_defined_again(backend, compiled):
    cfg, x = SimpleNamespace(K=2.0), backend.tensor(X)
    function = formula(lambda s: cfg.K * s)
    loss = torch.compile(of_negatives, backend="eager", fullgraph=True) if compiled else of_negatives
    before, cfg.K = loss(function, x), 4.0
    with pytest.raises(RuntimeError, match="changed since it was defined"):
        loss(function, x)
    after = loss(formula(function.function), x)
    gc.collect()  # the backward pass must outlive the new formula's last name
    torch.testing.assert_close(after, 2 * before)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), x) for value in (after, 2 * before)))
    torch.compiler.reset()


@each_extension
def test_compiles_whole(extension):
    arguments, compiled = extension.inputs(), torch.compile(extension.fused, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(differentiate(compiled, arguments), differentiate(extension.fused, arguments))


def test_a_formula_is_copied_as_a_function_is():
    pool = Pool(extensions.curriculum, "sum")
    assert copy.deepcopy(pool) == pickle.loads(pickle.dumps(pool)) == pool


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s: s if s > 0 else 0, "use torch.where"),
        (lambda s: math.exp(s), "use torch.exp"),
        (lambda s: torch.erf(s), "cannot use erf"),
        (lambda s: s.sum(), "cannot use sum"),
        (lambda s: torch.ones(()) * s, "pass a tensor to it as an argument"),
        (lambda s: s * torch.ones((), requires_grad=True), "pass a tensor to it as an argument"),
        (lambda s: torch.where(s, s, s), "take comparisons"),
        (lambda s: (s, s, s), "a value and its slope"),
        (lambda s: None, "got NoneType"),
        (lambda s, margin=1.0: s, "no defaults"),
        (torch.exp, "a Python function"),
    ],
)
def test_what_a_formula_cannot_do(function, message):
    with pytest.raises(TypeError, match=message):
        formula(function)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"positives": Pool(lambda s: s, "sum")}, TypeError, "marked with @formula"),
        ({"positives": Pool(identity, "mean")}, ValueError, "'sum', 'logsumexp', got 'mean'"),
        ({"negatives": None}, TypeError, "either negatives= or others="),
        ({"others": Pool(identity, "sum")}, TypeError, "either negatives= or others="),
        ({"normalise": True}, TypeError, r"needs the numbers \['scale'\], got \['scale', 'normalise'\]"),
        ({"scale": torch.ones(5)}, ValueError, r"0-d or of shape \[6\]"),
        ({"measure": "manhattan"}, ValueError, "measure must be one of"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"positives": Pool(identity, "sum"), "negatives": Pool(scaled, "sum"), "scale": 1.0} | changes
    with pytest.raises(error, match=message):
        reduce_pairs(torch.randn(6, 3), LABELS, **arguments)


class BinaryHead(fastloss.nn.CosFace):
    def _loss(self, *arguments):
        *_, x, labels, options = arguments
        return extensions.sphereface2(x, self.weight, labels, self.offset, classes=options["classes"])


def ranks_equal_one_process():
    rank, group = dist.get_rank(), dist.group.WORLD
    x, labels, W = torch.randn(8, 5), torch.arange(8) % 3, torch.randn(6, 5)
    own = slice(4 * rank, 4 * rank + 4)

    whole = differentiate(extensions.supcon, {"x": x.requires_grad_(), "labels": labels, "scale": learned(5.0)})
    part = {"x": x[own], "labels": labels[own], "scale": learned(5.0), "process_group": group}
    found = differentiate(extensions.supcon, part)
    dist.all_reduce(found["scale"])
    torch.testing.assert_close(found, {"value": whole["value"], "x": 2 * whole["x"][own], "scale": 2 * whole["scale"]})

    whole = differentiate(
        extensions.sphereface2, {"x": x, "W": W.requires_grad_(), "labels": labels, "bias": learned(1.0)}
    )
    head = BinaryHead(6, 5, process_group=group)
    head.weight.data[:], head.offset = W[3 * rank : 3 * rank + 3], learned(1.0)
    loss = head(x[own], labels[own])
    found = (loss, *torch.autograd.grad(loss, [head.weight, head.offset]))
    torch.testing.assert_close(found, (whole["value"], whole["W"][3 * rank : 3 * rank + 3], whole["bias"]))


def test_ranks_equal_one_process(pools):
    pools[2].run(ranks_equal_one_process)
