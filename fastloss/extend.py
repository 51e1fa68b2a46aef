"""Write a new loss in one file. docs/extending.md is the guide.

What runs for each element of the matrix is a `formula`, which is fused into the kernels. `reduce_classes` and
`reduce_pairs` pool its terms into a few numbers a row. The rest is ordinary PyTorch under autograd.
"""

from fastloss.core.head import Targets
from fastloss.formulas.checking import check_slopes
from fastloss.formulas.tracing import Pool, formula
from fastloss.losses.reductions import (
    ClassRows,
    PairPool,
    class_loss,
    reduce_classes,
    reduce_pairs,
    reduce_rows,
    target_cosines,
)
from fastloss.losses.rows import Hardest

__all__ = [
    "ClassRows",
    "Hardest",
    "PairPool",
    "Pool",
    "Targets",
    "check_slopes",
    "class_loss",
    "formula",
    "reduce_classes",
    "reduce_pairs",
    "reduce_rows",
    "target_cosines",
]
