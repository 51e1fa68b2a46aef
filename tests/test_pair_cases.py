"""Small inputs with known answers for the pair and proxy losses, most of them faults met in other libraries."""

import math

import pytest
import torch
from pytorch_metric_learning import distances, losses, miners, reducers

import fastloss
from support import pair_reference
from support.backends import HAS_GPU, backend_fixture, running_on
from support.compare import assert_matches, differentiate
from support.pair_variants import MINING, clustered
from support.small_batch import LABELS, WEIGHTS, X

backend = backend_fixture("torch", "torch-gpu", "triton")
LOSSES = [(name, {}) for name in ("contrastive", "npair", "multi_similarity", "circle", "supcon")]
LOSSES += [("triplet", {"mining": mining}) for mining in MINING]
each_loss = pytest.mark.parametrize(("name", "options"), LOSSES, ids=str)


def run(backend, name, x=X, labels=LABELS, **others):
    arguments = {"x": backend.tensor(x), "labels": backend.tensor(labels, torch.int64)}
    for key, value in others.items():
        dtype = {"refs": torch.float32, "proxies": torch.float32, "ref_labels": torch.int64, "self_index": torch.int64}
        arguments[key] = backend.tensor(value, dtype[key]) if key in dtype else value
    with backend.audited():
        found = differentiate(getattr(fastloss, name), arguments)
    return {key: value.cpu() for key, value in found.items()}


@pytest.mark.parametrize(
    ("name", "options", "value", "gradient"),
    [
        ("proxy_nca", {"proxies": WEIGHTS}, 0.362675, 0.224772),
        ("proxy_anchor", {"proxies": WEIGHTS}, 27.664513, 4.389465),
        ("contrastive", {}, 0.101604, 0.046568),
        ("npair", {}, 2.822928, 1.962893),
        ("multi_similarity", {}, 0.551026, 0.156060),
        ("circle", {}, 47.801647, 21.362692),
        ("supcon", {}, 2.792954, 1.759291),
        ("triplet", {"mining": "all"}, 0.349525, 0.272258),
        ("triplet", {"mining": "hard"}, 0.921828, 0.692935),
        ("triplet", {}, 0.092156, 0.671958),
        ("triplet", {"mining": "batch_hard"}, 0.593539, 0.432456),
        ("triplet", {"mining": "nearest_semihard"}, 0.069421, 0.237323),
    ],
)
def test_defaults(backend, name, options, value, gradient):
    found = run(backend, name, **options)
    assert (found["value"].item(), found["x"].norm().item()) == pytest.approx((value, gradient), rel=5e-6, abs=1e-6)


def test_proxy_nca_keeps_its_hardest_rows(backend):
    found = run(
        backend, "proxy_nca", [[-1, 0], [1, 0]], [0, 0], proxies=[[1, 0], [-1, 0]], scale=32, include_positive=True
    )
    assert found["value"] == pytest.approx(64)


def test_a_tiny_batch_is_not_zero(backend):
    found = run(backend, "multi_similarity", [[1, 0], [0.8, 0.6], [0.6, 0.8]], [0, 0, 1])
    assert found["value"] == pytest.approx(0.226248, abs=1e-6)


