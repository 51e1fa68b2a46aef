"""The drop-ins beside the real pytorch-metric-learning."""

import copy
import inspect
import pickle

import pytest
import pytorch_metric_learning.losses
import pytorch_metric_learning.miners
import torch
from pytorch_metric_learning import reducers, regularizers, trainers
from pytorch_metric_learning.distances import CosineSimilarity, DotProductSimilarity, LpDistance, SNRDistance
from pytorch_metric_learning.utils.distributed import DistributedLossWrapper, DistributedMinerWrapper

from fastloss.dropin import pml
from support.backends import running_on
from support.pair_variants import clustered
from support.small_batch import LABELS, X

REAL = pytorch_metric_learning
SIZES = {"num_classes": 5, "embedding_size": 6}
HEADS = ["ArcFaceLoss", "SubCenterArcFaceLoss", "CosFaceLoss", "SphereFaceLoss", "LargeMarginSoftmaxLoss"]
HEADS += ["NormalizedSoftmaxLoss", "ProxyNCALoss", "ProxyAnchorLoss"]
PAIRS = ["ContrastiveLoss", "TripletMarginLoss", "NPairsLoss", "MultiSimilarityLoss", "CircleLoss"]
PAIRS += ["NTXentLoss", "SupConLoss"]
MEAN, SUM = {"reducer": reducers.MeanReducer()}, {"reducer": reducers.SumReducer()}
SQUARED, COSINE = {"distance": LpDistance(power=2)}, {"distance": CosineSimilarity()}
RAW = {"distance": LpDistance(normalize_embeddings=False)}
DOT = {"distance": DotProductSimilarity(normalize_embeddings=False)}
MINED = [
    *(
        ("TripletMarginLoss", {"margin": 0.3} | MEAN, "TripletMarginMiner", {"type_of_triplets": kind})
        for kind in ("all", "hard", "semihard", "easy")
    ),
    ("TripletMarginLoss", {}, "TripletMarginMiner", {}),
    ("TripletMarginLoss", COSINE | {"smooth_loss": True}, "TripletMarginMiner", COSINE | {"margin": -0.1}),
    ("TripletMarginLoss", SQUARED, "BatchHardMiner", {}),
    ("TripletMarginLoss", RAW | {"smooth_loss": True}, "BatchHardMiner", RAW),
    ("TripletMarginLoss", {}, "MultiSimilarityMiner", {}),
    ("MultiSimilarityLoss", {}, "MultiSimilarityMiner", {}),
    ("CircleLoss", {}, "MultiSimilarityMiner", {"epsilon": 0.3}),
]
FUSED = [
    *((name, {}) for name in HEADS + PAIRS),
    ("ArcFaceLoss", {"margin": 80, "scale": 8} | SUM),
    ("ArcFaceLoss", {"margin": -60}),
    ("SubCenterArcFaceLoss", {"sub_centers": 2}),
    ("CosFaceLoss", {"margin": 0.1, "scale": 30}),
    ("SphereFaceLoss", {"margin": 3, "scale": 2.5}),
    ("LargeMarginSoftmaxLoss", {"margin": 2.7, "scale": 0.5}),
    ("NormalizedSoftmaxLoss", {"temperature": 0.5} | COSINE),
    ("ProxyNCALoss", {"softmax_scale": 4} | COSINE),
    ("ProxyAnchorLoss", {"alpha": 8, "margin": 0.3}),
    ("ContrastiveLoss", {"pos_margin": 0.9, "neg_margin": 1.3} | MEAN),
    ("ContrastiveLoss", {"pos_margin": 0.8, "neg_margin": 0.1} | COSINE),
    ("ContrastiveLoss", {"neg_margin": 2} | RAW | SUM),
    ("ContrastiveLoss", {"pos_margin": 0.5} | SQUARED),
    ("TripletMarginLoss", {"margin": 0.4} | COSINE | MEAN),
    ("TripletMarginLoss", {"smooth_loss": True} | RAW),
    ("NPairsLoss", DOT | SUM),
    ("MultiSimilarityLoss", {"alpha": 1, "beta": 10, "base": 0.2} | SUM),
    ("CircleLoss", {"m": 0.25, "gamma": 256}),
    ("NTXentLoss", {"temperature": 0.5} | DOT | SUM),
    ("SupConLoss", {"temperature": 0.5} | DOT | MEAN),
    ("SupConLoss", SUM),
]
NOT_FUSED = [
    ("ArcFaceLoss", {"weight_regularizer": regularizers.RegularFaceRegularizer()}),
    ("ArcFaceLoss", {"collect_stats": True}),
    ("ArcFaceLoss", {"margin": 200}),
    ("CosFaceLoss", {"reducer": reducers.ClassWeightedReducer(torch.arange(5.0))}),
    ("CosFaceLoss", {}, "MultiSimilarityMiner", {}),
    ("ProxyNCALoss", RAW),
    ("ProxyAnchorLoss", MEAN),
    ("ContrastiveLoss", {"distance": SNRDistance()}),
    ("ContrastiveLoss", {"embedding_regularizer": regularizers.LpRegularizer()}),
    ("ContrastiveLoss", {}, "BatchHardMiner", {}),
    ("TripletMarginLoss", {"swap": True}),
    ("TripletMarginLoss", {"distance": LpDistance(p=1)}),
    ("TripletMarginLoss", {"reducer": reducers.ThresholdReducer(low=0.1)}),
    ("TripletMarginLoss", SQUARED, "TripletMarginMiner", {}),
    ("TripletMarginLoss", {"margin": 0.3}, "MultiSimilarityMiner", {}),
    ("TripletMarginLoss", {}, "BatchHardMiner", {"allowed_neg_range": (0.8, 2)}),
    ("TripletMarginLoss", {}, "PairMarginMiner", {}),
    ("CircleLoss", MEAN),
    ("NTXentLoss", SQUARED),
    ("SupConLoss", {}, "MultiSimilarityMiner", {}),
]


