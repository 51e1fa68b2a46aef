"""An optimizer's rule on some rows of a parameter, a cache-sized piece at a time."""

import torch
from torch import Tensor

from fastloss.core.plans import RowUpdate, accumulator
from fastloss.fallback.common import mask_or_none, tile_elements


def update_rows(update: RowUpdate, gradient: Tensor, *, rows: Tensor | None, first: int = 0) -> None:
    """The gradient holds these rows of the weight, which are distinct and then -1, or else its rows from `first` on."""
    size = max(tile_elements(gradient) // 8 // gradient[0].numel(), 1)
    for start in range(0, len(gradient), size):
        piece = gradient[start : start + size].to(accumulator(update.tensors[0].dtype))
        if rows is None:
            views = [tensor[first + start : first + start + len(piece)] for tensor in update.tensors]
            for view, values in zip(views, _stepped(update, views, piece), strict=True):
                view.copy_(values)
        else:
            _update_listed(update, piece, rows[start : start + size])


def _update_listed(update: RowUpdate, gradient: Tensor, rows: Tensor) -> None:
    if (padding := mask_or_none(rows < 0)) is not None:
        # Padding repeats the first row, so both write the same values. If that is padding too, they are the old ones.
        source = torch.arange(len(rows), device=rows.device).masked_fill_(padding, 0)
        rows, gradient = rows[source].clamp_(min=0), gradient[source]
        update = update._replace(skip=padding[0] if update.skip is None else update.skip + padding[0])
    before = [tensor.index_select(0, rows) for tensor in update.tensors]
    for tensor, values in zip(update.tensors, _stepped(update, before, gradient), strict=True):
        tensor.index_copy_(0, rows, values.to(tensor.dtype))


def _stepped(update: RowUpdate, before: list[Tensor], gradient: Tensor) -> list[Tensor]:
    before = [values.to(gradient.dtype) for values in before]
    after = update.rule(before, gradient, update.coefficients)
    if update.skip is None:
        return after
    return [torch.where(update.skip != 0, old, new) for old, new in zip(before, after, strict=True)]
