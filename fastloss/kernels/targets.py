"""Before the sweep: each embedding as an operand, and everything about its target, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from fastloss import plans
from fastloss.checks import Number
from fastloss.formulas import geometry
from fastloss.kernels import xp
from fastloss.kernels.access import Constant, Option, Strided, at, block, option, read_option, strided
from fastloss.kernels.lowering import lowered
from fastloss.kernels.stage import as_operand, divisor
from fastloss.kernels.tiles import row_block
from fastloss.plans import HeadPlan

cosine_and_sine = lowered(geometry.cosine_and_sine)
target_gain = lowered(geometry.target_gain)

ELSEWHERE, IGNORED = Constant(plans.ELSEWHERE), Constant(plans.IGNORED)
OTHERS, TOTAL, COS, GAIN, BIAS, SIN, COUNT, HAS_TARGET, BEST = map(Constant, range(plans.FIELDS))

# The fields of the [STATE_FIELDS, B] tensor that the kernels pass to each other.
STATE_FIELDS = 7
ROW_FACTOR = Constant(0)  # times the operand, it is x as the logits see it
UNIT_FACTOR = Constant(1)  # times the operand, it is x normalised
SCALE, X_GAIN, W_GAIN = Constant(2), Constant(3), Constant(4)
TOP, SUM = Constant(5), Constant(6)  # the others' log-sum-exp is TOP + log2(SUM), in base 2


@triton.jit
def check_labels(
    labels: Strided, all_valid: tl.tensor, batch: tl.tensor, classes: tl.tensor, ignore: tl.tensor
) -> None:
    """The first program writes one flag for the host's `_assert_async`."""
    if tl.program_id(0) == 0:
        bad = tl.zeros([256], tl.int32)
        for start in range(0, batch, 256):
            rows = start + tl.arange(0, 256).to(tl.int64)
            label = tl.load(labels[0] + rows * labels[1], rows < batch, 0).to(tl.int64)
            bad |= (((label < 0) | (label >= classes)) & (label != ignore)).to(tl.int32)
        tl.store(all_valid, tl.max(bad) == 0)


@triton.jit(do_not_specialize=["batch", "weight_rows", "count", "first_class", "num_classes", "ignore_index"])
def targets_kernel(
    x: Strided,
    weight: Strided,
    bias: Strided,
    labels: Strided,
    scale: Option,
    operand: tl.tensor,
    places: Strided,
    state: Strided,
    stats: tl.tensor,
    all_valid: tl.tensor,
    batch: tl.tensor,
    weight_rows: tl.tensor,
    count: tl.tensor,
    first_class: tl.tensor,
    num_classes: tl.tensor,
    ignore_index: tl.tensor,
    D: tl.constexpr,
    CENTERS: tl.constexpr,
    NORMALIZE_X: tl.constexpr,
    NORMALIZE_WEIGHT: tl.constexpr,
    TRUE_NORMS: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows = block(tl.program_id(0), ROWS)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    valid = rows < batch
    target = tl.full([ROWS, 1], ELSEWHERE, tl.int64)
    if labels is not None:
        check_labels(labels, all_valid, batch, num_classes, ignore_index)
        label = tl.load(labels[0] + rows * labels[1], valid, 0).to(tl.int64)
        target = tl.where((label >= first_class) & (label - first_class < weight_rows), label - first_class, target)
        target = tl.where(label == ignore_index, IGNORED, target)
    present = valid & (target >= 0)

    values = tl.load(at(x, rows, features), valid & (target != IGNORED) & (features < D), 0.0).to(tl.float32)
    x_norm = xp.row_norm(values)
    x_unit = values / divisor(x_norm)
    rounded, unit_factor = as_operand(values, x_norm, operand.dtype.element_ty)
    tl.store(operand + rows * D + features, rounded, valid & (features < D))

    center = tl.zeros([ROWS, 1], tl.int64)
    cos = tl.zeros([ROWS, 1], tl.float32)
    sin, w_norm = cos, cos
    pointers = weight[0] + target * weight[1] + features.to(tl.int64) * weight[3]
    for k in range(CENTERS):
        w = tl.load(pointers, present & (features < D), 0.0).to(tl.float32)
        pointers += weight[2]
        norm = xp.row_norm(w)
        new_cos, new_sin = cosine_and_sine(x_unit, w / divisor(norm))
        wins = (k == 0) | (new_cos > cos) | (new_cos != new_cos)
        cos, sin = tl.where(wins, new_cos, cos), tl.where(wins, new_sin, sin)
        w_norm, center = tl.where(wins, norm, w_norm), tl.where(wins, k, center)

    row_scale = read_option(scale, rows, valid)
    x_gain, w_gain = target_gain(x_norm, w_norm, row_scale, NORMALIZE_X, NORMALIZE_WEIGHT, TRUE_NORMS)
    zero = tl.zeros([ROWS, 1], tl.float32)
    target_bias = zero if bias is None else tl.load(bias[0] + target * bias[1], present, 0.0).to(tl.float32)

    tl.store(places[0] + rows, target, valid)
    tl.store(places[0] + places[1] + rows, center, valid)
    row_state = state[0] + rows
    tl.store(row_state + ROW_FACTOR * state[1], unit_factor * (row_scale if NORMALIZE_X else divisor(x_norm)), valid)
    tl.store(row_state + UNIT_FACTOR * state[1], unit_factor, valid)
    tl.store(row_state + SCALE * state[1], row_scale, valid)
    tl.store(row_state + X_GAIN * state[1], x_gain, valid)
    tl.store(row_state + W_GAIN * state[1], w_gain, valid)
    tl.store(row_state + TOP * state[1], zero - 3e38, valid)
    tl.store(row_state + SUM * state[1], zero, valid)
    row_stats, field = stats + rows, batch.to(tl.int64)
    tl.store(row_stats + OTHERS * field, zero, valid)
    tl.store(row_stats + TOTAL * field, zero, valid)
    tl.store(row_stats + COS * field, tl.where(present, cos, 0.0), valid)
    tl.store(row_stats + GAIN * field, tl.where(present, x_gain * w_gain, 0.0), valid)
    tl.store(row_stats + BIAS * field, target_bias, valid)
    tl.store(row_stats + SIN * field, tl.where(present, sin, 0.0), valid)
    tl.store(row_stats + COUNT * field, zero + count, valid)
    tl.store(row_stats + HAS_TARGET * field, tl.where(present, 1.0, 0.0), valid)
    tl.store(row_stats + BEST * field, zero - float("inf"), valid)


def targets(
    plan: HeadPlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    scale: Number,
    count: int,
    operand: Tensor,
    places: Tensor,
    state: Tensor,
    stats: Tensor,
    all_valid: Tensor,
) -> None:
    batch, features = x.shape
    shape = row_block(features)
    targets_kernel[shape.grid(batch)](
        *(strided(x), strided(weight), strided(bias), strided(labels), option(scale)),
        *(operand, strided(places), strided(state), stats, all_valid),
        *(batch, len(weight), count, plan.first_class, plan.num_classes, plan.ignore_index),
        *(features, weight.shape[1], plan.normalize_x, plan.normalize_weight, plan.true_norms),
        **shape.options,
    )