def build(library, name, options, miner=None, miner_options=None):
    torch.manual_seed(1)
    loss = getattr(library.losses, name)(**SIZES if name in HEADS else {}, **copy.deepcopy(options))
    return loss, miner and getattr(library.miners, miner)(**copy.deepcopy(miner_options))


def batch(size=13, seed=0):
    torch.manual_seed(seed)
    labels = torch.cat([torch.tensor([4]), torch.randint(4, (size - 1,))])
    return clustered(labels, torch.randn(5, 6)).requires_grad_(), labels


def results(loss, miner, x, labels, *refs):
    value = loss(x, labels, miner and miner(x, labels, *refs), *refs)
    return [t.cpu() for t in (value, *torch.autograd.grad(value, [x, *refs[:1], *loss.parameters()]))]


def assert_same(found, wanted):
    for mine, theirs in zip(found, wanted, strict=True):
        assert (mine - theirs).norm() <= 2e-5 * theirs.norm()


@pytest.mark.parametrize("case", FUSED + MINED, ids=str)
def test_fused_values(backend, case):
    (ours, miner), inputs = build(pml, *case), batch()
    assert_same(results(ours, miner, *(t.to(backend.device) for t in inputs)), results(*build(REAL, *case), *inputs))
    assert ours.path(miner) == ours.last_path == "fused"


@pytest.mark.parametrize(
    "case", [case for case in FUSED + MINED if case[0] in PAIRS and case[0] != "NPairsLoss"], ids=str
)
def test_fused_against_refs(case):
    (ours, miner), (x, labels), (refs, ref_labels) = build(pml, *case), batch(), batch(20, seed=2)
    inputs = x, labels - 100, refs, ref_labels - 100  # -100 is a label like any other
    assert_same(results(ours, miner, *inputs), results(*build(REAL, *case), *inputs))
    assert ours.last_path == "fused"


