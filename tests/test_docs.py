"""The code in the docs, against dense versions written from each source's description."""

import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses

import fastloss
from support import pair_reference, reference
from support.compare import assert_matches, differentiate

ROOT = Path(__file__).parent.parent


def run_page(page, folder, blocks=slice(None), **given):
    """From a file, so that a failure shows its line."""
    path = folder / "page.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[blocks]))
    scope = dict(given)
    exec(compile(path.read_text(), path, "exec"), scope)
    return scope


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    return run_page("docs/recipes.md", tmp_path_factory.mktemp("recipes"))


@pytest.fixture(scope="module")
def new_losses(tmp_path_factory):
    return run_page("docs/extending.md", tmp_path_factory.mktemp("extending"))


def test_readme(tmp_path):
    scope = run_page("README.md", tmp_path)
    assert scope["loss"] > 0
    assert scope["head"].weight.grad is None
    assert scope["optimizer"].state[scope["head"].weight]["momentum_buffer"].norm() > 0


def test_first_examples_of_other_pages(tmp_path, capsys):
    given = {"x": torch.randn(12, 8, requires_grad=True), "labels": torch.arange(12) % 3, "fastloss": fastloss}
    assert run_page("docs/pairs.md", tmp_path, torch=torch, **given)["loss"] > 0
    batch = {"x": torch.randn(12, 512), "labels": given["labels"]}
    assert run_page("docs/optimizers.md", tmp_path, **given | batch)["optimizer"].state
    run_page("docs/dropin.md", tmp_path, slice(2), **given)
    assert capsys.readouterr().out == "fused fused\n"


def test_evaluation(tmp_path):
    scope = run_page("docs/evaluation.md", tmp_path)
    assert scope["top5_accuracy"] > 0.99
    assert 0 < scope["clean"].sum() < len(scope["x"])
    assert scope["result"].eer == 0


def test_changing_classes(tmp_path):
    assert (
        run_page("docs/classification.md", tmp_path, slice(1), torch=torch, fastloss=fastloss)["head"].num_classes == 3
    )


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def head(target, scale=64.0, others=lambda c: c):
    """Cross-entropy with target(cosine, angle, x) as the target's value."""

    def loss(x, W, labels, **_):
        c = reference.cosines(x, W)
        own = reference.own(c, labels.flatten())
        logits = others(c).scatter(1, labels.view(-1, 1), target(own, own.acos(), x)[:, None])
        return F.cross_entropy(logits * (x.norm(dim=1, keepdim=True) if scale is None else scale), labels.flatten())

    return loss


def through(value, c):
    return value.detach() + c - c.detach()


def added(margin, drop):
    return lambda c, angle, x: torch.where(angle + margin > math.pi, c - drop, (angle + margin).cos())


def adaface(c, angle, x, std):
    z = ((x.norm(dim=1).detach().clamp(max=100) - 50) / (std + 1e-3) * 0.333).clamp(-1, 1)
    return (angle - 0.4 * z).clamp(0, math.pi).cos() - 0.4 * (1 + z)


def magface(x, W, labels):
    size = x.norm(dim=1).clamp(10, 110)
    margined = head(lambda c, angle, _: torch.where(c > 0, (angle + 0.415 + 0.0035 * size).cos(), c))
    return margined(x, W, labels) + 35 * (1 / size + size / 12100).mean()


def wespeaker(x, W, labels):
    def others(c):
        hard = (c - 2 * F.one_hot(labels)).topk(5).indices
        return c.scatter(1, hard, (c.gather(1, hard).acos() - 0.045).cos())

    return head(added(0.15, 1 - math.cos(0.15)), 32, others)(x, W, labels)


HEADS = [
    ("insightface_arcface", {}, head(lambda c, angle, x: through((angle + 0.5).cos(), c))),
    ("insightface_cosface", {"threshold": 0.4}, head(lambda c, angle, x: c - 0.4, others=lambda c: c * (c <= 0.4))),
    ("arcface_pytorch", {}, head(added(0.5, 0.5 * math.sin(0.5)), 30)),
    (
        "arcface_pytorch",
        {"easy_margin": True},
        head(lambda c, angle, x: torch.where(c > 0, (angle + 0.5).cos(), c), 30),
    ),
    ("opensphere_arcface", {}, head(lambda c, angle, x: through((angle + 0.5).clamp(max=math.pi).cos(), c))),
    ("sphereface_caffe", {"step": 825}, head(lambda c, angle, x: (10 * c + reference.unfolded(4 * angle)) / 11, None)),
    *(("adaface", {"mean": 50.0, "std": std}, head(partial(adaface, std=std))) for std in (8.0, 30.0)),
    ("magface", {}, magface),
    ("elasticface", {}, head(lambda c, angle, x: (angle + 0.5 + 0.0125 * torch.randn(len(x))).cos())),
    ("speechbrain", {}, head(added(0.2, 0.2 * math.sin(0.2)), 30)),
    ("wespeaker", {"margin": 0.15}, wespeaker),
]


