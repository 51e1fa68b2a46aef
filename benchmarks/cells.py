"""What is measured: one cell is a loss at one shape, and a suite is a list of cells."""

from typing import NamedTuple

HEADS = ("softmax", "lsoftmax", "sphereface", "cosface", "arcface", "center", "proxy_nca", "proxy_anchor")
# Heads that reshape the other classes, with the options that they need. Each is timed in turns with ArcFace.
RESHAPING: dict[str, dict] = {
    "curricularface": {"t": 0.3},
    "circle_softmax": {},
    "sphereface2": {"bias": 5.0},
    "arcface inter-top-k": {"hard_k": 5, "hard_margin": 0.06},
}
TRIPLETS = tuple(f"triplet {mining}" for mining in ("all", "hard", "semihard", "batch_hard", "nearest_semihard"))
PAIRS = ("contrastive", "npair", "multi_similarity", "circle", "supcon", *TRIPLETS)


class Cell(NamedTuple):
    loss: str
    batch: int
    features: int
    classes: int = 0
    group: int = 4  # rows of each label in a pair loss's batch; 0 for uneven groups in a shuffled order
    refs: int = 0
    dtype: str = "fp32"  # of autocast
    train: bool = True
    transposed: bool = False  # weights stored [D, C]
    sub_centers: int = 1
    symmetric: bool = False  # of infonce
    every_interface: bool = False  # the module and the drop-in too
    without: tuple[str, ...] = ()  # peers that take too long or too much memory here

    @property
    def function(self) -> str:
        return self.loss.partition(" ")[0]

    @property
    def mining(self) -> str:
        return "" if self.classes else self.loss.partition(" ")[2]

    @property
    def multiply_adds(self) -> int:
        return self.batch * (self.classes or self.refs or self.batch) * self.features

    @property
    def large(self) -> bool:
        """Where the arithmetic outweighs the calls, and `torch.compile` is a peer."""
        return self.multiply_adds >= 2**29

    @property
    def shape(self) -> str:
        groups = "" if self.classes else f"groups of {self.group}" if self.group else "uneven groups"
        groups = "a key for each query" if self.loss == "infonce" else groups
        parts = [f"B {self.batch:,}", f"C {self.classes:,}" if self.classes else groups, f"D {self.features:,}"]
        notes = {
            f"{self.refs:,} refs": self.refs,
            f"{self.sub_centers} sub-centers": self.sub_centers > 1,
            "symmetric": self.symmetric,
            "[D, C]": self.transposed,
            self.dtype: self.dtype != "fp32",
            "no_grad": not self.train,
        }
        return ", ".join(parts + [note for note, holds in notes.items() if holds])


def _sizes(loss: str, small: bool = False) -> dict:
    if loss in HEADS:
        return (
            {"batch": 32, "features": 192, "classes": 7205}
            if small
            else {"batch": 180, "features": 512, "classes": 11_318}
        )
    return {"batch": 64, "features": 128} if small else {"batch": 1024, "features": 512}


# `torch.compile` takes about ten seconds a cell, so it is a peer of one loss of each kind.
_COMPILED = ("softmax", "arcface", "proxy_anchor", "contrastive", "multi_similarity", "triplet semihard")
_ONLY_EAGER = ("compiled", "pml", "sentence-transformers")

IN_BATCH_ON_GPU = [
    *(
        Cell(loss, batch, features, dtype=dtype, without=("pml",))
        for loss, features in (("infonce", 512), ("supcon", 128))
        for batch in (4096, 32_768)
        for dtype in ("bf16", "fp32")
    ),
    Cell("infonce", 32_768, 512, dtype="bf16", symmetric=True),
]

SUITES: dict[str, list[Cell]] = {
    "faces": [Cell("arcface", batch, 512, 85_742, dtype=dtype) for dtype in ("fp32", "bf16") for batch in (128, 512)],
    "reshaping": [
        Cell(loss, 512, 512, 85_742, dtype=dtype, without=("eager",))
        for dtype in ("fp32", "bf16")
        for loss in RESHAPING
    ],
    "losses": [
        Cell(loss, **_sizes(loss), every_interface=loss in _COMPILED, without=("compiled",) * (loss not in _COMPILED))
        for loss in HEADS + PAIRS
    ],
    "small": [Cell(loss, **_sizes(loss, small=True)) for loss in HEADS + PAIRS],
    "modes": [
        *(Cell(loss, **_sizes(loss), dtype="bf16") for loss in ("arcface", "circle")),
        *(Cell(loss, **_sizes(loss), train=False, without=_ONLY_EAGER) for loss in HEADS + PAIRS),
    ],
    "untuned": [
        *(Cell(loss, 1, 100, 100_003, without=_ONLY_EAGER) for loss in ("softmax", "arcface")),
        *(Cell(loss, 37, 2, 100_003, without=_ONLY_EAGER) for loss in ("softmax", "arcface")),
        Cell("arcface", 37, 2048, 10_003, without=_ONLY_EAGER),
        Cell("arcface", 128, 256, 18_000, transposed=True, without=_ONLY_EAGER),
        Cell("arcface", 128, 256, 18_000, sub_centers=3, without=_ONLY_EAGER),
        Cell("multi_similarity", 256, 128, refs=60_000, without=_ONLY_EAGER),
        Cell("triplet semihard", 1024, 128, group=103, without=_ONLY_EAGER),
        *(Cell(loss, 300, 2048, group=0, without=_ONLY_EAGER) for loss in ("contrastive", "circle")),
    ],
    "in_batch": [
        Cell("infonce", 4096, 256, every_interface=True),
        Cell("infonce", 4096, 256, symmetric=True),
        Cell("supcon", 4096, 128, every_interface=True, without=("pml",)),
    ],
    "growth": [
        *(Cell("arcface", 128, 512, classes, without=("pml",)) for classes in (10_000, 40_000, 160_000)),
        *(Cell("multi_similarity", batch, 128) for batch in (1024, 2048, 4096)),
    ],
}
