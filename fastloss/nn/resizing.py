"""Giving a module's parameters other classes, and their optimizer's state with them."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fastloss.core import checks
from fastloss.distributed.exchange import Group
from fastloss.distributed.shards import Shard, local


class Move(NamedTuple):
    """New class i is old class `sources[i]`. Any classes past those are fresh."""

    sources: Tensor  # on the host
    old: list[Shard]  # each rank's
    new: list[Shard]
    group: "Group | None"

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def fresh(self) -> range:
        """This rank's fresh classes, counted from the first of any rank."""
        rows, kept = self.new[self.rank].rows, len(self.sources)
        return range(max(rows.start - kept, 0), max(rows.stop - kept, 0))

    def apply(self, tensor: Tensor, fresh: Tensor | float) -> Tensor:
        """A tensor with a row for each class, as it is afterwards. Ranks exchange only the rows that they keep."""
        old, shard = local(tensor.detach()), self.new[self.rank]
        rows, wanted = old.new_empty((shard.size, *old.shape[1:])), self.sources[shard.rows]
        if self.group is None:
            torch.index_select(old, 0, wanted.to(old.device), out=rows[: len(wanted)])
        else:
            first, size, _ = self.old[self.rank]
            places = (self.sources[other.rows] - first for other in self.new)
            asked = [own[(own >= 0) & (own < size)] for own in places]
            owners = torch.searchsorted(wanted.new_tensor([s.first for s in self.old]), wanted, right=True) - 1
            received, sent = torch.empty_like(rows[: len(wanted)]), old[torch.cat(asked).to(old.device)].contiguous()
            counts = owners.bincount(minlength=len(self.old)).tolist()
            dist.all_to_all_single(received, sent, counts, [len(ids) for ids in asked], self.group)
            rows[owners.argsort(stable=True).to(old.device)] = received
        rows[len(wanted) :] = fresh
        if not checks.is_dtensor(tensor):
            return rows
        whole: Any = tensor.detach()
        layout = {"shape": torch.Size([shard.num_classes, *rows.shape[1:]]), "stride": rows.stride()}
        return type(whole).from_local(rows, whole.device_mesh, whole.placements, **layout)


def state_by_class(optimizer: Optimizer, parameter: Tensor) -> dict[str, float]:
    """The fields of a parameter's state that have a row for each class, and what a fresh row starts at."""
    group = next((g for g in optimizer.param_groups if any(p is parameter for p in g["params"])), {})
    # Adagrad and Rprop are the two in torch.optim whose state does not start at 0.
    starts = {"sum": group.get("initial_accumulator_value", 0.0), "step_size": float(group.get("lr", 0.0))}
    fields = {}
    for field, value in optimizer.state.get(parameter, {}).items():
        shape = value.shape if isinstance(value, Tensor) else ()
        alike = len(shape) == parameter.dim()
        if alike and shape[:1] == parameter.shape[:1]:
            fields[field] = starts.get(field, 0.0)
        elif isinstance(value, list) or (shape and not (alike and shape[:1] == (1,))):
            raise ValueError(
                f"{type(optimizer).__name__}'s {field!r} has no row for each class, so it cannot follow them: "
                "leave optimizer out, and build a new one"
            )
    return fields


def replace_values(parameter: nn.Parameter, values: Tensor) -> None:
    """The parameter stays the same object, so that whatever holds it goes on training it."""
    parameter.grad = None
    if checks.is_dtensor(parameter):
        other = nn.Parameter(values, parameter.requires_grad)
        vars(other).update(vars(parameter))
        torch.utils.swap_tensors(parameter, other)
    else:
        # A live graph keeps the node that accumulates gradients, and its shape. Only a new dtype makes another.
        parameter.data = values.new_empty(0, dtype=torch.float16 if values.itemsize > 2 else torch.float32)
        parameter.data = values
