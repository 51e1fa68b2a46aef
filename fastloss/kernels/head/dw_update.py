"""G.T @ x with the optimizer's update as its epilogue, so that the weights' gradient never reaches memory.

The Jacobian needs whole rows, and takes them from the weights that the update loads anyway. Where one block cannot span
a row, or the update would not fit its registers, the gradient goes through a small buffer instead, a piece at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.outputs import sub_centers
from fastloss.core.plans import HeadPlan, RowUpdate
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import ceil_div
from fastloss.kernels.common.rows import tangent
from fastloss.kernels.common.scatter import SummedRows, load_summed
from fastloss.kernels.gemm.loop import Window, gemm_arguments, product
from fastloss.kernels.gemm.partials import partials_budget
from fastloss.kernels.head.buffers import CHUNK_MULTIPLE
from fastloss.kernels.head.dw import GROUPS, dw_tile, gradient_groups, multiply_dw, sums_in_runs
from fastloss.kernels.head.gradient import WeightedX
from fastloss.kernels.head.update import (
    Stepped,
    load_rows,
    place_of,
    read_coefficients,
    store_rows,
    update_arguments,
    update_rows,
)
from fastloss.kernels.head.weights import Chunk

_MOST_TENSORS = 3  # the weight and its state


@triton.jit(do_not_specialize=["batch", "count"])
def dw_update_kernel(
    left: tl.tuple,
    right: tl.tuple,
    factor: tl.tensor,
    shift: tl.tensor,
    inverse_norms: tl.tensor,
    targets: SummedRows,
    stepped: Stepped,
    batch: tl.tensor,
    count: tl.tensor,
    RULE: tl.constexpr,
    D: tl.constexpr,
    CENTERS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = GEMM.rows // GROUPS
    spans = tl.cdiv(D, GEMM.columns)
    row, column = tl.program_id(0) // spans * GEMM.rows, tl.program_id(0) % spans * GEMM.columns
    window = Window(row=row, column=column, rows=count, columns=D, depth=batch, right_offset=0)
    features = column + tl.arange(0, GEMM.columns)[None, :]
    groups = gradient_groups(product(left, right, window, 0, batch, GEMM), factor, shift, features, D)
    by = read_coefficients(stepped.coefficients)
    for group in tl.static_range(GROUPS):
        rows = row + group * GROUP + tl.arange(0, GROUP)[:, None]
        place = place_of(stepped, rows, features, rows < count, CENTERS)
        before = load_rows(stepped, place, D)
        inverse = tl.load(inverse_norms + rows, place.inside, 0.0)
        own = load_summed(targets, rows, features, place.inside, D)
        gradient = groups[group]
        if NORMALIZE:
            unit = before[0] * inverse
            gradient = tangent(gradient, unit, xp.row_dot(gradient, unit), inverse)
        gradient = tl.where(inverse == inverse, gradient, 0.0) + own
        store_rows(stepped, place, RULE(before, gradient, by), D)


def update_chunk(
    plan: HeadPlan, update: RowUpdate, chunk: Chunk, *, gradient: Tensor, weighted: WeightedX, targets: SummedRows
) -> None:
    """Step the chunk's rows. The gradient's operand is the chunk's own, and `targets` cover all the classes in use."""
    weight, in_runs = update.tensors[0], sums_in_runs(weighted)
    centers, features = sub_centers(weight), weight.shape[-1]
    tile = dw_tile(weight, features, whole_rows=plan.normalize_weight, in_runs=in_runs)
    has_registers = weight.stride(-1) == 1 and len(update.tensors) <= _MOST_TENSORS
    if not has_registers or (plan.normalize_weight and features > tile.columns):
        return _update_in_pieces(plan, update, chunk, gradient=gradient, weighted=weighted, targets=targets)
    dw_update_kernel[(ceil_div(chunk.count * centers, tile.rows) * ceil_div(features, tile.columns),)](
        factor=weighted.factor,
        shift=weighted.shift,
        inverse_norms=chunk.operands.inverse_norms,
        targets=targets._replace(entries=chunk.rows_of(targets.entries, centers)),
        batch=weighted.operand.shape[1],
        count=chunk.count * centers,
        D=features,
        CENTERS=centers,
        NORMALIZE=plan.normalize_weight,
        **update_arguments(_of_chunk(update, chunk), chunk.classes),
        **gemm_arguments(gradient, weighted.operand, tile, in_runs=in_runs),
    )


def _of_chunk(update: RowUpdate, chunk: Chunk) -> RowUpdate:
    return update if chunk.classes is not None else update._replace(tensors=tuple(map(chunk.rows_of, update.tensors)))


def _update_in_pieces(
    plan: HeadPlan, update: RowUpdate, chunk: Chunk, *, gradient: Tensor, weighted: WeightedX, targets: SummedRows
) -> None:
    shape, centers = update.tensors[0].shape[1:], sub_centers(update.tensors[0])
    size = max(partials_budget(plan.workspace) // (4 * shape.numel()) // CHUNK_MULTIPLE, 1) * CHUNK_MULTIPLE
    buffer = gradient.new_empty((min(size, chunk.count), *shape), dtype=torch.float32)
    for start, operand in zip(range(0, chunk.count, size), gradient.split(size * centers, dim=1), strict=True):
        piece = chunk.part(start, size)
        dw = buffer[: piece.count]
        multiply_dw(operand, weighted, piece, dw, normalize=plan.normalize_weight, classes=None)
        own = targets._replace(entries=piece.rows_of(targets.entries, centers))
        update_rows(_of_chunk(update, piece), dw, rows=piece.classes, targets=own)
