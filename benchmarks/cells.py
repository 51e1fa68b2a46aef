"""What is measured: one cell is a loss at one shape, and a suite is a list of cells."""

from typing import NamedTuple

HEADS = ("softmax", "lsoftmax", "sphereface", "cosface", "arcface", "center", "proxy_nca", "proxy_anchor")
TRIPLETS = tuple(f"triplet {mining}" for mining in ("all", "hard", "semihard", "batch_hard", "nearest_semihard"))
PAIRS = ("contrastive", "npair", "multi_similarity", "circle", *TRIPLETS)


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
    every_interface: bool = False  # the module, the drop-in and the compiled function too
    without: tuple[str, ...] = ()  # peers that take too long or too much memory here

    @property
    def function(self) -> str:
        return self.loss.partition(" ")[0]

    @property
    def mining(self) -> str:
        return self.loss.partition(" ")[2]

    @property
    def large(self) -> bool:
        """Where the arithmetic outweighs the calls, and `torch.compile` is a peer."""
        return self.batch * (self.classes or self.refs or self.batch) * self.features >= 2**29

    @property
    def shape(self) -> str:
        groups = "" if self.classes else f"groups of {self.group}" if self.group else "uneven groups"
        parts = [f"B {self.batch:,}", f"C {self.classes:,}" if self.classes else groups, f"D {self.features:,}"]
        notes = {
            f"{self.refs:,} refs": self.refs,
            f"{self.sub_centers} sub-centers": self.sub_centers > 1,
            "[D, C]": self.transposed,
            self.dtype: self.dtype != "fp32",
            "no_grad": not self.train,
        }
        return ", ".join(parts + [note for note, holds in notes.items() if holds])


def _cubic(loss: str) -> tuple[str, ...]:
    """pytorch-metric-learning lists every triplet."""
    return ("pml",) if loss in TRIPLETS[:3] else ()


def _sizes(loss: str, small: bool = False) -> dict:
    if loss in HEADS:
        return (
            {"batch": 32, "features": 192, "classes": 7205}
            if small
            else {"batch": 180, "features": 512, "classes": 11_318}
        )
    return {"batch": 64, "features": 128} if small else {"batch": 1024, "features": 512}


SUITES: dict[str, list[Cell]] = {
    "faces": [
        *(
            Cell("arcface", batch, 512, 85_742, dtype=dtype, every_interface=True)
            for dtype in ("fp32", "bf16")
            for batch in (128, 512)
        ),
        Cell("arcface", 128, 512, 85_742, sub_centers=3, without=("pml", "eager")),
        Cell("softmax", 512, 512, 85_742),
        *(
            Cell("cosface", batch, 512, classes, without=("pml",))
            for batch, classes in ((1024, 45_029), (512, 360_232), (4096, 51_497), (24_576, 9655))
        ),
        Cell("arcface", 512, 512, 1_000_000, dtype="bf16", without=("pml", "eager")),
    ],
    "losses": [Cell(loss, **_sizes(loss), every_interface=True) for loss in HEADS + PAIRS],
    "pairs": [
        *(Cell(loss, 4096, 128, without=(*_cubic(loss), "eager")) for loss in PAIRS),
        *(
            Cell(loss, 4096, 128, group=410, without=("pml", "eager", "sentence-transformers"))
            for loss in ("triplet all", "triplet semihard")
        ),
        Cell("multi_similarity", 512, 128, refs=60_000, without=("pml",)),
        Cell("circle", 16_384, 128, group=16, without=("pml", "eager")),
    ],
    "small": [Cell(loss, **_sizes(loss, small=True), every_interface=True) for loss in HEADS + PAIRS]
    + [Cell("npair", 64, 128, group=2, every_interface=True), Cell("arcface", 128, 256, 18_000, every_interface=True)],
    "modes": [
        Cell(loss, **_sizes(loss), dtype=dtype, train=train, every_interface=True, without=_cubic(loss))
        for dtype, train in (("bf16", True), ("fp32", False), ("bf16", False))
        for loss in HEADS + PAIRS
    ],
    "untuned": [
        *(Cell(loss, 37, 100, 10) for loss in HEADS),
        *(Cell(loss, 1, 100, 100_003) for loss in ("softmax", "arcface", "proxy_anchor")),
        *(Cell(loss, 37, 2, 100_003) for loss in ("softmax", "arcface", "proxy_anchor")),
        Cell("arcface", 37, 2048, 100_003, without=("pml",)),
        Cell("arcface", 128, 256, 18_000, transposed=True),
        Cell("softmax", 37, 100, 100_003, transposed=True),
        *(Cell(loss, 37, 2, group=0) for loss in PAIRS),
        *(Cell(loss, 300, 2048, group=0) for loss in PAIRS),
    ],
    "growth": [
        *(Cell("arcface", 128, 512, classes, without=("pml",)) for classes in (10_000, 30_000, 100_000, 300_000)),
        *(Cell("multi_similarity", batch, 128, without=("pml",)) for batch in (512, 1024, 2048, 8192)),
    ],
}
