"""Before the product: each embedding as an operand, and everything about its target, in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.checks import Number
from fastloss.core.plans import HeadPlan
from fastloss.formulas import geometry
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import (
    Matrix,
    Option,
    Vector,
    Weights,
    as_matrix,
    as_numbers,
    as_option,
    as_vector,
    as_weights,
    at,
    block,
    field,
    read_given_number,
    read_option,
    weight_at,
)
from fastloss.kernels.common.labels import check_labels, read_labels
from fastloss.kernels.common.lowering import lowered
from fastloss.kernels.common.rows import divisor, row_block
from fastloss.kernels.gemm.operands import Planes, as_planes, store_rows
from fastloss.kernels.head.buffers import Inputs, Kept
from fastloss.kernels.head.state import (
    BEST,
    BIAS,
    CENTER,
    COS,
    COUNT,
    ELSEWHERE,
    GAIN,
    HAS_TARGET,
    IGNORED,
    INVERSE_NORM,
    INVERSE_SUM,
    LENGTH,
    NO_OFFSET,
    OFFSET,
    OPERAND_FACTOR,
    OTHERS,
    SIN,
    SLOT,
    SUM,
    TARGET,
    TOTAL,
    W_GAIN,
    X_GAIN,
)

cosine_and_sine = lowered(geometry.cosine_and_sine)
target_gain = lowered(geometry.target_gain)


@triton.jit
def _find_slots(classes: tl.tensor, count: tl.tensor, target: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Bisects the list, which ascends and then ends in -1s."""
    slot, span = tl.zeros_like(target), count
    while span > 1:
        half = span // 2
        middle = tl.load(classes + slot + half, present, -1)
        slot += tl.where((middle >= 0) & (middle <= target), half, 0)
        span -= half
    return tl.where(present, slot, target)


@triton.jit(do_not_specialize=["batch", "weight_rows", "count", "first_class", "num_classes", "ignore_index"])
def targets_kernel(
    x: Matrix,
    weight: Weights,
    bias: Vector,
    classes: tl.tensor,
    labels: Vector,
    scale: Option,
    numbers: tl.tuple,
    table: tl.tensor,
    operand: Planes,
    places: tl.tensor,
    state: tl.tensor,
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
        label = read_labels(labels, rows, valid)
        target = tl.where((label >= first_class) & (label - first_class < weight_rows), label - first_class, target)
        target = tl.where(label == ignore_index, IGNORED, target)
    present = valid & (target >= 0)

    values = tl.load(at(x, rows, features), valid & (target != IGNORED) & (features < D), 0.0).to(tl.float32)
    x_norm = xp.row_norm(values)
    x_unit = values / divisor(x_norm)
    operand_factor = store_rows(operand, rows, features, values, x_norm, valid)

    zero = tl.zeros([ROWS, 1], tl.float32)
    cos, sin, w_norm, center = zero, zero, zero, tl.zeros([ROWS, 1], tl.int64)
    for k in range(CENTERS):
        w = tl.load(weight_at(weight, target, k, features), present & (features < D), 0.0).to(tl.float32)
        norm = xp.row_norm(w)
        new_cos, new_sin = cosine_and_sine(x_unit, w / divisor(norm))
        wins = (k == 0) | (new_cos > cos) | (new_cos != new_cos)
        cos, sin = tl.where(wins, new_cos, cos), tl.where(wins, new_sin, sin)
        w_norm, center = tl.where(wins, norm, w_norm), tl.where(wins, k, center)

    length = divisor(x_norm)
    if NORMALIZE_X:
        length = read_option(scale, rows, valid)
        operand_factor *= length / divisor(x_norm)
    x_gain, w_gain = target_gain(x_norm, w_norm, length, NORMALIZE_X, NORMALIZE_WEIGHT, TRUE_NORMS)
    target_bias = zero if bias is None else tl.load(bias.data + target * bias.stride, present, 0.0).to(tl.float32)
    slot = target if classes is None else _find_slots(classes, count, target, present)

    if table is not None:
        for number in tl.static_range(len(numbers)):
            tl.store(field(table, number, rows, batch), read_given_number(numbers[number], rows, valid), valid)
    tl.store(field(places, TARGET, rows, batch), target, valid)
    tl.store(field(places, CENTER, rows, batch), center, valid)
    tl.store(field(places, SLOT, rows, batch), slot, valid)
    tl.store(field(state, OPERAND_FACTOR, rows, batch), operand_factor, valid)
    tl.store(field(state, INVERSE_NORM, rows, batch), 1.0 / divisor(x_norm), valid)
    tl.store(field(state, LENGTH, rows, batch), length, valid)
    tl.store(field(state, X_GAIN, rows, batch), x_gain, valid)
    tl.store(field(state, W_GAIN, rows, batch), w_gain, valid)
    tl.store(field(state, OFFSET, rows, batch), zero + NO_OFFSET, valid)
    tl.store(field(state, SUM, rows, batch), zero, valid)
    tl.store(field(state, INVERSE_SUM, rows, batch), zero + 1.0, valid)
    tl.store(field(stats, OTHERS, rows, batch), zero, valid)
    tl.store(field(stats, TOTAL, rows, batch), zero, valid)
    tl.store(field(stats, COS, rows, batch), tl.where(present, cos, 0.0), valid)
    tl.store(field(stats, GAIN, rows, batch), tl.where(present, x_gain * w_gain, 0.0), valid)
    tl.store(field(stats, BIAS, rows, batch), target_bias, valid)
    tl.store(field(stats, SIN, rows, batch), tl.where(present, sin, 0.0), valid)
    tl.store(field(stats, COUNT, rows, batch), zero + count, valid)
    tl.store(field(stats, HAS_TARGET, rows, batch), tl.where(present, 1.0, 0.0), valid)
    tl.store(field(stats, BEST, rows, batch), zero - float("inf"), valid)


def measure_targets(
    plan: HeadPlan,
    inputs: Inputs,
    kept: Kept,
    stats: Tensor,
    *,
    labels: Tensor | None,
    scale: Number,
    numbers: tuple[Number, ...],
) -> None:
    """Fill the operand, the places, the state and the numbers, and start the row statistics."""
    x = inputs.x
    shape, all_valid = row_block(x.shape[1]), x.new_empty((), dtype=torch.bool)
    targets_kernel[shape.grid(x.shape[0])](
        x=as_matrix(x),
        weight=as_weights(inputs.weight),
        bias=as_vector(inputs.bias),
        classes=inputs.classes,
        labels=as_vector(labels),
        scale=as_option(scale),
        numbers=as_numbers(numbers),
        table=kept.numbers if numbers else None,
        operand=as_planes(kept.x_operand),
        places=kept.places,
        state=kept.state,
        stats=stats,
        all_valid=all_valid,
        batch=x.shape[0],
        weight_rows=inputs.weight.shape[0],
        count=inputs.count,
        first_class=plan.first_class,
        num_classes=plan.num_classes,
        ignore_index=plan.ignore_index,
        CENTERS=inputs.centers,
        NORMALIZE_X=plan.normalize_x,
        NORMALIZE_WEIGHT=plan.normalize_weight,
        TRUE_NORMS=plan.true_norms,
        **shape.options,
    )
    if labels is not None:
        _compat.assert_async(all_valid, checks.BAD_LABEL)