@pytest.mark.parametrize("backend_name", ["torch", "triton"] if HAS_GPU else ["torch"])
def test_more_triplets_than_an_int32_mask_holds(backend_name):
    with running_on(backend_name) as backend:
        found = run(backend, "triplet", torch.ones(600, 4), torch.arange(600) // 200, mining="all")
        assert found["value"] == pytest.approx(0.2)
        refs = {"refs": torch.ones(8192, 4), "ref_labels": torch.arange(8192) % 3}
        found = run(backend, "triplet", torch.ones(32, 4), torch.arange(32) % 3, mining="all", **refs)
        assert found["value"] == pytest.approx(0.2)


@each_loss
def test_nothing_to_mine(backend, name, options):
    found = run(backend, name, labels=range(6), **options | ({"margin": 0.1} if name == "contrastive" else {}))
    assert all((t == 0).all() for t in found.values())


@each_loss
def test_no_negatives(backend, name, options):
    assert_matches(
        backend,
        name,
        {"x": backend.tensor(X).cpu(), "labels": torch.zeros(6).long()} | options,
        dense=getattr(pair_reference, name),
    )


@pytest.mark.parametrize("name", ["contrastive", "circle", "triplet", "proxy_anchor", "proxy_nca"])
@pytest.mark.parametrize("batch", [0, 3])
def test_nothing_to_learn_from(backend, name, batch):
    others = torch.randn(4, 3).index_fill(0, torch.tensor(1), math.nan)
    inputs = [{"proxies": others}] if "proxy" in name else [{}, {"refs": others, "ref_labels": [0, 0, 1, 1]}]
    for extra in inputs:
        assert all((t == 0).all() for t in run(backend, name, torch.randn(batch, 3), [-100] * batch, **extra).values())


@pytest.mark.parametrize("name", ["contrastive", "multi_similarity", "triplet"])
@pytest.mark.parametrize("count", [0, 3])
def test_no_ref_takes_part(backend, name, count):
    found = run(backend, name, [*X[:5], [math.nan] * 3], refs=torch.randn(count, 3), ref_labels=[-100] * count)
    assert all((t == 0).all() for t in found.values())


def test_the_soft_margin_does_not_overflow(backend):
    options = {"mining": "all", "distance": "euclidean", "normalize": False, "soft": True, "margin": 0}
    found = run(backend, "triplet", [[0], [101], [1]], [0, 0, 1], reduction="none", **options)
    assert found["value"].tolist() == pytest.approx([100, 1.313262, 0])


@pytest.mark.parametrize("normalize", [False, True])
def test_duplicates_are_at_distance_zero(backend, normalize):
    x = torch.randn(32, 16).repeat(2, 1)
    found = run(backend, "contrastive", x, torch.arange(64) % 32, margin=1e-3, normalize=normalize)
    assert all((t == 0).all() for t in found.values())
    found = run(backend, "contrastive", x, range(64), margin=1e-3, normalize=normalize, reduction="none")
    assert (found["value"] == torch.tensor(1e-3) ** 2 / 2).all()
    assert (found["x"] == 0).all()


def test_passing_the_labels_twice_keeps_the_diagonal(backend):
    x, view, labels = backend.tensor(X), backend.tensor(X) + 0.5, backend.tensor(LABELS, torch.int64)
    found = fastloss.npair(x, labels, refs=view, ref_labels=labels)
    assert found == fastloss.npair(x, labels, refs=view, ref_labels=labels.clone())
    assert found != fastloss.npair(x, labels, refs=view, ref_labels=labels, self_index=range(6))


@pytest.mark.parametrize(("name", "options"), [*LOSSES, ("proxy_anchor", {"proxies": WEIGHTS})], ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_mining_hides_no_nan(backend, name, options, bad):
    found = run(backend, name, [*X, [bad, 0, 0]], [*LABELS, 3], **options)
    assert found["value"].isnan()
    assert found["x"].isnan().any()


@pytest.mark.parametrize("name", ["npair", "triplet"])
def test_a_nan_among_the_refs_reaches_the_gradient(backend, name):
    found = run(backend, name, refs=[*X, [math.inf, 0, 0]], ref_labels=[*LABELS, 3], normalize=False)
    assert found["value"].isnan()
    assert found["x"].isnan().any()


@pytest.mark.parametrize(("name", "options"), [*LOSSES, ("proxy_anchor", {"proxies": WEIGHTS})], ids=str)
def test_padding_rows_take_no_part(backend, name, options):
    found = run(backend, name, [[math.nan] * 3, [1, 1, 1], *X], [-100, -100, *LABELS], **options)
    wanted = run(backend, name, **options)
    torch.testing.assert_close(found, wanted | {"x": torch.nn.functional.pad(wanted["x"], (0, 0, 2, 0))})


def test_ignore_index_may_be_a_proxy(backend):
    found = run(backend, "proxy_anchor", proxies=WEIGHTS, ignore_index=0)
    torch.testing.assert_close(found, run(backend, "proxy_anchor", X, [-100, -100, *LABELS[2:]], proxies=WEIGHTS))


@pytest.mark.parametrize("distance", ["squared", "euclidean", "cosine"])
def test_zero_vectors(backend, distance):
    x, labels = torch.tensor([[0.0, 0, 0], [0, 0, 0], *X]).requires_grad_(), torch.tensor([0, 1, *LABELS])
    arguments = {"x": x, "labels": labels, "mining": "all", "distance": distance, "margin": 0.3}
    assert_matches(backend, "triplet", arguments, dense=pair_reference.triplet)


@pytest.mark.parametrize(("name", "options"), [("circle", {"gamma": 256}), ("multi_similarity", {}), ("triplet", {})])
def test_float16_has_no_sentinel_to_overflow(backend, name, options):
    labels = torch.arange(8) % 3
    x = clustered(labels, torch.randn(3, 128), 3.0)
    with backend.autocast(torch.float16):
        found = run(backend, name, x, labels, **options)
    assert found["value"].item() == pytest.approx(run(backend, name, x, labels, **options)["value"].item(), rel=3e-3)
    assert found["x"].isfinite().all()


def test_autocast_mines_the_same_triplets(backend):
    x, labels = torch.randn(1, 128) + 0.02 * torch.randn(12, 128), torch.arange(12) % 3
    with backend.autocast(torch.bfloat16):
        found = run(backend, "triplet", x, labels, mining="batch_hard")
    torch.testing.assert_close(found, run(backend, "triplet", x, labels, mining="batch_hard"), rtol=0, atol=0)
    arguments = {"x": x.requires_grad_(), "labels": labels, "mining": "batch_hard"}
    assert_matches(backend, "triplet", arguments, dense=pair_reference.triplet)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("triplet", {"mining": "semi-hard"}, "'all', 'hard', 'semihard', 'batch_hard', 'nearest_semihard'"),
        ("triplet", {"soft": True, "margin": 0}, "batch_hard"),
        ("triplet", {"distance": "l1"}, "distance must be one of"),
        ("circle", {"reduction": "mean_active"}, "reduction must be one of"),
        ("circle", {"gamma": -1}, "gamma must be positive"),
        ("npair", {"refs": torch.ones(2, 3)}, "needs ref_labels"),
        ("npair", {"ref_labels": LABELS}, "refs is None"),
        ("npair", {"refs": torch.ones(2, 4), "ref_labels": [0, 1]}, "refs must have shape"),
        ("npair", {"refs": torch.ones(2, 3), "ref_labels": [0]}, "ref_labels must have shape"),
        ("npair", {"refs": torch.ones(2, 3), "ref_labels": [0, 1], "self_index": range(6)}, "places in refs"),
        ("proxy_nca", {"proxies": torch.ones(1, 3)}, "at least 2"),
        ("proxy_anchor", {"proxies": torch.ones(2, 3)}, r"\[0, 2\)"),
    ],
)
def test_bad_argument(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(fastloss, name)(torch.randn(6, 3), labels=LABELS, **options)


@pytest.mark.skipif(HAS_GPU, reason="a device assert ends the CUDA context")
def test_bad_indices_assert_on_the_device():
    with running_on("triton") as backend:
        with pytest.raises(RuntimeError, match="label is outside"):
            run(backend, "proxy_anchor", proxies=WEIGHTS[:2])
        with pytest.raises(RuntimeError, match="places in refs"):
            run(backend, "npair", refs=WEIGHTS, ref_labels=range(4), self_index=range(6))


def mined(loss, miner):
    return lambda x, labels: loss(x, labels, miner(x, labels))


SQUARED = {"distance": distances.LpDistance(power=2)}
TRIPLET = losses.TripletMarginLoss(0.2, reducer=reducers.MeanReducer(), **SQUARED)


@pytest.mark.parametrize(
    ("name", "options", "peer"),
    [
        ("circle", {}, losses.CircleLoss()),
        ("multi_similarity", {}, mined(losses.MultiSimilarityLoss(), miners.MultiSimilarityMiner())),
        ("npair", {"normalize": True, "scale": 10.0}, losses.NTXentLoss(temperature=0.1)),
        ("triplet", {"mining": "all"}, TRIPLET),
        ("triplet", {}, mined(TRIPLET, miners.TripletMarginMiner(0.2, "semihard", **SQUARED))),
        ("triplet", {"mining": "hard"}, mined(TRIPLET, miners.TripletMarginMiner(0.2, "hard", **SQUARED))),
        ("triplet", {"mining": "batch_hard"}, mined(TRIPLET, miners.BatchHardMiner())),
    ],
)
def test_pytorch_metric_learning_agrees(backend, name, options, peer):
    labels = torch.arange(12) % 4
    arguments = {"x": clustered(labels, torch.randn(4, 8)).requires_grad_(), "labels": labels}
    assert_matches(backend, name, arguments | options, dense=lambda x, labels, **_: peer(x, labels))


def test_formed_triplets_are_sent_to_paired():
    with pytest.raises(TypeError, match=r"use fastloss\.paired\.triplet"):
        fastloss.triplet(*torch.randn(3, 4, 8))
