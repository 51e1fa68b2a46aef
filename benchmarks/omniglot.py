"""One-shot error on Omniglot after training with each loss: python -m benchmarks.omniglot DIR

DIR holds images_background_small1.zip and all_runs.zip, from Lake, Salakhutdinov and Tenenbaum (2015).
With --backend, ArcFace alone trains. Triton's kernels run on a GPU, or else as compiled sm_90 code in the emulator.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import fastloss
from benchmarks.contenders import DTYPES
from benchmarks.run import RESULTS, save, setting
from examples import train

_FEATURES = 512  # of ArcFace alone: the least at which each dtype takes its own kernels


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
    network, wrong = network.cpu(), []
    with ZipFile(folder / "all_runs.zip") as archive:
        for key in (name for name in archive.namelist() if name.endswith("class_labels.txt")):
            names = archive.read(key).decode().split()  # a test image, its match, and so on
            embedded = network(torch.stack([train.as_tensor(Image.open(archive.open(name))) for name in names]))
            nearest = fastloss.topk(embedded[::2], embedded[1::2], 1).indices[:, 0]
            wrong.append(nearest != torch.arange(len(nearest)))
    return torch.cat(wrong).float().mean().item()


def with_each_loss(folder: Path, names: list[str]) -> Iterator[dict]:
    images, labels = training_set(folder)
    for name in names:
        torch.manual_seed(0)
        network, steps = train.make_network(), 900 if name == "proxy_anchor" else 300
        list(train.fit(network, train.make_loss(name, int(labels.max()) + 1), images, labels, steps))
        yield {"loss": name, "steps": steps, "error": round(one_shot_error(network, folder), 4)}


@contextmanager
def _running_on(backend: str, device: torch.device) -> Iterator[str]:
    """Yields what runs the loss."""
    with fastloss.use_backend(backend):
        if backend == "torch" or device.type == "cuda":
            yield torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
            return
        sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
        from support.ptxsim import emulated

        with emulated(90, find_races=False) as log:
            yield "sm_90 code in the emulator"
        if not log.total("half_flops"):
            raise RuntimeError("no compiled product ran; is TRITON_INTERPRET set?")


def with_arcface(folder: Path, *, backend: str, dtype: str, fuse: bool, steps: int) -> dict:
    """Only the loss is under autocast."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels = (tensor.to(device) for tensor in training_set(folder))
    torch.manual_seed(0)
    network = train.make_network(_FEATURES).to(device)
    head = fastloss.nn.ArcFace(int(labels.max()) + 1, _FEATURES, device=device)
    head.forward = torch.autocast(device.type, DTYPES[dtype], dtype != "fp32")(head.forward)
    fused_adam = partial(fastloss.optim.SparseAdamW, weight_decay=0.0, fuse=[head.weight])
    with _running_on(backend, device) as ran_on:
        losses = train.fit(network, head, images, labels, steps, fused_adam if fuse else torch.optim.Adam)
        curve = list(tqdm(losses, "arcface", steps))
    return {
        "loss": "arcface",
        "run": {"backend": backend, "dtype": dtype, "fuse": fuse},
        "ran_on": ran_on,
        "first_and_last_loss": [round(curve[0], 2), round(curve[-1], 2)],
        "error": round(one_shot_error(network, folder), 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--losses", nargs="+", choices=train.LOSSES, default=train.LOSSES, help="the rest are kept")
    parser.add_argument("--backend", choices=("torch", "triton"))
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="with --backend: of autocast")
    parser.add_argument("--fuse", action="store_true", help="with --backend: fuse the optimizer into the head")
    parser.add_argument("--steps", type=int, help="with --backend: try this many, and save nothing")
    options, path = parser.parse_args(), RESULTS / "training.json"
    if options.backend is None:
        suite = "omniglot"
        by_loss = {row["loss"]: row for row in json.loads(path.read_text())[suite]["rows"]}
        for row in with_each_loss(options.folder, options.losses):
            print(row, flush=True)
            by_loss[row["loss"]] = row
        rows = [by_loss[name] for name in train.LOSSES if name in by_loss]
    else:
        row = with_arcface(
            options.folder, backend=options.backend, dtype=options.dtype, fuse=options.fuse, steps=options.steps or 300
        )
        print(row)
        suite = "omniglot_arcface"
        earlier = json.loads(path.read_text()).get(suite, {"rows": []})["rows"]
        rows = [*(other for other in earlier if other["run"] != row["run"]), row]
    if not (options.backend and options.steps):
        save(path, suite, setting(torch.device("cpu")) | {"rows": rows})


if __name__ == "__main__":
    main()
