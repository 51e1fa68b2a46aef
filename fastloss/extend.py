"""Write a new loss in one file. docs/extending.md is the guide.

What runs for each element of the matrix is a `formula`, which is fused into the kernels. `reduce_classes` and
`reduce_pairs` pool its terms into a few numbers a row. The rest is ordinary PyTorch under autograd.
"""

from fastloss.formulas.checking import check_slopes
from fastloss.formulas.tracing import Pool, formula
from fastloss.losses.reductions import ClassRows, PairPool, reduce_classes, reduce_pairs, reduce_rows

__all__ = ["ClassRows", "PairPool", "Pool", "check_slopes", "formula", "reduce_classes", "reduce_pairs", "reduce_rows"]
