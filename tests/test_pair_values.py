"""The pair and proxy losses on both back ends, against the float64 reference."""

import pytest
import torch

import fastloss
from support import compare, pair_reference
from support.backends import backend_fixture, running_on
from support.compare import DTYPES, differentiate, place
from support.pair_variants import MINING, PAIRS, clustered, pair_inputs
from support.variants import Variant

backend = backend_fixture("torch", "torch-gpu", "triton")
CASES = [(name, dtype) for name, variant in PAIRS.items() for dtype in (DTYPES if variant.products else DTYPES[:1])]
EACH_KIND = ["contrastive", "npair", "multi-similarity", "circle", "supcon", *MINING]


def assert_matches(backend, loss, arguments, dtype=torch.float32):
    compare.assert_matches(backend, loss, arguments, dtype, dense=getattr(pair_reference, loss))


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_variant(backend, name, dtype):
    assert_matches(backend, PAIRS[name].loss, pair_inputs(PAIRS[name], dtype), dtype)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("limit", [None, 30_000])
@pytest.mark.parametrize("groups", [3, 20])
def test_float64(name, groups, limit):
    fastloss.set_workspace_limit(limit)
    with running_on("torch") as backend:
        arguments = place(pair_inputs(PAIRS[name], batch=70, groups=groups, refs=90), "cpu", torch.float64)
        assert_matches(backend, PAIRS[name].loss, arguments, torch.float64)


@pytest.mark.parametrize("name", PAIRS)
def test_meta_tensors(name):
    arguments = pair_inputs(PAIRS[name])
    with running_on("torch"):
        assert differentiate(getattr(fastloss, PAIRS[name].loss), place(arguments, "meta"))["value"].is_meta


@pytest.mark.parametrize(
    "name", ["circle", "contrastive", "contrastive-refs", "semihard-euclidean", "batch_hard", "proxy-anchor"]
)
def test_past_the_workspace_limit(backend, name):
    fastloss.set_workspace_limit(1)
    assert_matches(backend, PAIRS[name].loss, pair_inputs(PAIRS[name]))


@pytest.mark.parametrize("name", EACH_KIND)
def test_refs_over_several_tiles(backend, name):
    variant = PAIRS[name]._replace(form="refs self")
    assert_matches(backend, variant.loss, pair_inputs(variant, batch=5, groups=40, refs=600))


@pytest.mark.parametrize(("batch", "features"), [(1, 3), (2, 1), (135, 300)])
@pytest.mark.parametrize("name", ["circle", "contrastive"])
def test_ragged_sizes(backend, name, batch, features):
    arguments = pair_inputs(PAIRS[name], batch=batch, features=features)
    assert_matches(backend, name, arguments)


@pytest.mark.parametrize("name", [*EACH_KIND, "proxy-anchor"])
@pytest.mark.parametrize(("groups", "features"), [(4, 16), (200, 200), (200, 260)])
def test_large_batch_on_the_cpu(name, groups, features):
    variant = PAIRS[name]
    arguments = pair_inputs(variant, batch=800 if groups > 4 else 150, groups=groups, features=features)
    with running_on("torch") as backend:
        assert_matches(backend, variant.loss, place(arguments, "cpu", torch.float64), torch.float64)


