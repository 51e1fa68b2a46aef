"""Train a small network with any fastloss loss, measure it on held-out images, and draw its loss curve and ROC."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import fastloss
from fastloss.metrics import Retrieval, Verification

FEATURES = 64
IDENTITIES, IMAGES_EACH = 32, 4  # in a batch


class SoftmaxAndCenter(nn.Module):
    def __init__(self, classes: int, features: int) -> None:
        super().__init__()
        self.softmax, self.center = fastloss.nn.Softmax(classes, features), fastloss.nn.Center(classes, features)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.softmax(x, labels) + 0.01 * self.center(x, labels)


class InfoNCEOnPairs(nn.Module):
    """Each identity's first image is a query, and its second is the key. A third would be a false negative."""

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        earlier = (labels[:, None] == labels).tril(-1).sum(1)
        seconds = (earlier == 1).nonzero()[:, 0]  # a batch keeps each identity's images together
        return fastloss.infonce(x[seconds - 1], x[seconds], symmetric=True)


WITH_WEIGHTS = {
    "softmax": fastloss.nn.Softmax,
    "lsoftmax": fastloss.nn.LSoftmax,
    "sphereface": fastloss.nn.SphereFace,
    "center": SoftmaxAndCenter,
    "cosface": fastloss.nn.CosFace,
    "arcface": fastloss.nn.ArcFace,
    "inter_top_k": partial(fastloss.nn.ArcFace, hard_k=5, hard_margin=0.06),
    "curricularface": fastloss.nn.CurricularFace,
    "circle_softmax": fastloss.nn.CircleSoftmax,
    "sphereface2": fastloss.nn.SphereFace2,
    "proxy_nca": fastloss.nn.ProxyNCA,
    "proxy_anchor": fastloss.nn.ProxyAnchor,
}
ON_PAIRS = {
    "contrastive": fastloss.nn.Contrastive,
    "triplet": fastloss.nn.Triplet,
    "npair": fastloss.nn.NPair,
    "multi_similarity": fastloss.nn.MultiSimilarity,
    "circle": fastloss.nn.Circle,
    "supcon": fastloss.nn.SupCon,
    "infonce": InfoNCEOnPairs,
}
LOSSES = [*WITH_WEIGHTS, *ON_PAIRS]


def make_loss(name: str, classes: int) -> nn.Module:
    return WITH_WEIGHTS[name](classes, FEATURES) if name in WITH_WEIGHTS else ON_PAIRS[name]()


def make_network(features: int = FEATURES) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    trunk = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return nn.Sequential(trunk, nn.Flatten(), nn.LazyLinear(features), nn.BatchNorm1d(features))


def as_tensor(image: Image.Image) -> Tensor:
    """[1, 28, 28], with dark as 1."""
    return 1 - torch.from_numpy(np.array(image.convert("L").resize((28, 28), Image.Resampling.LANCZOS)))[None] / 255


def read_images(folder: Path | None) -> tuple[Tensor, Tensor]:
    if folder is None:
        digits = load_digits()
        return torch.tensor(digits.images / 16, dtype=torch.float32)[:, None], torch.tensor(digits.target)
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in Image.registered_extensions())
    identities = {parent: label for label, parent in enumerate(sorted({path.parent for path in paths}))}
    if len(identities) < 2 or len(paths) <= len(identities):
        raise SystemExit(f"{folder} must hold two or more folders of images, one for each identity")
    return torch.stack([as_tensor(Image.open(path)) for path in paths]), torch.tensor(
        [identities[p.parent] for p in paths]
    )


def batches(labels: Tensor) -> Iterator[Tensor]:
    """Several images of each of several identities, as the pair losses need."""
    groups = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    each = IDENTITIES * IMAGES_EACH // min(len(groups), IDENTITIES)
    while True:
        chosen = (groups[place] for place in torch.randperm(len(groups))[:IDENTITIES])
        yield torch.cat([group[torch.randperm(len(group))[:each]] for group in chosen])


def fit(
    network: nn.Module,
    loss: nn.Module,
    images: Tensor,
    labels: Tensor,
    steps: int,
    make_optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
) -> Iterator[float]:
    """Yields each step's loss."""
    network(images[:2])  # sizes the lazy layer
    optimizer = make_optimizer([*network.parameters(), *loss.parameters()], 3e-3)
    for _, rows in zip(range(steps), batches(labels.cpu()), strict=False):
        value = loss(network(images[rows]), labels[rows])
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        yield value.item()
    network.eval()


def evaluate(embeddings: Tensor, labels: Tensor, held_out: Tensor) -> tuple[Retrieval, Verification]:
    """Held-out images search the training images, and are verified against each other or, if too few, against all."""
    retrieval = fastloss.metrics.retrieval(
        embeddings[held_out], labels[held_out], embeddings[~held_out], labels[~held_out]
    )
    verified = held_out if labels[held_out].bincount().max() > 1 and len(labels[held_out].unique()) > 1 else slice(None)
    sizes = labels[verified].bincount()
    impostors = int(sizes.sum() ** 2 - sizes.square().sum()) // 2
    rates = [rate for rate in (10 ** (-quarter / 4) for quarter in range(1, 25)) if rate >= 1 / impostors]
    return retrieval, fastloss.metrics.verification(embeddings[verified], labels[verified], far=rates)


def draw(curve: list[float], verification: Verification, title: str, path: Path) -> None:
    figure = Figure((9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(curve)
    left.set(xlabel="step", ylabel="loss", title=title)
    right.semilogx(list(verification.tar), list(verification.tar.values()), "o-", markersize=3)
    right.set(xlabel="false accept rate", ylabel="true accept rate", title=f"ROC; EER {verification.eer:.2%}")
    right.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loss", choices=LOSSES, default="arcface")
    parser.add_argument("--images", type=Path, metavar="DIR", help="one folder an identity; by default, digits")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--picture", type=Path, default=Path("out/train.png"))
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = (tensor.to(device) for tensor in read_images(options.images))
    held_out = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        held_out[(labels == label).nonzero()[1::5]] = True
    network, loss = make_network().to(device), make_loss(options.loss, len(labels.unique())).to(device)
    training = fit(network, loss, images[~held_out], labels[~held_out], options.steps)
    curve = list(tqdm(training, options.loss, options.steps))

    with torch.no_grad():
        embeddings = torch.cat([network(part) for part in images.split(512)])
    retrieval, verification = evaluate(embeddings, labels, held_out)
    draw(curve, verification, options.loss, options.picture)
    if hasattr(loss, "topk"):
        predicted = loss.topk(embeddings[held_out], 1).indices[:, 0]
        print(f"held-out accuracy, by the nearest class: {(predicted == labels[held_out]).float().mean():.1%}")
    print(
        f"Recall@1 {retrieval.recall[1]:.1%}, R-precision {retrieval.r_precision:.1%}, MAP@R {retrieval.map_at_r:.1%}"
    )
    tars = [f"TAR {verification.tar[far]:.1%} at FAR {far:g}" for far in (1e-2, 1e-4) if far in verification.tar]
    print(", ".join([*tars, f"EER {verification.eer:.2%}"]), f"picture: {options.picture}", sep="\n")
    return retrieval.recall[1]


if __name__ == "__main__":
    main()