def faces(*sub_centers):
    W, labels = torch.randn(9, *sub_centers, 6).double(), torch.arange(30) % 9
    x = torch.randn(30, 6) + torch.linspace(-20, 20, 30)[:, None] * (W if W.dim() == 2 else W[:, 0])[labels]
    return {"x": (2 * x).requires_grad_(), "W": W.requires_grad_(), "labels": labels}


@pytest.mark.parametrize(("name", "options", "dense"), HEADS, ids=[case[0] for case in HEADS])
def test_head_recipe(recipes, name, options, dense):
    def recipe(x, W, labels):
        return recipes[name](x, W.T if name in ("adaface", "magface", "elasticface") else W, labels, **options)

    arguments, found = faces(3) if name == "wespeaker" else faces(), []
    for function in (recipe, dense):
        torch.manual_seed(1)
        found.append(differentiate(function, arguments))
    torch.testing.assert_close(*found)


def test_mixup_recipe(recipes):
    (x, _, labels), head, share = faces().values(), fastloss.nn.Softmax(9, 6).double(), torch.rand(30).double()
    soft_labels = torch.lerp(F.one_hot(labels.roll(1)).double(), F.one_hot(labels).double(), share[:, None])
    values = recipes["mixed"](head, x, labels, labels.roll(1), share), F.cross_entropy(x @ head.weight.T, soft_labels)
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, [x, head.weight])) for value in values))


def test_no_recipe_builds_the_matrix():
    assert not re.findall(r"logits\(|fastloss\.similarity| @ ", (ROOT / "docs/recipes.md").read_text())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sentence_transformers_batch_all", {"margin": 5.0, "mining": "all", "reduction": "mean_active"}),
        ("sentence_transformers_semi_hard", {"margin": 5.0, "mining": "nearest_semihard"}),
        ("batch_hard", {"margin": 5.0, "mining": "batch_hard"}),
        ("batch_hard_soft_margin", {"margin": 0.0, "mining": "batch_hard", "soft": True}),
    ],
)
def test_triplet_recipe(recipes, name, options):
    arguments = {key: value for key, value in faces().items() if key != "W"}
    wanted = differentiate(pair_reference.triplet, arguments | options | {"distance": "euclidean", "normalize": False})
    torch.testing.assert_close(differentiate(recipes[name], arguments), wanted)


def test_native_calls_for_pytorch_metric_learning(recipes):
    x, _, labels = faces().values()
    for name, native in recipes["PML"].items():
        on_pairs = name in ("TripletMarginLoss", "MultiSimilarityLoss", "CircleLoss")
        theirs = getattr(losses, name)(*() if on_pairs else (9, 6)).double()
        values = native(x, *theirs.parameters(), labels), theirs(x, labels)
        torch.testing.assert_close(*((value, *torch.autograd.grad(value, x)) for value in values))


def faces_in_float32():
    return {key: value.float() if value.is_floating_point() else value for key, value in faces().items()}


def test_a_new_margin_takes_one_file(backend, new_losses):
    dense = head(lambda c, angle, x: 1 - 2 * (angle + 0.4) / math.pi)
    assert_matches(backend, "", faces_in_float32(), dense=dense, fused=new_losses["linear_face"])


def test_a_formula_on_the_other_classes_takes_one_file(backend, new_losses):
    def dense(x, W, labels):
        target = reference.own(reference.cosines(x, W), labels)[:, None] - 0.35
        return head(lambda c, *_: c - 0.35, 32, lambda c: torch.where(c > target, 1.2 * c + 0.2, c))(x, W, labels)

    assert_matches(backend, "", faces_in_float32(), dense=dense, fused=new_losses["mv_softmax"])


def test_a_new_pair_loss_takes_one_file(backend, new_losses):
    arguments = {"x": torch.randn(12, 5, requires_grad=True), "labels": torch.arange(12) % 4}
    dense = losses.GeneralizedLiftedStructureLoss()
    assert_matches(backend, "", arguments, dense=lambda x, labels: dense(x, labels), fused=new_losses["lifted"])


def test_siglip_takes_one_file(backend, new_losses):
    def dense(images, texts, scale, bias):
        signs = 2 * torch.eye(len(images)) - 1
        return -F.logsigmoid(signs * (scale * reference.cosines(images, texts) + bias)).sum() / len(images)

    arguments = {"images": torch.randn(12, 5), "texts": torch.randn(12, 5)}
    arguments |= {"scale": torch.tensor(10.0), "bias": torch.tensor(-10.0)}
    arguments = {name: value.requires_grad_() for name, value in arguments.items()}
    assert_matches(backend, "", arguments, dense=dense, fused=new_losses["siglip"])
