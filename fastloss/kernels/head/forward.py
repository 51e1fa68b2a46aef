"""The order in which a head's forward kernels run."""

import torch
from torch import Tensor

from fastloss.core import outputs
from fastloss.core.checks import Number
from fastloss.core.plans import COUNT, FIELDS, HeadPlan
from fastloss.formulas.geometry import LOG2_E
from fastloss.kernels.common.arguments import ceil_div
from fastloss.kernels.common.device import check_runnable
from fastloss.kernels.gemm.matrix import multiply_into_matrix
from fastloss.kernels.head import buffers
from fastloss.kernels.head.buffers import Inputs, Kept
from fastloss.kernels.head.lse import BFLOAT16_REACH, allocate_tables, multiply_logits
from fastloss.kernels.head.merge import merge_tiles
from fastloss.kernels.head.rescale import rescale
from fastloss.kernels.head.state import INVERSE_SUM, OPERAND_FACTOR
from fastloss.kernels.head.targets import measure_targets
from fastloss.kernels.head.weights import Chunk, prepare_weights, prepared_chunks


def head_targets(plan: HeadPlan, results: list[Tensor], x: Tensor, weight: Tensor, labels: Tensor) -> None:
    check_runnable(x, weight, plan.product)
    if x.shape[0]:
        kept = buffers.allocate_kept(plan, x, buffers.choose_precision(plan, x.shape[1]), count=0, class_rows=0)
        measure_targets(plan, Inputs.of(x, weight, None, None), kept, results[0], labels=labels, scale=1.0, numbers=())


def allocate_head_forward(
    plan: HeadPlan, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None, *_: object
) -> list[Tensor]:
    count, centers = outputs.class_count(weight, classes), outputs.sub_centers(weight)
    precision = buffers.choose_precision(plan, x.shape[1])
    schedule = buffers.schedule(plan, x, count, centers, precision)
    return [
        *outputs.head_results(plan, x, weight),
        *buffers.allocate_kept(
            plan, x, precision, count=count, class_rows=count * centers if schedule.keeps_exponentials else 0
        ),
        *buffers.allocate_class_operands(plan, x, precision, count if schedule.keeps_weights else 0, centers),
    ]


def _offsets_are_zero(plan: HeadPlan, kept: Kept, scale: Number) -> bool:
    """Whether the host can tell, from the scale alone."""
    bounded = plan.normalize_x and not isinstance(scale, Tensor) and scale * LOG2_E * 1.01 < BFLOAT16_REACH.value
    return bounded and plan.formula is None and kept.exponentials.dtype == torch.bfloat16


def head_forward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    labels: Tensor | None,
    scale: Number,
    hard: Tensor | None,
    class_weights: Tensor | None,
    *numbers: Number,
) -> None:
    stats, predicted, logits, *saved = results
    check_runnable(x, weight, bias, scale, plan.product, *numbers)
    if not x.shape[0]:
        return
    inputs, (kept, operands) = Inputs.of(x, weight, bias, classes), buffers.unpack(saved)
    precision = buffers.kept_precision(kept)
    measure_targets(plan, inputs, kept, stats, labels=labels, scale=scale, numbers=numbers)
    for copy, given in ((kept.hard, hard), (kept.class_weights, class_weights)):
        if given is not None:
            copy.copy_(given)
    if plan.smooth and classes is not None:
        stats[COUNT] = (classes >= 0).sum()

    if operands is None:
        chunks = prepared_chunks(plan, inputs, precision)
    else:
        whole = Chunk(0, inputs.count, inputs.classes, operands)
        prepare_weights(plan, inputs, whole)
        chunks = iter([whole])
    tile_columns, unscaled = buffers.lse_tile(plan, x, inputs.centers, precision).columns, []
    for chunk in chunks:
        if plan.matrix:
            multiply_into_matrix(
                kept.x_operand,
                chunk.operands.forward,
                chunk.rows_of(logits, dim=1),
                row_factors=kept.state[OPERAND_FACTOR.value],
                column_factors=chunk.operands.factor,
            )
            continue
        tables = allocate_tables(plan, kept, tiles=ceil_div(chunk.count, tile_columns))
        exponentials = chunk.rows_of(kept.exponentials, inputs.centers, dim=1) if kept.exponentials.shape[1] else None
        multiply_logits(plan, inputs, kept, chunk, exponentials=exponentials, tables=tables)
        merge_tiles(plan, kept, chunk, tables, tile_columns=tile_columns, stats=stats, predicted=predicted)
        if exponentials is not None and not _offsets_are_zero(plan, kept, scale):
            unscaled.append((exponentials, tables.offsets))
    if plan.learned:
        stats[FIELDS : FIELDS + plan.learned] *= kept.state[INVERSE_SUM.value]
    for exponentials, offsets in unscaled:
        rescale(exponentials, offsets, kept.state, tile_rows=tile_columns * inputs.centers)
