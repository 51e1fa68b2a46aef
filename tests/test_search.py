"""`topk` and `nearest_sub_center`, against a stable sort of the whole matrix."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

import fastloss
from fastloss import nn
from fastloss.distributed import shard_classes
from support import reference
from support.backends import backend_fixture, running_on
from support.memory import PeakMemory
from support.wrappers import own_rows, world_mesh

backend = backend_fixture("torch", "torch-gpu", "triton")


def signs(*shape):
    """With 16 features, their cosines are exact and often equal."""
    return torch.randint(2, (*shape, 16)) * 2.0 - 1


def sorted_cosines(x, W, k):
    values, ids = reference.cosines(x.double(), W.double()).sort(dim=1, descending=True, stable=True)
    return values[:, :k], ids[:, :k]


def found(backend, x, W, k):
    x, W = x.to(backend.device), W.to(backend.device)
    with backend.audited():
        values, ids = fastloss.topk(x, W, k)
    return values.cpu().double(), ids.cpu()


@pytest.mark.parametrize("limit", [None, 2**16])
@pytest.mark.parametrize(("classes", "k"), [((700,), 1), ((700,), 5), ((300,), 300), ((1,), 1), ((150, 3), 40)])
def test_ties_go_to_the_lower_id(backend, classes, k, limit):
    fastloss.set_workspace_limit(limit)
    x, W = signs(19), signs(*classes)
    torch.testing.assert_close(found(backend, x, W, k), sorted_cosines(x, W, k), rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.bfloat16, torch.half)]
)
def test_cosines_have_float32_accuracy_under_autocast(backend, dtypes):
    x, W = torch.randn(33, 200).mul(1e3).to(dtypes[0]), torch.randn(200, 517).to(dtypes[1]).T.requires_grad_()
    x[0] = 0
    with backend.autocast(torch.bfloat16):
        torch.testing.assert_close(found(backend, x, W, 7), sorted_cosines(x, W.detach(), 7), rtol=0, atol=5e-7)


@pytest.mark.parametrize("queries", [1, 3, 20])
def test_equal_rows_tie_wherever_they_lie(backend, queries):
    fastloss.set_workspace_limit(2**21)
    ids = found(backend, torch.randn(queries, 512), torch.randn(512).expand(293, -1), 293)[1]
    assert torch.equal(ids, torch.arange(293).expand(queries, -1))


def test_float64_and_many_tiles():
    x, W = torch.randn(1500, 8).double(), torch.randn(9000, 8).double()
    W = W[(W @ x[0]).argsort()]  # the first query finds better rows in every tile
    torch.testing.assert_close(
        tuple(fastloss.topk(x, W, 4)), tuple(reference.cosines(x, W).topk(4)), rtol=0, atol=1e-14
    )


def test_nan_ranks_first(backend):
    x, W = signs(3), signs(200)
    x[1, 0], W[170, 3] = math.nan, math.inf
    values, ids = found(backend, x, W, 2)
    assert values.isnan().tolist() == [[True, False], [True, True], [True, False]]
    assert ids[:, 0].tolist() == [170, 0, 170]


def test_no_queries(backend):
    assert [part.shape for part in found(backend, signs(0), signs(9, 2), 4)] == [(0, 4)] * 2


@pytest.mark.parametrize(
    ("k", "message"), [(10, "at most the number of classes, 9"), (0, "at least 1"), (2.0, "integer")]
)
def test_a_bad_k(k, message):
    for search in (partial(fastloss.topk, signs(2), signs(9)), partial(nn.ArcFace(9, 16).topk, signs(2))):
        with pytest.raises((TypeError, ValueError), match=f"k must be .*{message}"):
            search(k)


@pytest.mark.parametrize("library", ["torch", "torch-gpu"])
@pytest.mark.parametrize("k", [3, 200])
def test_within_the_workspace(library, k):
    x, W, limit = torch.randn(300, 32), torch.randn(20_000, 32), 2**21
    fastloss.set_workspace_limit(limit)
    with running_on(library), PeakMemory() as memory:
        result = fastloss.topk(x, W, k)
    assert memory.peak <= limit + x.nbytes + sum(part.nbytes for part in result)


def test_long_work_shows_progress(capsys, monkeypatch):
    x, W = signs(40), signs(300)
    fastloss.topk(x, W, 1)
    monkeypatch.setattr("tqdm.tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    fastloss.topk(x, W, 1, progress=False)
    assert not capsys.readouterr().err
    fastloss.topk(x, W, 1)
    assert "topk: 100%" in capsys.readouterr().err


HEADS = [
    partial(nn.ArcFace, sub_centers=2, sample_rate=0.1),
    partial(nn.Softmax, bias=True),
    nn.LSoftmax,
    nn.SphereFace,
    nn.ProxyAnchor,
]


@pytest.mark.parametrize("build", HEADS)
def test_a_head_ranks_as_its_logits_do(backend, build):
    head, x = build(200, 16).to(backend.device), torch.randn(9, 16, device=backend.device)
    with running_on("torch"):
        logits, ids = head.logits(x).topk(5)
    wanted = logits if isinstance(head, nn.Softmax | nn.LSoftmax) else reference.cosines(x, head.weight).gather(1, ids)
    torch.testing.assert_close(tuple(head.topk(x, 5)), (wanted, ids))


def test_the_nearest_sub_center_is_the_one_that_the_loss_trains():
    head, x, labels = nn.ArcFace(9, 16, sub_centers=3), torch.randn(6, 16), torch.tensor([4, 0, -100, 8, 2, 7])
    x[2], head.weight.data[0, 1:] = math.nan, x[1]
    winners, cosines = head.nearest_sub_center(x, labels)
    target_cos = head(x, labels, return_stats=True)[1].target_cos
    assert winners[1:3].tolist() == [1, -1]
    torch.testing.assert_close(cosines[torch.arange(6), winners], target_cos)
    torch.testing.assert_close(cosines[0], fastloss.similarity(x[:1], head.weight[4].detach())[0])
    with pytest.raises(ValueError, match=r"labels must be in \[0, 9\)"):
        head.nearest_sub_center(x[:1], [9])


def a_sharded_head_searches_every_class(backend_name, plain):
    sizes, labels, W = (4, 0, 2), torch.tensor([0, 21, 9, -100, 15, 7]), signs(22, 2)
    x, own = signs(6), own_rows(sizes)
    head = nn.ArcFace(22, 16, sub_centers=2, sample_rate=0.2, process_group=dist.group.WORLD if plain else None)
    head.load_state_dict({"weight": W})
    if not plain:
        shard_classes(head, world_mesh())
    for k in (3, 22):
        with running_on(backend_name):
            values, ids = head.topk(x[own], k) if plain else fastloss.topk(x[own], head.weight, k)
        torch.testing.assert_close((values.double(), ids), sorted_cosines(x[own], W, k))
    wanted = fastloss.nearest_sub_center(x, W, labels)
    torch.testing.assert_close(tuple(head.nearest_sub_center(x[own], labels[own])), tuple(t[own] for t in wanted))
    for k in (23 if dist.get_rank() else 1, 1 + dist.get_rank()):
        with pytest.raises(ValueError, match=r"k must be at most|bad input|the same arguments"):
            head.topk(x[own], k)


@pytest.mark.parametrize(("backend_name", "plain"), [("torch", True), ("torch", False), ("triton", True)])
def test_sharded(pools, backend_name, plain):
    pools[3].run(a_sharded_head_searches_every_class, backend_name, plain)
