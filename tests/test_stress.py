"""Long runs, threads, shared weights, copies and sizes past the limits."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastloss
from fastloss import nn
from support import pair_reference, reference
from support.compare import assert_matches, differentiate

MODULES = [
    lambda: nn.ArcFace(30, 8, margin=0.3, sample_rate=0.5, sub_centers=2),
    lambda: nn.SphereFace(30, 8, blend_start=100.0),
    lambda: nn.Softmax(30, 8, bias=True),
    lambda: nn.Center(30, 8, alpha=0.5),
    lambda: nn.ProxyAnchor(30, 8, alpha=8.0),
    lambda: nn.Triplet(margin=0.4),
    lambda: nn.MemoryBank(nn.MultiSimilarity(), 20),
]


def batch(size=9, features=8):
    return torch.randn(size, features, requires_grad=True), torch.arange(size) % 3


@pytest.mark.parametrize("build", MODULES)
def test_copies_behave_alike(build):
    module, (x, labels) = build(), batch()
    module(x, labels)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), copy.deepcopy(module).double().float()]
    wanted = module(x, labels)
    assert all(other(x, labels) == wanted for other in copies)
    assert copies[0].double()(x.double(), labels).dtype == torch.float64


def test_a_copy_has_its_own_options():
    head, (x, labels) = nn.ArcFace(30, 8), batch()
    wanted = head(x, labels)
    copy.deepcopy(head).margin = 0.1
    assert head(x, labels) == wanted


def live_tensors():
    gc.collect()
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


@pytest.mark.exhaustive
def test_a_thousand_steps_leak_nothing():
    modules, counts = [nn.ArcFace(30, 8, sample_rate=0.5), nn.MemoryBank(nn.Triplet(), 64)], []
    for step in range(1000):
        modules[0].margin = modules[1].loss.margin = 0.1 + step / 2000
        sum(module(*batch(1 + step % 37)) for module in modules).backward()
        if step in (10, 999):
            counts.append(live_tensors())
    assert counts[1] <= counts[0]


def test_a_large_gradient_can_have_its_storage_freed():
    """As FSDP and offloading optimizers do."""
    (x, labels), W = batch(4, 256), torch.randn(5000, 256, requires_grad=True)
    fastloss.cosface(x, W, labels).backward()
    W.grad.untyped_storage().resize_(0)
    assert W.grad.untyped_storage().nbytes() == 0


def test_two_threads():
    W = torch.randn(5000, 256, requires_grad=True)
    jobs = [(fastloss.arcface, {"W": W}), (fastloss.triplet, {}), (fastloss.cosface, {"W": W})] * 4
    jobs = [(loss, dict(zip(("x", "labels"), batch(40, 256), strict=True)) | more) for loss, more in jobs]
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda job: differentiate(*job), jobs))
    torch.testing.assert_close(found, [differentiate(*job) for job in jobs])


def test_several_losses_on_one_weight(backend):
    def total(heads, proxies):
        return lambda x, W, labels: (
            heads.arcface(x, W, labels) + heads.center(x, W, labels) + proxies.proxy_anchor(x, W, labels)
        )

    arguments = dict(zip(("x", "labels"), batch(), strict=True)) | {"W": torch.randn(30, 8, requires_grad=True)}
    assert_matches(backend, "", arguments, dense=total(reference, pair_reference), fused=total(fastloss, fastloss))


def test_sizes_past_the_limits_are_refused_at_once():
    huge, x = torch.ones(1, 2).expand(2**30 + 1, 2), torch.ones(1, 2)
    for call in (lambda: fastloss.arcface(x, huge, [0]), lambda: fastloss.circle(huge, [0])):
        with pytest.raises(ValueError, match="at most 1073741824 rows"):
            call()
    with fastloss.use_backend("triton"), pytest.raises(ValueError, match="up to 4096 features"):
        fastloss.circle(torch.ones(1, 4097), [0])
