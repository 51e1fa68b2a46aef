"""The classes in use as an operand: gathered, normalised and rounded in one pass.

After it every stride, dtype and list of classes looks alike.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.plans import HeadPlan
from fastloss.formulas import geometry
from fastloss.kernels.common import xp
from fastloss.kernels.common.arguments import Constant, Vector, Weights, as_vector, as_weights, block, weight_at
from fastloss.kernels.common.rows import divisor, row_block
from fastloss.kernels.gemm.operands import Planes, Precision, as_planes, headroom, power_of_two, store_planes
from fastloss.kernels.head.buffers import ClassOperands, Inputs, allocate_class_operands, schedule

LOG2_E = Constant(geometry.LOG2_E)


@triton.jit
def class_ids(classes: tl.tensor, slots: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The weight's rows at these places in the list of classes in use, and which of them are not padding."""
    if classes is not None:
        slots = tl.load(classes + slots, valid, -1)
        valid = slots >= 0
    return slots, valid


@triton.jit(do_not_specialize=["count"])
def norms_kernel(
    weight: Weights,
    classes: tl.tensor,
    norms: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """0 for a weight that is not finite, which must not decide how the others are scaled."""
    slots, features = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, FEATURES)[None, :]
    ids, used = class_ids(classes, slots, slots < count)
    norm = xp.row_norm(tl.load(weight_at(weight, ids, 0, features), used & (features < D), 0.0).to(tl.float32))
    tl.store(norms + slots, tl.where(norm < float("inf"), norm, 0.0), slots < count)


@triton.jit(do_not_specialize=["count"])
def weights_kernel(
    weight: Weights,
    bias: Vector,
    classes: tl.tensor,
    longest: tl.tensor,
    forward: Planes,
    backward: Planes,
    factor: tl.tensor,
    inverse_norms: tl.tensor,
    biases: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    CENTERS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows, features = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, FEATURES)[None, :]
    slots, center = rows // CENTERS, rows % CENTERS
    valid = slots < count
    ids, used = class_ids(classes, slots, valid)
    values = tl.load(weight_at(weight, ids, center, features), used & (features < D), 0.0).to(tl.float32)
    norm = xp.row_norm(values)
    inverse = 1.0 / divisor(norm)
    values *= inverse if NORMALIZE else 1.0 + norm * 0.0

    # One scale for all rows, as dx sums over them.
    scale = tl.full([], headroom(forward.data.dtype.element_ty), tl.float32)
    if longest is not None:
        scale *= power_of_two(tl.load(longest))[1]
    length = scale if NORMALIZE else 2.0 * scale * power_of_two(norm)[0]
    inside = valid & (features < forward.row_stride)
    store_planes(forward, rows, features, values * scale, inside, length)
    if backward.data is not None:
        store_planes(backward, rows, features, values, inside)

    class_bias = tl.zeros([ROWS, 1], tl.float32)
    if bias is not None:
        class_bias = tl.load(bias.data + ids * bias.stride, used, 0.0).to(tl.float32) * LOG2_E
    tl.store(biases + slots, tl.where(used, class_bias, -float("inf")), valid & (center == 0))
    tl.store(inverse_norms + rows, inverse, valid)
    if tl.program_id(0) == 0:
        tl.store(factor, 1.0 / scale)


class Chunk(NamedTuple):
    first: int  # its place in the list of classes in use
    count: int  # type: ignore[assignment]
    classes: Tensor | None  # its part of that list, if there is one
    operands: ClassOperands

    @property
    def backward_operand(self) -> Tensor:
        return self.operands.backward if self.operands.backward.shape[1] else self.operands.forward

    def rows_of(self, tensor: Tensor, centers: int = 1, dim: int = 0) -> Tensor:
        """Its part of a tensor that covers all the classes in use."""
        whole = tensor.shape[dim] == self.count * centers
        return tensor if whole else tensor.narrow(dim, self.first * centers, self.count * centers)

    def part(self, start: int, most: int) -> "Chunk":
        """Up to `most` of its classes."""
        own, operands = slice(start, min(start + most, self.count)), self.operands
        centers = operands.forward.shape[1] // self.count
        rows = slice(own.start * centers, own.stop * centers)
        operands = operands._replace(
            forward=operands.forward[:, rows],
            backward=operands.backward[:, rows],
            inverse_norms=operands.inverse_norms[rows],
            biases=operands.biases[own],
        )
        return Chunk(
            self.first + start, own.stop - start, None if self.classes is None else self.classes[own], operands
        )


def prepare_weights(plan: HeadPlan, inputs: Inputs, chunk: Chunk) -> None:
    weight, bias, out = inputs.weight, inputs.bias, chunk.operands
    if chunk.classes is None:
        weight, bias = chunk.rows_of(weight), None if bias is None else chunk.rows_of(bias)
    # Weights stored [D, C] need more rows at a time, to be read in runs.
    shape, longest = row_block(weight.shape[-1], 4096 if weight.stride(-1) == 1 else 8192), None
    grid = shape.grid(chunk.count * inputs.centers)
    if not plan.normalize_weight and out.forward.dtype == torch.float16:
        norms = torch.empty_like(out.biases)
        norms_kernel[grid](
            weight=as_weights(weight), classes=chunk.classes, norms=norms, count=chunk.count, **shape.options
        )
        longest = norms.amax()
    weights_kernel[grid](
        weight=as_weights(weight),
        bias=as_vector(bias),
        classes=chunk.classes,
        longest=longest,
        forward=as_planes(out.forward),
        backward=as_planes(out.backward if out.backward.shape[1] else None),
        factor=out.factor,
        inverse_norms=out.inverse_norms,
        biases=out.biases,
        count=chunk.count,
        CENTERS=inputs.centers,
        NORMALIZE=plan.normalize_weight,
        **shape.options,
    )


def prepared_chunks(plan: HeadPlan, inputs: Inputs, precision: Precision) -> Iterator[Chunk]:
    """Chunk after chunk, in one set of buffers."""
    size = schedule(plan, inputs.x, inputs.count, inputs.centers, precision).chunk
    buffers = allocate_class_operands(plan, inputs.x, precision, size, inputs.centers)
    for first in range(0, inputs.count, size):
        chunk = Chunk(first, size, None if inputs.classes is None else inputs.classes[first : first + size], buffers)
        if first + size > inputs.count:
            chunk = chunk.part(0, inputs.count - first)
        prepare_weights(plan, inputs, chunk)
        yield chunk