@pytest.mark.parametrize("case", NOT_FUSED, ids=str)
def test_the_rest_runs_the_original(case):
    ours, miner = build(pml, *case)
    torch.testing.assert_close(results(ours, miner, *batch()), results(*build(REAL, *case), *batch()), rtol=0, atol=0)
    assert ours.path(miner) == ours.last_path != "fused"


@pytest.mark.parametrize("case", [(name, {}) for name in HEADS + PAIRS] + MINED[-3:], ids=str)
def test_training_follows_the_same_curve(case):
    curves = []
    for library in (pml, REAL):
        (loss, miner), network, curve = build(library, *case), torch.nn.Linear(6, 6), []
        optimizer = torch.optim.SGD([*network.parameters(), *loss.parameters()], 0.002, 0.9)
        for step in range(8):
            inputs, labels = batch(seed=step)
            x = network(inputs)
            curve.append(loss(x, labels, miner and miner(x, labels)))
            optimizer.zero_grad()
            curve[-1].backward()
            optimizer.step()
        curves.append((torch.stack(curve), loss.state_dict()))
    torch.testing.assert_close(*curves, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", HEADS + PAIRS)
def test_arguments_and_attributes_are_the_originals(name):
    ours, theirs = (build(library, name, {})[0] for library in (pml, REAL))
    assert isinstance(ours, type(theirs))
    assert type(ours).__name__ == name
    signatures = [inspect.signature(type(loss)).parameters.values() for loss in (ours, theirs)]
    assert [(p.name, p.default) for p in signatures[0]] == [(p.name, p.default) for p in signatures[1]]
    for loss in (ours, theirs):
        loss(*batch())
    numbers = {key: value for key, value in vars(theirs).items() if isinstance(value, (int, float))}
    assert {key: getattr(ours, key) for key in numbers} == numbers
    assert pickle.loads(pickle.dumps(ours))(*batch()) == ours(*batch())


@pytest.mark.parametrize(
    "case", [*((name, {}) for name in PAIRS if name != "NPairsLoss"), *MINED[4:], NOT_FUSED[9]], ids=str
)
@pytest.mark.parametrize("masked", [False, True])
def test_cross_batch_memory(case, masked):
    built = [(library, *build(library, *case)) for library in (pml, REAL)]
    ours, theirs = (library.losses.CrossBatchMemory(loss, 6, 40, miner) for library, loss, miner in built)
    for step in range(3):
        x, labels = batch(17, step)
        x.data[0], labels[0] = x.data[1] + 0.1, 10 + step  # near a negative, with no positive but its own copy
        losses = [
            memory(x, labels, enqueue_mask=torch.arange(17) % 2 == 1 if masked else None) for memory in (ours, theirs)
        ]
        for found, wanted in zip(*((loss, *torch.autograd.grad(loss, x)) for loss in losses), strict=True):
            torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    assert (ours.path() == "fused") == (ours.loss.last_path == "fused") == (case not in NOT_FUSED)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 1, 2, 3], [0, 0, 1, 1]], ids=str)
