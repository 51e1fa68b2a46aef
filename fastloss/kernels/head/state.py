"""The fields of the [fields, B] tables that a head's kernels pass to each other."""

from fastloss.core import plans
from fastloss.kernels.common.arguments import Constant

# The row statistics, which `plans` describes.
OTHERS, TOTAL, COS, GAIN, BIAS, SIN, COUNT, HAS_TARGET, BEST = map(Constant, range(plans.FIELDS))

# `places`, int64: the target's row of the weight, its nearest sub-center, and its place in the list of classes in use.
PLACE_FIELDS = 3
TARGET, CENTER, SLOT = map(Constant, range(PLACE_FIELDS))
ELSEWHERE, IGNORED = Constant(plans.ELSEWHERE), Constant(plans.IGNORED)

# `state`, float32.
STATE_FIELDS = 9
INVERSE_SUM = Constant(0)  # 0 for an ignored row, and where there is no other class
OFFSET, SUM = Constant(1), Constant(2)  # the other classes' log-sum-exp is OFFSET + log2(SUM), in base 2
OPERAND_FACTOR = Constant(3)  # times the row of the operand, it is x as the logits see it
INVERSE_NORM = Constant(4)
LENGTH = Constant(5)  # of x as the logits see it: the scale, or its own
X_GAIN, W_GAIN = Constant(6), Constant(7)
STEEPEST = Constant(8)  # the largest slope of a formula, where there is smoothing too

NO_OFFSET = Constant(-3e38)  # of a row or a tile with no other class
