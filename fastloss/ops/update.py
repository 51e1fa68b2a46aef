"""An optimizer's update for a gradient that is in memory."""

from torch import Tensor

from fastloss import _compat, settings
from fastloss.core.plans import RowUpdate
from fastloss.ops.operators import run_in_place


def update_rows(update: RowUpdate, gradient: Tensor) -> None:
    """Every row, or those that a sparse gradient holds."""
    rows, values = _distinct_rows(gradient) if gradient.is_sparse else (None, gradient)
    if not values.numel():
        return
    if values.dim() == 1:
        update, values = update._replace(tensors=tuple(tensor[:, None] for tensor in update.tensors)), values[:, None]
    run_in_place(settings.backend_for(values, values.dtype), "update_rows", values, update, values, rows=rows)


def _distinct_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    rows = _compat.sparse_indices(gradient)[0]
    # Autograd forgets that a gradient's rows are distinct, and coalescing would copy them all.
    if not (gradient.is_coalesced() or (rows[1:] > rows[:-1]).all()):
        gradient = gradient.coalesce()
    return _compat.sparse_indices(gradient)[0].contiguous(), _compat.sparse_values(gradient)
