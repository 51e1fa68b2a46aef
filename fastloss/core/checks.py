"""Argument checks. Each error names the argument, what came and what is wanted."""

import math
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from fastloss import _compat
from fastloss.core import capture
from fastloss.core.capture import LiveNumber
from fastloss.core.forcing import forced_backend

Labels = Tensor | Sequence[int] | np.ndarray
Number = float | Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_ROWS = 2**30  # of one tensor: the kernels and the sampler count rows in 32 bits
REDUCTIONS = ("mean", "sum", "none")


class Rule(NamedTuple):
    """What a numeric option must satisfy. `holds` takes floats and tensors alike."""

    wanted: str
    holds: Callable[[Any], Any]


FINITE = Rule("finite", lambda v: abs(v) < math.inf)
POSITIVE = Rule("positive and finite", lambda v: (v > 0) & (v < math.inf))
NON_NEGATIVE = Rule("at least 0 and finite", lambda v: (v >= 0) & (v < math.inf))
AT_LEAST_ONE = Rule("at least 1 and finite", lambda v: (v >= 1) & (v < math.inf))
FRACTION = Rule("between 0 and 1", lambda v: (v >= 0) & (v <= 1))
ANGLE = Rule("an angle in radians, between -pi and pi (28.6 degrees is 0.5)", lambda v: abs(v) < math.pi)


class Checked(NamedTuple):
    """A module's option, which met this rule when it was set."""

    number: LiveNumber | Tensor
    rule: Rule


def is_dtensor(value: object) -> bool:
    """Without importing DTensor, which is slow."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def _readable(tensor: Tensor) -> bool:
    """Whether the host may look at the values. Forced to Triton, CPU tensors stand in for CUDA's."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and forced_backend() != "triton"


def require(condition: Tensor, message: str) -> None:
    """Fail unless every element holds: at once on CPU, and with no wait on other devices."""
    if not _readable(condition):
        _compat.assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def first_derivative() -> None:
    """For a backward pass that cannot itself be differentiated."""
    if torch.is_grad_enabled():
        raise RuntimeError("fastloss has no second derivatives: call backward without create_graph=True")


def choice(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(repr(o) for o in options)}, got {value!r}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {type(value).__name__}")


def integer(name: str, value: Any, at_least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if at_least is not None and value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}")
    return int(value)


def constant(name: str, value: Any, rule: Rule = FINITE) -> float:
    """An option that must be a plain number."""
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not rule.holds(value):
        raise ValueError(f"{name} must be {rule.wanted}, got {value}")
    return float(value)


def number(
    name: str, value: Number | Checked, x: Tensor, rule: Rule, *, per_row: bool = False, learnable: bool = False
) -> Number:
    """An option that may be a number or a tensor of one, or with `per_row` a [B] tensor."""
    if isinstance(value, Checked):
        return _module_option(name, value, x, rule)
    if not isinstance(value, Tensor):
        return constant(name, value, rule)
    if value.dtype == torch.bool or value.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
    if is_dtensor(value):
        value = cast(Tensor, value.full_tensor())  # type: ignore[attr-defined]
    if value.shape == (1,) and not (per_row and x.shape[0] == 1):  # FSDP2 takes no 0-d parameter
        value = value.reshape(())
    if value.dim() and not (per_row and value.shape == x.shape[:1]):
        wanted = f"0-d or of shape [{x.shape[0]}]" if per_row else "0-d"
        raise ValueError(f"{name} must be a number or a tensor that is {wanted}, got shape {list(value.shape)}")
    if value.requires_grad and not learnable:
        raise ValueError(f"{name} gets no gradient, but the tensor given requires one; detach it")
    if not value.dim():  # a row's own value may come from an ignored or NaN row, and then decides nothing
        require(rule.holds(value), f"{name} must be {rule.wanted}")
        if value.is_cpu and not x.is_cpu:  # as a number it needs no copy, which would wait for the device
            capture.refuse_host_tensor(name)
            return value.to(x.device) if value.requires_grad or torch.compiler.is_compiling() else float(value)
    elif rule is not FINITE:
        require(rule.holds(value) | ~value.isfinite(), f"{name} must be {rule.wanted}")
    same_device(name, value, x)
    return value