@pytest.mark.parametrize("name", ["NTXentLoss", "SupConLoss"])
def test_batches_that_lack_a_kind_of_pair_and_two_views(name, labels):
    inputs, found = (batch(4)[0], torch.tensor(labels)), []
    for library in (pml, REAL):
        loss = build(library, name, {})[0]
        found.append([*results(loss, None, *inputs), library.losses.SelfSupervisedLoss(loss)(inputs[0], inputs[0] + 1)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_cross_batch_memory_in_the_kernels():
    x, labels = batch(6)
    x.data[0] = x.data[1] + 0.1
    found = []
    with running_on("triton") as backend:
        for library in (pml, REAL):
            loss, miner = build(library, *MINED[-2])
            found.append(library.losses.CrossBatchMemory(loss, 6, 8, miner)(x.to(backend.device), labels))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", ["TripletMarginMiner", "BatchHardMiner", "MultiSimilarityMiner"])
def test_a_miners_result_holds_real_indices(name):
    ours, theirs = (getattr(library.miners, name)() for library in (pml, REAL))
    x, labels = batch()
    wanted, count = theirs(x, labels), "num_neg_pairs" if "Multi" in name else "num_triplets"
    assert torch.equal(torch.cat(ours(x, labels)), torch.cat(wanted))
    for loss in (REAL.losses.NTXentLoss(), REAL.losses.TripletMarginLoss(), REAL.losses.CosFaceLoss(5, 6)):
        assert loss(x, labels, ours(x, labels)) == loss(x, labels, wanted)
    found = ours(x, labels)
    assert isinstance(found, tuple)
    assert getattr(ours, count) == getattr(theirs, count)
    found = ours(x, labels)
    with torch.no_grad():
        x.normal_()
    ours.margin = ours.epsilon = 5.0
    torch.testing.assert_close([*found], [*wanted])
    torch.testing.assert_close(pickle.loads(pickle.dumps(found)), wanted)


def test_indices_mined_elsewhere_are_used_as_they_are():
    (x, labels), other = batch(), batch(seed=5)[0]
    (ours, miner), (theirs, real_miner) = (build(library, *MINED[4]) for library in (pml, REAL))
    assert ours(x, labels, miner(other, labels)) == theirs(x, labels, real_miner(other, labels))
    assert ours(x, indices_tuple=miner(x, labels)) == theirs(x, indices_tuple=real_miner(x, labels))
    assert ours(x, labels.float()) == theirs(x, labels.float())
    ours(x, labels, miner(x.detach(), labels))
    assert ours.last_path == "fused"


def test_a_subclass_keeps_its_methods():
    class Doubled(pml.losses.CosFaceLoss):
        def scale_logits(self, logits, *_):
            return 2 * logits

    loss, plain = Doubled(5, 6), pml.losses.CosFaceLoss(5, 6, scale=2)
    plain.load_state_dict(loss.state_dict())
    torch.testing.assert_close(loss(*batch()), plain(*batch()))
    assert "scale_logits" in loss.last_path


def test_that_librarys_faults_are_mended():
    head, x = pml.losses.ArcFaceLoss(2, 2), torch.tensor([[1.0, 0.0]], requires_grad=True)
    head.W.data = torch.eye(2)
    assert torch.autograd.grad(head(x, torch.tensor([0])), x)[0].isfinite().all()
    head(x.half(), torch.tensor([0]))
    assert head.W.dtype == torch.float32
    nca = pml.losses.ProxyNCALoss(2, 2, softmax_scale=32)
    nca.proxies.data = torch.tensor([[1.0, 0], [-1, 0]])
    assert nca(torch.tensor([[-1.0, 0], [1, 0]]), torch.tensor([0, 0])).item() == pytest.approx(64)
    x, labels = torch.tensor([[1, 0], [0.8, 0.6], [0.6, 0.8]]), torch.tensor([0, 0, 1])
    loss, miner = build(pml, *MINED[-2])
    assert loss(x, labels, miner(x, labels)).item() == pytest.approx(0.226248, abs=1e-6)
    for loss in (pml.losses.ContrastiveLoss(), pml.losses.ContrastiveLoss(distance=LpDistance(p=1))):
        assert loss(x, labels, None, x + 1, labels) == loss(x, labels, None, x + 1, labels.clone())


@pytest.mark.parametrize(
    "case",
    [(name, {}) for name in ("ArcFaceLoss", "ProxyAnchorLoss", "ContrastiveLoss", "NPairsLoss", "SupConLoss")]
    + MINED[-5::3],
    ids=str,
)
def test_compile(case):
    torch.compiler.reset()
    (loss, miner), (x, labels) = build(pml, *case), batch()
    compiled = torch.compile(
        lambda x, y: loss(x, y, None if miner is None else miner(x, y)), fullgraph=True, backend="aot_eager"
    )
    value = compiled(x, labels)
    assert_same((value, *torch.autograd.grad(value, [x, *loss.parameters()])), results(loss, miner, x, labels))


@pytest.mark.filterwarnings("ignore:DistributedLossWrapper")
def test_that_librarys_wrappers_and_trainer_accept_them():
    (loss, miner), (x, labels) = build(pml, *MINED[-2]), batch()
    wanted = loss(x, labels, miner(x, labels))
    assert pml.losses.MultipleLosses([loss], [miner])(x, labels) == wanted
    assert DistributedLossWrapper(loss)(x, labels, DistributedMinerWrapper(miner).miner(x, labels)) == wanted
    assert pml.losses.SelfSupervisedLoss(loss)(x, x + 1) > 0
    trunk = torch.nn.Linear(6, 6)
    before, data = trunk.weight.detach().clone(), torch.utils.data.TensorDataset(x.detach(), labels)
    optimizers = {"trunk_optimizer": torch.optim.SGD(trunk.parameters(), 0.1)}
    options = {"mining_funcs": {"tuple_miner": miner}, "dataloader_num_workers": 0, "data_device": torch.device("cpu")}
    trainers.MetricLossOnly({"trunk": trunk}, optimizers, 13, {"metric_loss": loss}, data, **options).train()
    assert loss.last_path == "fused"
    assert not torch.equal(trunk.weight, before)


def test_the_other_modules_are_the_librarys_own():
    assert pml.reducers is reducers
    assert not hasattr(pml, "nothing")


def test_a_memory_names_its_last_path():
    memory = pml.losses.CrossBatchMemory(pml.losses.MultiSimilarityLoss(), 4, memory_size=20)
    memory(torch.randn(6, 4), torch.arange(6) % 2)
    assert memory.last_path == "fused"


@pytest.mark.parametrize("name", HEADS)
def test_weights_widen_and_never_narrow(name):
    loss, x = getattr(pml.losses, name)(**SIZES), torch.randn(4, 6)
    (weight,) = loss.parameters()
    for given, kept in (
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float64),
        (torch.float32, torch.float64),
    ):
        loss(x.to(given), torch.arange(4))
        assert weight.dtype == kept
        assert torch.equal(loss.get_logits(x.to(given)), loss.get_logits(x.to(given).to(kept)))


@pytest.mark.parametrize("name", HEADS)
def test_in_float64_the_weights_and_logits_are_the_originals(name):
    (x, labels), found = batch(), []
    for library in (pml, REAL):
        loss = build(library, name, {})[0]
        found.append((loss(x.double(), labels), loss.get_logits(x.double()), *loss.parameters()))
    torch.testing.assert_close(*found)


def test_swap_measures_between_refs():
    x, labels = torch.tensor(X, dtype=torch.float64), torch.tensor(LABELS)
    loss = pml.losses.TripletMarginLoss(margin=0.3, swap=True)
    assert loss(x, labels, ref_emb=x.flip(1), ref_labels=labels.clone()).item() == pytest.approx(0.615519, abs=1e-6)

    memory, unit = pml.losses.CrossBatchMemory(loss, 3, 20), torch.nn.functional.normalize
    memory(x.flip(1), labels)
    refs, same = unit(torch.cat([x.flip(1), x])), labels[:, None] == labels.repeat(2)
    a, p, n = ((same & (torch.arange(12) != torch.arange(6, 12)[:, None]))[:, :, None] & ~same[:, None]).nonzero().T
    d = torch.cdist(refs, refs)
    terms = (d[a + 6, p] - torch.minimum(d[a + 6, n], d[p, n]) + 0.3).relu()
    torch.testing.assert_close(memory(x, labels), terms[terms > 0].mean())
