"""What the engine tells a back end, and the layout of the row statistics that both fill."""

from typing import NamedTuple

import torch

# The head's statistics are one [FIELDS, B] tensor. The fields before SIN carry gradients.
OTHERS = 0  # log-sum-exp of the other classes' logits
TOTAL = 1  # their sum, for label smoothing
COS = 2  # the target's cosine
GAIN = 3  # what multiplies that cosine in the logit
BIAS = 4  # the target's bias
SIN = 5
COUNT = 6  # classes in use
HAS_TARGET = 7  # 0 for an ignored row, and for a row whose class is on another rank
BEST = 8  # the largest logit without the margin
FIELDS = 9
D_M2, D_M3 = FIELDS, FIELDS + 1  # the loss's slopes have these two fields more

# A row's target, where it is not a row of this weight.
ELSEWHERE = -1
IGNORED = -2


class HeadPlan(NamedTuple):
    """One pass of embeddings over class weights."""

    backend: str
    product: torch.dtype
    workspace: int
    normalize_x: bool
    normalize_weight: bool
    true_norms: bool  # a zero vector's target logit is 0, rather than linear in the vector
    ignore_index: int
    first_class: int  # this weight's first row, among...
    num_classes: int  # ...the classes of all ranks
    smooth: bool
    stats: bool
    filter_above: float  # other classes' cosines above this become 0; infinite when off
    compact: bool  # the weight's gradient holds only the rows in `classes`
    matrix: bool  # return every logit, in place of their statistics
    need_x: bool  # or the scale, whose gradient comes from the same product
    need_weight: bool
    need_bias: bool

    @property
    def keeps(self) -> bool:
        """Whether a backward pass may want the exponentials."""
        return (self.need_x or self.need_weight or self.need_bias) and not self.matrix


class LossPlan(NamedTuple):
    """The step from a head's row statistics to its loss."""

    backend: str
    margin: str
    objective: str
    easy_margin: bool
    straight_through: bool
    smoothing: float
    reduction: str


class CenterPlan(NamedTuple):
    backend: str
    ignore_index: int
    reduction: str


class PairPlan(NamedTuple):
    """Anchors against refs. Its four numbers travel as tensors: (a, b, c, epsilon) for a pooled loss,
    and for triplets the margin and the bounds on the gap, lower < gap <= upper."""

    backend: str
    product: torch.dtype
    workspace: int
    measure: str  # "dot", or the distance: "squared", "euclidean" or "cosine"
    normalize: bool
    mining: str  # "pooled", or for triplets "window", "batch_hard" or "nearest_semihard"
    positive: str
    negative: str
    combine: str
    soft_positives: bool  # pooled by log-sum-exp, not summed
    soft_negatives: bool
    split: bool  # the two parts of the loss have different divisors
    filtered: bool  # multi-similarity's mining
    least_positive: float  # which takes the least similar positive to be at most this
    soft: bool  # the triplets' soft margin
    open_window: bool  # gap < upper
    stats: bool
    active: bool  # a divisor counts only terms above 0
    reduction: str
    ignore_index: int
    need_x: bool
    need_refs: bool
    mirrored: bool  # the anchors are their own refs
    symmetric: bool  # and the matrix of slopes equals its transpose, so one half stands for both

    @property
    def keeps(self) -> bool:
        return self.need_x or self.need_refs

    @property
    def coefficient(self) -> float:
        """What multiplies every slope. Only the squared distance's gradient is twice the difference."""
        return (2.0 if self.measure == "squared" else 1.0) * (2.0 if self.symmetric else 1.0)


LOWEST = -1e30  # a log-sum-exp's term for a pair that takes no part


def accumulator(product: torch.dtype) -> torch.dtype:
    """The dtype of sums, margins and losses."""
    return torch.float64 if product == torch.float64 else torch.float32
