"""An optimizer's rule on some rows of a parameter, in one pass."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastloss.core.outputs import sub_centers
from fastloss.core.plans import RowUpdate
from fastloss.formulas.updates import Coefficients
from fastloss.kernels.common.arguments import Option, Weights, as_option, as_weights, block, weight_at
from fastloss.kernels.common.device import check_runnable
from fastloss.kernels.common.lowering import lowered
from fastloss.kernels.common.rows import row_block
from fastloss.kernels.common.scatter import SummedRows, load_summed
from fastloss.kernels.head.weights import class_ids


class Stepped(NamedTuple):
    """A `RowUpdate` as a kernel takes it."""

    tensors: tuple[Weights | None, ...]
    coefficients: Coefficients
    skip: Any
    classes: Any  # the rows to step; None if they are in order


def update_arguments(update: RowUpdate, classes: Tensor | None) -> dict[str, Any]:
    """A kernel's `stepped` and `RULE`."""
    stepped = Stepped(
        tensors=tuple(map(as_weights, update.tensors)),
        coefficients=Coefficients._make(map(as_option, update.coefficients)),
        skip=update.skip,
        classes=classes,
    )
    return {"stepped": stepped, "RULE": lowered(update.rule)}


@triton.jit
def _number(option: Option) -> tl.tensor:
    return tl.cast(option.number if option.data is None else tl.load(option.data), tl.float32)


@triton.jit
def read_coefficients(by: Coefficients) -> Coefficients:
    return Coefficients(
        step=_number(by.step),
        decay=_number(by.decay),
        momentum=_number(by.momentum),
        share=_number(by.share),
        square_momentum=_number(by.square_momentum),
        square_share=_number(by.square_share),
        root_correction=_number(by.root_correction),
        eps=_number(by.eps),
    )


class Place(NamedTuple):
    """A block's elements in the weight, and so in its state."""

    classes: Any
    centers: Any
    features: Any
    inside: Any


@triton.jit
def place_of(stepped: Stepped, rows: tl.tensor, features: tl.tensor, valid: tl.tensor, CENTERS: tl.constexpr) -> Place:
    """`rows` count the sub-centers of the classes in use. In a step that is skipped, nothing is inside."""
    if stepped.skip is not None:
        valid &= tl.load(stepped.skip) == 0
    classes, used = class_ids(stepped.classes, rows // CENTERS, valid)
    return Place(classes=classes, centers=rows % CENTERS, features=features, inside=used)


@triton.jit
def load_rows(stepped: Stepped, place: Place, D: tl.constexpr) -> tl.tuple:
    values = ()
    for number in tl.static_range(len(stepped.tensors)):
        pointers = weight_at(stepped.tensors[number], place.classes, place.centers, place.features)
        loaded = tl.load(pointers, place.inside & (place.features < D), 0.0).to(tl.float32)
        values = values + (loaded,)  # type: ignore[assignment]  # noqa: RUF005
    return values


@triton.jit
def store_rows(stepped: Stepped, place: Place, values: tl.tuple, D: tl.constexpr) -> None:
    tl.debug_barrier()  # after a change of layout, a thread may store what another loads
    for number in tl.static_range(len(stepped.tensors)):
        pointers = weight_at(stepped.tensors[number], place.classes, place.centers, place.features)
        tl.store(pointers, values[number].to(pointers.dtype.element_ty), place.inside & (place.features < D))


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    stepped: Stepped,
    gradient: Weights,
    targets: SummedRows,
    count: tl.tensor,
    RULE: tl.constexpr,
    D: tl.constexpr,
    CENTERS: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows, features = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, FEATURES)[None, :]
    place = place_of(stepped, rows, features, rows < count, CENTERS)
    before = load_rows(stepped, place, D)
    pointers = weight_at(gradient, rows // CENTERS, place.centers, features)
    values = tl.load(pointers, place.inside & (features < D), 0.0).to(tl.float32)
    if targets is not None:
        values += load_summed(targets, rows, features, place.inside, D)
    store_rows(stepped, place, RULE(before, values, read_coefficients(stepped.coefficients)), D)


def update_rows(update: RowUpdate, gradient: Tensor, *, rows: Tensor | None, targets: SummedRows | None = None) -> None:
    """The gradient holds these rows of the weight, which are distinct or -1, or else its rows in order."""
    check_runnable(gradient)
    # Weights stored [D, C] need more rows at a time, to be read in runs.
    shape = row_block(gradient.shape[-1], 2048 if update.tensors[0].stride(-1) == 1 else 4096)
    centers = sub_centers(gradient)
    update_kernel[shape.grid(len(gradient) * centers)](
        gradient=as_weights(gradient),
        targets=targets,
        count=len(gradient) * centers,
        CENTERS=centers,
        **update_arguments(update, rows),
        **shape.options,
    )