@pytest.mark.parametrize("mining", ["batch_hard", "nearest_semihard"])
def test_ties_between_wide_duplicates_on_the_cpu(mining):
    x = torch.randn(7, 256)[torch.randint(7, (300,))].requires_grad_()
    with running_on("torch") as backend:
        assert_matches(backend, "triplet", {"x": x, "labels": torch.arange(300) // 3, "mining": mining})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["contrastive", "circle", "proxy_anchor", "proxy_nca"])
def test_late_in_training(backend, name, dtype):
    centers, labels = torch.randn(4, 128), torch.arange(12) % 4
    centers[1::2] = centers[::2] + centers[1::2]
    arguments = {"x": clustered(labels, centers, 0.02).requires_grad_(), "labels": labels}
    arguments |= {"proxies": centers.requires_grad_()} if "proxy" in name else {}
    assert_matches(backend, name, arguments, dtype)


def tight_clusters(clusters, size, spread, features=128):
    labels = torch.arange(clusters * size) % clusters
    return torch.randn(clusters, features)[labels] + spread * torch.randn(len(labels), features), labels


@pytest.mark.parametrize("limit", [None, 2**20])
@pytest.mark.parametrize("spread", [1e-6, 1e-2])
@pytest.mark.parametrize(("clusters", "size"), [(16, 4), (75, 4), (3, 100)])
@pytest.mark.parametrize("library", ["torch", "torch-gpu"])
def test_near_pairs_unnormalised(library, clusters, size, spread, limit):
    """A product's gradient was off by 5e-2 for 16 clusters of 4 with spread 1e-6."""
    fastloss.set_workspace_limit(limit)
    x, labels = tight_clusters(clusters, size, spread)
    arguments = {"x": x.requires_grad_(), "labels": labels, "normalize": False}
    with running_on(library) as backend:
        compare.assert_matches(backend, "contrastive", arguments, limit=1e-6, dense=pair_reference.contrastive)


@pytest.mark.parametrize("clusters", [16, 75])
@pytest.mark.exhaustive
def test_near_pairs_unnormalised_in_the_kernels(clusters):
    x, labels = tight_clusters(clusters, 4, 1e-6)
    arguments = {"x": x.requires_grad_(), "labels": labels, "normalize": False}
    with running_on("triton") as backend:
        compare.assert_matches(backend, "contrastive", arguments, limit=1e-6, dense=pair_reference.contrastive)


@pytest.mark.parametrize("size", [4, 30])
@pytest.mark.parametrize("form", ["rows", "refs", "frozen refs"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("contrastive", {}), *(("triplet", {"mining": mining, "distance": "euclidean"}) for mining in MINING)],
    ids=str,
)
@pytest.mark.parametrize("library", ["torch", "torch-gpu"])
def test_near_negatives_unnormalised(library, name, options, form, size):
    """Each cluster holds two labels and a repeated row, and one row is padding."""
    x, clusters = tight_clusters(3, size, 1e-4, features=100)
    labels, x[-3:] = 2 * clusters + (torch.arange(len(x)) < len(x) // 2), x[-6:-3]
    labels[4] = -100
    arguments = {"x": x.requires_grad_(), "labels": labels, "normalize": False, "reduction": "none"} | options
    if form != "rows":
        refs = (x.detach() + 1e-4 * torch.randn_like(x))[1:].requires_grad_(form == "refs")
        arguments |= {"refs": refs, "ref_labels": labels[1:]}
    with running_on(library) as backend:
        compare.assert_matches(backend, name, arguments, limit=1e-5, dense=getattr(pair_reference, name))


@pytest.mark.parametrize("library", ["torch", "torch-gpu"])
def test_many_duplicates_are_at_distance_zero(library):
    x, labels = tight_clusters(3, 40, 0.0)
    with running_on(library) as backend:
        found = differentiate(fastloss.contrastive, place({"x": x.requires_grad_(), "labels": labels}, backend.device))
    assert all((value == 0).all() for value in found.values())


@pytest.mark.parametrize("name", ["contrastive-refs", "all-soft"])
def test_a_common_offset_and_an_outlier_cost_no_digits(backend, name):
    arguments = pair_inputs(PAIRS[name])
    for key in arguments.keys() & {"x", "refs"}:
        arguments[key].data += 1000.0
    arguments["labels"][0] = arguments.get("ref_labels", arguments["labels"])[0] = 77
    arguments.get("refs", arguments["x"]).data[0] = 0.0
    assert_matches(backend, PAIRS[name].loss, arguments)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_magnitude_does_not_matter(backend, size, dtype):
    arguments = pair_inputs(PAIRS["circle"], dtype, batch=9)
    arguments["x"].data *= size
    assert_matches(backend, "circle", arguments, dtype)


@pytest.mark.parametrize("mining", MINING)
@pytest.mark.parametrize(("groups", "margin"), [(5, 0.2), (2, 0.3)])
def test_stats(backend, mining, groups, margin):
    arguments = pair_inputs(Variant("triplet", {"mining": mining, "margin": margin}), batch=34, groups=groups)
    gaps = torch.cat(list(pair_reference.mined_gaps(**place(arguments, "cpu", torch.float64))))
    with torch.no_grad():
        _, stats = fastloss.triplet(**place(arguments, backend.device), return_stats=True)
    wanted = [gaps >= margin, (gaps > 0) & (gaps < margin), gaps <= 0]
    assert [int(count) for count in stats] == [int(kind.sum()) for kind in wanted]


@pytest.mark.parametrize("mining", MINING)
@pytest.mark.parametrize("groups", [2, 6])
def test_ties_go_to_the_lower_index(backend, mining, groups):
    """On a small grid many rows repeat and many gaps are exactly 0 or the margin."""
    x, labels = torch.randint(3, (30, 2)).float().requires_grad_(), torch.randint(groups, (30,))
    assert_matches(backend, "triplet", {"x": x, "labels": labels, "mining": mining, "margin": 2.0, "normalize": False})


@pytest.mark.parametrize("name", EACH_KIND)
def test_row_order_and_label_values_change_nothing(backend, name):
    function, arguments = getattr(fastloss, PAIRS[name].loss), pair_inputs(PAIRS[name], batch=11, groups=3)
    order, labels = torch.randperm(11), arguments["labels"]
    moved = {"x": arguments["x"][order], "labels": torch.where(labels < 0, labels, 2**60 - labels)[order]}
    first, second = (differentiate(function, place(a, backend.device)) for a in (arguments, arguments | moved))
    torch.testing.assert_close((first["value"], first["x"][order]), (second["value"], second["x"]))
