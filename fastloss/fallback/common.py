"""Small operations that heads and pairs share. None of them waits for a GPU."""

import torch
from torch import Tensor

from fastloss.core.checks import Number
from fastloss.fallback import cpu
from fastloss.formulas import xp
from fastloss.formulas.geometry import divisor

_HOST = "cpu"


def on_host(tensor: Tensor) -> bool:
    """Whether the values may steer the code. Elsewhere, reading them would wait for the device."""
    return tensor.device.type == _HOST


def tile_elements(like: Tensor) -> int:
    """How large a tile should be: within the cache on CPU, and long beside a launch elsewhere."""
    return 2**20 if on_host(like) else 2**27


def as_tensor(option: Number, like: Tensor) -> Tensor:
    """With the dtype and device of `like`. `torch.as_tensor` would copy from the host, which waits."""
    return option.to(like.dtype) if isinstance(option, Tensor) else like.new_full((), option)


def own_copy(terms: Tensor, scores: Tensor, *others: object) -> Tensor:
    """A formula's terms as a tensor that may be overwritten: they can be its input, a slope, or one number a row."""
    shared = terms.shape != scores.shape or any(terms is other for other in (scores, *others))
    return terms.expand_as(scores).clone() if shared else terms


def mask_or_none(mask: Tensor) -> Tensor | None:
    """None where the host can see that the mask marks nothing."""
    return None if on_host(mask) and not mask.any() else mask


def zero_rows(values: Tensor, mask: Tensor | None) -> Tensor:
    """The values with zeros in the marked rows, even where they held NaN."""
    return values if mask is None else torch.where(mask.reshape(-1, *[1] * (values.ndim - 1)), 0.0, values)


def add_rows(out: Tensor, rows: Tensor, values: Tensor) -> None:
    """out[rows] += values, with the same bits every time, and one rounding for a repeated row."""
    if out.dtype != values.dtype:
        slots = torch.searchsorted(rows.sort().values, rows)
        sums = torch.zeros_like(values)
        add_rows(sums, slots, values)
        out[rows] = (out[rows] + sums[slots]).to(out.dtype)
    elif on_host(out):
        out.index_add_(0, rows, values)
    else:  # on CUDA this sorts, where index_add_ uses atomics
        out.index_put_((rows,), values, accumulate=True)


def divisors_of(vectors: Tensor, normalize: bool = True) -> Tensor:
    """[N, 1]: what each row is divided by. NaN for a row that is not finite."""
    norm = xp.row_norm(vectors)
    return divisor(norm) if normalize else norm * 0.0 + 1.0


def argmin(values: Tensor) -> Tensor:
    """The first place of the least value along the last dimension, which is kept."""
    return cpu.first_minimum(values) if on_host(values) else values.argmin(-1, keepdim=True)


def sorted_rows(distances: Tensor) -> tuple[Tensor, Tensor]:
    if on_host(distances) and distances.dtype == torch.float32:
        return cpu.sorted_rows(distances)
    return distances.sort(dim=1, stable=True)


def sorted_values(values: Tensor) -> Tensor:
    return cpu.sorted_values(values) if on_host(values) else values.sort().values
