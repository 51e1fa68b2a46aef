"""`fastloss.metrics`, against pytorch-metric-learning's calculator and scikit-learn's ROC."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from sklearn.metrics import roc_curve

import fastloss
from fastloss.metrics import retrieval, roc, verification
from support import reference
from support.backends import backend_fixture, running_on
from support.memory import PeakMemory

backend = backend_fixture("torch", "torch-gpu", "triton")


def clustered(rows, classes, *, ties=False, noise=1.0):
    """In uneven groups, some of one row. With `ties`, cosines are exact multiples of 1/8."""
    labels = (torch.rand(rows) ** 2 * classes).long()
    x = torch.randn(classes, 16)[labels] + noise * torch.randn(rows, 16)
    return x.sign() if ties else x, labels


def stable_knn(query, k, gallery, includes_query):
    """That library's own search breaks ties in any way."""
    cosines = reference.cosines(query, gallery)
    values, ids = (cosines.fill_diagonal_(-2) if includes_query else cosines).sort(dim=1, descending=True, stable=True)
    return values[:, :k], ids[:, :k]


@pytest.mark.parametrize("limit", [None, 2**19])
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("itself", [False, True])
def test_retrieval_is_the_accuracy_calculators(backend, itself, ties, limit):
    fastloss.set_workspace_limit(limit)
    x, labels = clustered(200, 60, ties=ties)
    x[1:4] = x[0] if ties else x[1:4]
    sets = (x, labels) if itself else (x[:50], labels[:50], x[50:], labels[50:])
    result = retrieval(*(part.to(backend.device) for part in sets), k=(1, 4))

    names = ("precision_at_1", "r_precision", "mean_average_precision_at_r")
    knn = stable_knn if ties else CustomKNN(CosineSimilarity())
    wanted = AccuracyCalculator(names, k="max_bin_count", device=torch.device("cpu"), knn_func=knn).get_accuracy(*sets)
    assert (result.recall[1], result.r_precision, result.map_at_r) == pytest.approx(
        [wanted[n] for n in names], abs=1e-7
    )
    hits = sets[-1][stable_knn(sets[0], len(sets[-1]) - itself, sets[-2], itself)[1]] == sets[1][:, None]
    assert result.queries == hits.any(1).sum() < len(hits)
    assert result.recall[4] == pytest.approx(hits[:, :4].any(1).sum().item() / result.queries)


def assert_is_sklearns(result, cosines, same):
    far, tar, thresholds = roc_curve(same, cosines, drop_intermediate=False)
    for rate in result.tar:
        place = np.flatnonzero(far <= rate)[-1]
        assert result.tar[rate] == tar[place]
        assert result.thresholds[rate] == pytest.approx(thresholds[place], abs=3e-7)
    assert result.eer == pytest.approx(np.interp(1, far + tar, far), abs=1e-12)
    assert result.eer_threshold == pytest.approx(thresholds[far + tar > 1][0], abs=3e-7)


def every_pair(x, labels):
    first, second = torch.triu_indices(len(x), len(x), 1)
    return reference.cosines(x.double(), x.double())[first, second], labels[first] == labels[second]


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize(
    ("classes", "options"), [(60, {}), (60, {"ties": True}), (2, {"noise": 50.0}), (40, {"noise": 0.01})], ids=str
)
def test_verification_is_sklearns_roc(backend, classes, options, limit):
    """With no workspace, a pass keeps few of its scores and further passes narrow in."""
    fastloss.set_workspace_limit(limit)
    x, labels = clustered(200, classes, **options)
    result = verification(x.to(backend.device), labels.to(backend.device), far=[0.5, 0.1, 1e-2, 2e-4])
    assert_is_sklearns(result, *every_pair(x, labels))


def passes(call):
    with patch.object(roc.Tally, "curve", autospec=True, side_effect=roc.Tally.curve) as curve:
        return call(), curve.call_count - 1  # the first is the sample's


@pytest.mark.parametrize("options", [{}, {"ties": True}, {"noise": 50.0}, {"noise": 0.01}], ids=str)
def test_one_pass_is_enough_and_a_wrong_guess_costs_only_time(options):
    x, labels = clustered(1500, 300, **options)
    result, count = passes(lambda: verification(x.double(), labels))
    assert (list(result.tar), count) == ([1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6], 1)
    assert_is_sklearns(result, *every_pair(x, labels))
    with patch.object(roc.Curve, "likely_windows", lambda *_: [(-0.5, -0.49)]):
        assert passes(lambda: verification(x.double(), labels)) == (result, 2)


