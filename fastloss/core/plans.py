"""What an operator tells a back end, and the layout of the row statistics that both fill."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastloss.formulas.tracing import Formula, Fused
from fastloss.formulas.updates import Coefficients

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
D_M2, D_M3, D_NUMBERS = range(FIELDS, FIELDS + 3)  # the loss's slopes go on with these, then one a learned number

# A row's target, where it is not a row of this weight.
ELSEWHERE = -1
IGNORED = -2


def _of_cosine(formula: Formula, numbers: str, learned: int) -> Fused:
    """(cosine, numbers) to the term, its slope, and its slope in each learned number."""
    names = tuple(numbers.split())
    return formula.fused(("cosine",), names, slopes=names[:learned])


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
    sharded: bool
    smooth: bool
    stats: bool
    filter_above: float  # other classes' cosines above this become 0; infinite when off
    compact: bool  # the weight's gradient holds only the rows in `classes`
    matrix: bool  # return every logit, in place of their statistics
    need_x: bool  # or the scale, whose gradient comes from the same product
    need_weight: bool
    need_bias: bool
    formula: Formula | None = None  # turns each other class's cosine into its term
    summed: bool = False  # OTHERS is the terms' sum, not their log-sum-exp
    numbers: str = ""  # the names of the rows of the formula's [N, B] table
    learned: int = 0  # the first rows need gradients, so the slopes in them follow the FIELDS: OTHERS', then TOTAL's
    hard_formula: Formula | None = None  # takes the place of `formula` for...
    hard_k: int = 0  # ...so many listed classes of each row
    weighted: bool = False  # TOTAL weighs each class

    @property
    def number_slopes(self) -> int:
        return self.learned * (1 + self.smooth)

    @property
    def table_rows(self) -> int:
        return len(self.numbers.split())

    def fused(self, formula: Formula) -> Fused:
        return _of_cosine(formula, self.numbers, self.learned)

    @property
    def keeps(self) -> bool:
        """Whether a backward pass may want the exponentials."""
        return (self.need_x or self.need_weight or self.need_bias) and not self.matrix


class RowUpdate(NamedTuple):
    """An optimizer's step for one parameter."""

    rule: Callable[..., Any]  # of `formulas.updates`
    tensors: tuple[Tensor, ...]  # the weight, then its state; all [C, D] or [C, K, D]
    coefficients: Coefficients
    skip: Tensor | None  # 0-d. Unless it is 0, nothing changes.


class LossPlan(NamedTuple):
    """The step from a head's row statistics to its loss."""

    backend: str
    margin: str
    objective: str
    easy_margin: bool
    straight_through: bool
    smoothing: float
    reduction: str
    target: Formula | None = None  # turns the target's cosine into its term, in place of a margin
    numbers: str = ""  # as in `HeadPlan`
    learned: int = 0

    @property
    def fused_target(self) -> Fused | None:
        return self.target and _of_cosine(self.target, self.numbers, self.learned)


class CenterPlan(NamedTuple):
    backend: str
    ignore_index: int
    reduction: str


class PairPlan(NamedTuple):
    """Anchors against refs.

    Four scalars travel beside it. For triplets they are the margin and the window's two bounds. For pools they are the
    formulas' numbers, unless those come as an [N, B] table, and last the filter's epsilon.
    """

    backend: str
    product: torch.dtype
    workspace: int
    measure: str  # "dot", or the distance: "squared", "euclidean" or "cosine"
    normalize: bool
    reduction: str  # or "pools": the result is each anchor's two parts, and each gets its own gradient
    active: bool  # a divisor counts only terms above 0
    ignore_index: int
    need_x: bool
    need_refs: bool
    mirrored: bool  # the anchors are their own refs
    mining: str  # "pooled", or for triplets "window", "batch_hard" or "nearest_semihard"

    # For triplets.
    soft: bool = False  # the soft margin
    open_window: bool = False  # lower < gap < upper, where otherwise gap may equal upper
    stats: bool = False

    # For pools.
    positive: Formula | None = None
    negative: Formula | None = None
    combine: Formula | None = None
    numbers: str = ""  # the names of the formulas' numbers
    learned: int = 0  # how many of the first need gradients
    lse_positives: bool = False  # pooled by log-sum-exp, not summed
    lse_negatives: bool = False
    overlap: bool = False  # the negatives' pool takes the positives too
    split: bool = False  # the two parts of the loss have different divisors
    symmetric: bool = False  # the matrix of slopes equals its transpose, so one half stands for both
    filtered: bool = False  # multi-similarity's mining
    least_positive: float = math.inf  # which takes the least similar positive to be at most this

    @property
    def keeps(self) -> bool:
        return self.need_x or self.need_refs or self.learned > 0

    @property
    def formulas(self) -> "PoolFormulas":
        assert self.positive and self.negative and self.combine  # noqa: PT018
        names = tuple(self.numbers.split())
        learned, pools = names[: self.learned], ("positives", "negatives", "positive_count", "negative_count")
        return PoolFormulas(
            positive=self.positive.fused(("score", "negatives"), names, slopes=("negatives", *learned)),
            negative=self.negative.fused(("score",), names, slopes=learned),
            combine=self.combine.fused(pools, names, slopes=("negatives",)),
        )

    @property
    def coefficient(self) -> float:
        """What multiplies every slope. Only the squared distance's gradient is twice the difference."""
        return (2.0 if self.measure == "squared" else 1.0) * (2.0 if self.symmetric else 1.0)


class PoolFormulas(NamedTuple):
    positive: Fused  # (score, negatives, numbers) to the term, and its slopes in those two and in each learned number
    negative: Fused  # (score, numbers) to the term, and its slopes in the score and in each learned number
    combine: Fused  # (positives, negatives, their counts, numbers) to two parts, two counts, and the two pools' slopes


class SearchPlan(NamedTuple):
    """Queries against a gallery, with no gradient."""

    backend: str
    product: torch.dtype  # float16 if both sides are in half precision, whose products it holds exactly
    normalize: bool
    on_host: bool  # the values may steer the code
    rows: int  # of a tile
    columns: int


SEGMENT = 128  # a search tile's columns are a multiple of this


class Operand(NamedTuple):
    """One side of a search, as a back end's product takes it."""

    values: torch.Tensor  # [..., N, D]
    factors: torch.Tensor | None  # [N], which scale each row's products

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.values.shape[-2]

    def part(self, rows: slice) -> "Operand":
        return Operand(self.values[..., rows, :], None if self.factors is None else self.factors[rows])


LOWEST = -1e30  # a log-sum-exp's term for a pair that takes no part


def accumulator(product: torch.dtype) -> torch.dtype:
    """The dtype of sums, margins and losses."""
    return torch.float64 if product == torch.float64 else torch.float32
