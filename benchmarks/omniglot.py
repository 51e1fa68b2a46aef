"""One-shot error on Omniglot after training with each loss: python -m benchmarks.omniglot DIR

DIR holds images_background_small1.zip and all_runs.zip, from Lake, Salakhutdinov and Tenenbaum (2015).
"""

import argparse
from pathlib import Path
from zipfile import ZipFile

import torch
from PIL import Image
from torch import Tensor

import fastloss
from benchmarks.run import RESULTS, save, setting
from examples import train


def training_set(folder: Path) -> tuple[Tensor, Tensor]:
    """Each quarter turn of a character is a class of its own."""
    with ZipFile(folder / "images_background_small1.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".png"))
        images = torch.stack([train.as_tensor(Image.open(archive.open(name))) for name in names])
    characters = sorted({name.rpartition("/")[0] for name in names})
    labels = torch.tensor([characters.index(name.rpartition("/")[0]) for name in names])
    turned = [(images.rot90(turns, (2, 3)), labels + turns * len(characters)) for turns in range(4)]
    return torch.cat([part for part, _ in turned]), torch.cat([part for _, part in turned])


@torch.no_grad()
def one_shot_error(network: torch.nn.Module, folder: Path) -> float:
    wrong = []
    with ZipFile(folder / "all_runs.zip") as archive:
        for key in (name for name in archive.namelist() if name.endswith("class_labels.txt")):
            names = archive.read(key).decode().split()  # a test image, its match, and so on
            embedded = network(torch.stack([train.as_tensor(Image.open(archive.open(name))) for name in names]))
            wrong.append(fastloss.similarity(embedded[::2], embedded[1::2]).argmax(1) != torch.arange(len(names) // 2))
    return torch.cat(wrong).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder, rows = parser.parse_args().folder, []
    images, labels = training_set(folder)
    for name in train.LOSSES:
        torch.manual_seed(0)
        network, steps = train.make_network(), 900 if name == "proxy_anchor" else 300
        list(train.fit(network, train.make_loss(name, int(labels.max()) + 1), images, labels, steps))
        rows.append({"loss": name, "steps": steps, "error": round(one_shot_error(network, folder), 4)})
        print(rows[-1], flush=True)
    save(RESULTS / "training.json", "omniglot", setting(torch.device("cpu")) | {"rows": rows})


if __name__ == "__main__":
    main()
