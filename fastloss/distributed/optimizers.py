"""Whether saved state suits an optimizer. `load_state_dict` takes another kind's, and the next step fails."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer


def check_state(name: str, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    groups, kind = saved["param_groups"], type(optimizer).__name__
    own, theirs = ([len(group["params"]) for group in side] for side in (optimizer.param_groups, groups))
    if own != theirs:
        raise ValueError(f"{name} has groups of {own} parameters, and the checkpoint's {theirs}")
    loaded = groups[0] | {"params": []}
    with suppress(Exception):
        _probe(optimizer, loaded)  # fills in the options that are newer than the checkpoint
    for option, default in optimizer.defaults.items():
        if default is not None and not isinstance(default, bool) and option not in loaded:
            raise ValueError(f"the checkpoint's {name} has no {option!r}, which {kind} needs")
    for live, group in zip(optimizer.param_groups, groups, strict=True):
        for parameter, index in zip(live["params"], group["params"], strict=True):
            if found := _fields(saved["state"].get(index, {})):
                if (needed := _fields_kept(optimizer, group, parameter.dim())) and needed != found:
                    raise ValueError(f"the checkpoint's {name} keeps {found}, and {kind} needs {needed}")
                break


def _probe(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """One of its kind, with this group and no state."""
    probe = object.__new__(type(optimizer))
    probe.__setstate__({"defaults": optimizer.defaults, "state": defaultdict(dict), "param_groups": [group]})
    return probe


def _fields(state: dict[str, Any]) -> list[str]:
    return sorted(field for field, value in state.items() if value is not None)


def _fields_kept(optimizer: Optimizer, group: dict[str, Any], dimensions: int) -> list[str]:
    """Those that one step of a copy leaves, on a tiny parameter with these options; none if it cannot step so."""
    parameter = torch.ones((2,) * dimensions, device="cpu", requires_grad=True)
    options = optimizer.defaults | group | {"params": [parameter], "fused": None, "capturable": False}
    for sparse in (False, True):
        with suppress(Exception):
            parameter.grad = torch.ones_like(parameter).to_sparse(1) if sparse else torch.ones_like(parameter)
            probe = _probe(optimizer, options)
            probe.step()
            return _fields(probe.state[parameter])
    return []
