"""What both metrics ask of their embeddings."""

from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import Labels


def require_finite(name: str, x: Tensor, used: Tensor) -> None:
    """A metric would count a NaN as a plain miss. `used` marks the rows that take part."""
    bad = ~(x.amax(1).isfinite() & x.amin(1).isfinite()) & used
    if bad.any():
        raise ValueError(f"{name} must be finite, but row {int(bad.nonzero()[0])} holds NaN or inf")


def labelled_rows(name: str, x: Tensor, labels_name: str, labels: Labels, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The rows that are not ignored, and their int64 labels."""
    checks.embeddings(name, x)
    x, labels = x.detach(), checks.labels(labels_name, labels, x).long().contiguous()
    used = labels != checks.integer("ignore_index", ignore_index)
    require_finite(name, x, used)
    return (x, labels) if used.all() else (x[used], labels[used])
