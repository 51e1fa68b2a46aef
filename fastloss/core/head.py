"""What a classification loss takes and returns beside tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class HeadStats(NamedTuple):
    """What a classification loss returns beside its value with `return_stats=True`. Neither field has a gradient.

    Attributes:
        predicted: [B], each row's top class without the margin, or -1 for an ignored row. A step that samples looks
            among the sampled classes only, so its accuracy is higher than the accuracy over all classes.
        target_cos: [B], each row's cosine to its own class, or 0 for an ignored row.
    """

    predicted: Tensor
    target_cos: Tensor


HeadResult = Tensor | tuple[Tensor, HeadStats]


class Targets(NamedTuple):
    """What `target_cosines` finds. All are [B], and 0 or False in an ignored row.

    Attributes:
        cos: The cosine between each row and its own class.
        sin: Its sine, which keeps its digits at small angles.
        counted: Whether the row takes part.
    """

    cos: Tensor
    sin: Tensor
    counted: Tensor


class Subset(NamedTuple):
    """The classes that a module uses in one step. Unlike a user's `classes=`, they are not checked."""

    ids: Tensor | None = None  # ascending rows of the weight, then -1 as padding; None for all
    sparse_grad: bool = False  # needs `ids`, with no padding
    first_class: int = 0
    num_classes: int | None = None  # over all ranks
    merge: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # every rank's rows into one
    share: Callable[[Tensor], Tensor] | None = None  # marks a value whose gradient every rank adds to
    group: Any = None  # the ranks that hold the classes
