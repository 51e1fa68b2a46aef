"""A head's buffers, and how they are fitted into the workspace.

The two large ones are the exponentials and the weights' operand, each with a row for every sub-center of every class
in use. The forward pass keeps both if they fit. If only the exponentials fit, each pass prepares the weights a chunk of
classes at a time. If not even they do, the backward pass computes them again for each chunk.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.core.outputs import class_count, sub_centers
from fastloss.core.plans import HeadPlan
from fastloss.kernels.common.arguments import padded
from fastloss.kernels.gemm import operands
from fastloss.kernels.gemm.operands import Precision
from fastloss.kernels.gemm.partials import partials_budget
from fastloss.kernels.gemm.tiles import Tile, tiles_for
from fastloss.kernels.head.state import PLACE_FIELDS, STATE_FIELDS

CHUNK_MULTIPLE = 256  # of a chunk's classes; every tile's width divides it
# With fewer features, bfloat16 cosines err by over 2% too often when one rival class decides the gradient.
_MIN_BFLOAT16_FEATURES = 512
_LEAST_CHUNKS_SHARE = 16  # the exponentials are kept only if that leaves room for this fraction of the weights


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor  # [C, D] or [C, K, D]
    bias: Tensor | None
    classes: Tensor | None  # the rows in use, ascending, then -1 as padding
    count: int  # type: ignore[assignment]  # of the classes in use
    centers: int

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None) -> "Inputs":
        listed = None if classes is None else classes.contiguous()
        return cls(x, weight, bias, listed, class_count(weight, classes), sub_centers(weight))


class ClassOperands(NamedTuple):
    """A chunk of classes as the products take them."""

    forward: Tensor  # [planes, classes x K, padded D]
    backward: Tensor  # the same in the backward dtype; empty if `forward` serves, or nothing needs it
    factor: Tensor  # 0-d. Times a float16 operand it is the weights as the logits see them; bfloat16 is not scaled.
    inverse_norms: Tensor  # [classes x K], NaN for a weight that is not finite
    biases: Tensor  # [classes], in base 2; -inf for padding


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass. What it does not keep has no rows."""

    x_operand: Tensor  # [planes, B, padded D]
    places: Tensor
    state: Tensor
    exponentials: Tensor  # [planes, classes x K, padded B], relative to each row's OFFSET
    numbers: Tensor  # [N, B], for a formula on the other classes
    hard: Tensor  # [k, B], places in the list of classes in use
    class_weights: Tensor  # [classes]


def choose_precision(plan: HeadPlan, features: int) -> Precision:
    if plan.product == torch.bfloat16:
        narrow_cosines = plan.normalize_x and not plan.matrix and features < _MIN_BFLOAT16_FEATURES
        return operands.FLOAT16_THEN_BFLOAT16 if narrow_cosines else operands.BFLOAT16
    return operands.FLOAT16 if plan.product == torch.float16 else operands.full_precision()


def kept_precision(kept: Kept) -> Precision:
    """The forward pass's, even if TF32 has been switched since."""
    return Precision(kept.x_operand.dtype, kept.exponentials.dtype, split=kept.x_operand.shape[0] > 1)


def unpack(saved: Sequence[Tensor]) -> tuple[Kept, ClassOperands | None]:
    weights = ClassOperands(*saved[len(Kept._fields) :])
    return Kept(*saved[: len(Kept._fields)]), weights if weights.biases.shape[0] else None


def lse_tile(plan: HeadPlan, x: Tensor, centers: int, precision: Precision) -> Tile:
    tiles = tiles_for(x)
    if plan.formula is not None:  # its terms and slopes take as many registers
        return tiles.narrow
    if precision.split:
        return tiles.small if centers == 1 else tiles.narrow
    return tiles.roomy if centers == 1 else tiles.sub_centers


def smooths_in_rank_one(plan: HeadPlan, centers: int) -> bool:
    """Whether label smoothing adds one number a row to the gradient of every logit, which needs no pass of its own."""
    return plan.smooth and centers == 1 and plan.filter_above == math.inf and plan.formula is None and not plan.weighted


class Schedule(NamedTuple):
    chunk: int  # classes at a time
    keeps_exponentials: bool
    keeps_weights: bool


def schedule(plan: HeadPlan, x: Tensor, count: int, centers: int, precision: Precision) -> Schedule:
    (batch, features), element = x.shape, 4 if precision.split else 2
    copies = 2 if plan.keeps and precision.forward != precision.backward else 1
    # Bytes for each class.
    weights = centers * (copies * element * padded(features) + 4) + 4
    exponentials = centers * element * padded(batch)
    table_count = 2 + plan.smooth * (1 + (plan.formula is not None)) + 2 * plan.stats + plan.number_slopes
    tables = table_count * 4 * padded(batch, 64) // lse_tile(plan, x, centers, precision).columns
    room = plan.workspace - partials_budget(plan.workspace)

    if plan.keeps and plan.smooth == smooths_in_rank_one(plan, centers):
        # The tables are gone before the partial sums come.
        left = min(room, plan.workspace - count * tables) - count * exponentials
        if left >= count * weights:
            return Schedule(count, keeps_exponentials=True, keeps_weights=True)
        chunk = left // weights // CHUNK_MULTIPLE * CHUNK_MULTIPLE
        if chunk * _LEAST_CHUNKS_SHARE >= count:
            return Schedule(chunk, keeps_exponentials=True, keeps_weights=False)
    chunk = max(room // (weights + exponentials + tables) // CHUNK_MULTIPLE, 1) * CHUNK_MULTIPLE
    return Schedule(min(chunk, count), keeps_exponentials=False, keeps_weights=plan.keeps and chunk >= count)


def allocate_kept(plan: HeadPlan, x: Tensor, precision: Precision, *, count: int, class_rows: int) -> Kept:
    batch, features = x.shape
    return Kept(
        x_operand=precision.operand(x, batch, features, forward=True, left=True),
        places=x.new_empty((PLACE_FIELDS, batch), dtype=torch.int64),
        state=x.new_empty((STATE_FIELDS, batch), dtype=torch.float32),
        exponentials=precision.operand(x, class_rows, batch, forward=False),
        numbers=x.new_empty((plan.table_rows, batch), dtype=torch.float32),
        hard=x.new_empty((plan.hard_k, batch), dtype=torch.int32),
        class_weights=x.new_empty(count if plan.weighted else 0, dtype=torch.float32),
    )


def allocate_class_operands(plan: HeadPlan, x: Tensor, precision: Precision, count: int, centers: int) -> ClassOperands:
    rows, features = count * centers, x.shape[1]
    differs = plan.keeps and precision.forward != precision.backward
    return ClassOperands(
        forward=precision.operand(x, rows, features, forward=True),
        backward=precision.operand(x, rows if differs else 0, features, forward=False),
        factor=x.new_empty((), dtype=torch.float32),
        inverse_norms=x.new_empty(rows, dtype=torch.float32),
        biases=x.new_empty(count, dtype=torch.float32),
    )