def _module_option(name: str, option: Checked, x: Tensor, rule: Rule) -> Number:
    live = option.number
    if isinstance(live, Tensor):
        return live
    if _readable(x) or capture.exporting():
        return live.value if rule is option.rule else constant(name, live.value, rule)
    tensor = live.beside(x)
    if rule is not option.rule and (torch.compiler.is_compiling() or capture.capturing()):  # replays must check too
        require(rule.holds(tensor), f"{name} must be {rule.wanted}")
    elif rule is not option.rule:
        constant(name, live.value, rule)
    return tensor


def same_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on {x.device}, as the embeddings are, got {tensor.device}")


def floats(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}")
    if is_dtensor(value):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor; only the weights of a head's loss may be one")


def _row_limit(name: str, value: Tensor) -> None:
    if not capture.exporting() and value.shape[0] > MAX_ROWS:  # it would bound an exported batch
        raise ValueError(f"{name} must have at most {MAX_ROWS} rows, got {value.shape[0]}")


def embeddings(name: str, x: Tensor) -> None:
    floats(name, x)
    if x.dim() != 2 or x.shape[1] == 0:
        raise ValueError(f"{name} must have shape [B, D] with D >= 1, got {list(x.shape)}")
    _row_limit(name, x)


def rows_like(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Embeddings that pair up with `other`'s, row by row."""
    embeddings(name, value)
    same_device(name, value, other)
    if value.shape != other.shape:
        raise ValueError(f"{name} must have the shape of {other_name}, {list(other.shape)}, got {list(value.shape)}")


def vectors(name: str, value: Tensor, x: Tensor, *, at_least: int = 1, sub_centers: bool = False) -> None:
    """Weights, proxies or refs: rows to compare with the embeddings `x`."""
    floats(name, value)
    features = x.shape[1]
    if value.dim() not in ((2, 3) if sub_centers else (2,)) or value.shape[-1] != features or 0 in value.shape[1:]:
        wanted = f"[rows, {features}]" + (f" or [rows, K, {features}]" if sub_centers else "")
        message = (
            f"{name} must have shape {wanted}, as the embeddings have {features} features, got {list(value.shape)}"
        )
        if value.dim() == 2 and value.shape[0] == features:
            message += "; pass weights stored [D, C] as W.T, and build a module with (num_classes, embedding_size)"
        raise ValueError(message)
    if value.shape[0] < at_least:
        raise ValueError(f"{name} must have at least {at_least} rows, got {value.shape[0]}")
    _row_limit(name, value)
    same_device(name, value, x)


def integers(name: str, value: Labels, x: Tensor) -> Tensor:
    """An integer tensor on the device of `x`, from a tensor, list or array."""
    if not isinstance(value, Tensor):
        if not isinstance(value, (list, tuple, range, np.ndarray)):
            raise TypeError(f"{name} must be a tensor, list or array of integers, got {type(value).__name__}")
        try:
            source = np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value
            value = torch.tensor(source, dtype=None if len(value) else torch.int64, device="cpu")
            value = value.to(x.device, non_blocking=True)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold integers: {error}") from error
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}")
    same_device(name, value, x)
    return value


def labels(name: str, value: Labels, x: Tensor) -> Tensor:
    """One integer for each row of `x`, as a [B] tensor of the dtype that came."""
    tensor, rows = integers(name, value, x), x.shape[0]
    if tensor.shape != (rows,) and tensor.shape != (rows, 1):
        raise ValueError(f"{name} must have shape [{rows}] or [{rows}, 1], got {list(tensor.shape)}")
    return tensor if tensor.dim() == 1 else tensor[:, 0]


BAD_LABEL = "fastloss: a label is outside [0, number of classes) and is not ignore_index"

BAD_SELF_INDEX = "fastloss: self_index must hold places in refs, or -1 for a row that is not there"


def self_index(places: Tensor, refs: int) -> None:
    require((places >= -1) & (places < refs), BAD_SELF_INDEX)


def label_range(values: Tensor, classes: int, ignore_index: int) -> None:
    """Every int64 label is a class or `ignore_index`."""
    bad = ((values < 0) | (values >= classes)) & (values != ignore_index)
    if not _readable(bad):
        require(~bad, BAD_LABEL)
    elif bad.any():
        label = int(values[bad][0])
        hint = f"; to skip such rows pass ignore_index={label}" if label < 0 else ""
        raise ValueError(f"labels must be in [0, {classes}) for {classes} classes, got {label}{hint}")