@pytest.mark.parametrize("seed", range(4))
def test_passes_narrow_in_on_a_rare_score_between_crowds(seed):
    torch.manual_seed(seed)
    fastloss.set_workspace_limit(1)
    x, labels = clustered(200, 60, ties=True)
    x = x.double() + 1e-3 * torch.randn(200, 16) * (torch.arange(200) < 3)[:, None]
    result, count = passes(lambda: verification(x, labels, far=torch.logspace(-3.5, -0.3, 12).tolist()))
    assert count < 20
    assert_is_sklearns(result, *every_pair(x, labels))


@pytest.mark.parametrize("ties", [False, True])
def test_listed_pairs(ties):
    (x, labels), pairs = clustered(100, 5, ties=ties), torch.randint(100, (3000, 2))
    same = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    result = verification(x.requires_grad_(), labels, pairs=pairs, far=np.array([0.3, 1e-3]))
    assert_is_sklearns(result, torch.cosine_similarity(*x.detach().double()[pairs.T]), same)
    assert verification(x, pairs=pairs.tolist(), same=same.int().numpy(), far=[0.3, 1e-3]) == result


def test_no_threshold_meets_the_rate():
    result = verification(torch.ones(6, 2), [0, 0, 0, 1, 1, 1], far=0.2)
    assert result[:3] == ({0.2: 0.0}, {0.2: math.inf}, 0.5)


def test_ignored_rows_affect_nothing():
    x, labels = clustered(60, 8)
    padded = torch.cat([x, torch.full((3, 16), math.nan)]), torch.cat([labels, torch.full((3,), -100)])
    pairs = torch.randint(63, (500, 2))
    assert retrieval(*padded) == retrieval(x, labels)
    assert retrieval(*padded, *padded) == retrieval(x, labels, x, labels)
    assert verification(*padded) == verification(x, labels)
    assert verification(*padded, pairs=pairs) == verification(x, labels, pairs=pairs[(pairs < 60).all(1)])


@pytest.mark.parametrize("library", ["torch", "torch-gpu"])
@pytest.mark.parametrize("metric", [retrieval, verification])
def test_within_the_workspace(library, metric):
    (x, labels), limit = clustered(1500, 10, noise=3.0), 2**21
    fastloss.set_workspace_limit(limit)
    with running_on(library), PeakMemory() as memory:
        metric(x, labels)
    assert memory.peak <= limit + 4 * x.nbytes


X, LABELS = torch.eye(4), [0, 0, 1, 1]
BAD = {
    "no query has a match": lambda: retrieval(X, LABELS, X, [2, 2, 3, 3]),
    "none of their labels": lambda: retrieval(X, [0, 1, 2, 3]),
    "k must be at most the 3 rows": lambda: retrieval(X, LABELS, k=[1, 4]),
    "given together": lambda: retrieval(X, LABELS, X),
    "gallery must have shape": lambda: retrieval(X, LABELS, X[:, :2], LABELS),
    "gallery must be finite, but row 0": lambda: retrieval(X, LABELS, X.log(), LABELS),
    "x must be finite": lambda: verification(X / 0, LABELS),
    "far=0.2 needs at least 5 impostor pairs, got 4": lambda: verification(X, LABELS, far=[0.25, 0.2]),
    "far must be above 0 and below 1": lambda: verification(X, LABELS, far=1),
    "got 0 genuine and 6 impostor pairs": lambda: verification(X, [0, 1, 2, 3]),
    "got 0 genuine and 0 impostor pairs": lambda: verification(X[:0], []),
    "either labels, or pairs= with same=": lambda: verification(X, pairs=[[0, 1]]),
    "pairs must hold rows of x.*got 4": lambda: verification(X, LABELS, pairs=[[0, 1], [0, 4]]),
    "pairs must have shape": lambda: verification(X, LABELS, pairs=[0, 1]),
    "same must hold 2 booleans": lambda: verification(X, pairs=[[0, 1], [0, 2]], same=[1, -1]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
