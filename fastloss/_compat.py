"""PyTorch's private names. No other file touches one, and tests/test_compat.py checks what each is relied on for."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map_only

_Function = TypeVar("_Function", bound=Callable)
_Record = TypeVar("_Record", bound=NamedTuple)

# The compiler. The public forms of the first two import it, which takes seconds.

disable_compile = torch._disable_dynamo


def assume_constant_result(function: _Function) -> _Function:
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_exporting() -> bool:
    """Before PyTorch 2.12, torch.compile takes `torch.compiler.is_exporting()` to be true."""
    return torch.compiler._is_exporting_flag


# Tensors.

without_autocast = torch._C._DisableAutocast
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
no_torch_function: Any = torch._C._disabled_torch_function_impl
make_subclass: Any = Tensor._make_subclass
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
leaves, map_leaves_of_type = tree_leaves, tree_map_only


def assert_async(condition: Tensor, message: str) -> None:
    """On a GPU it fails later, with no wait."""
    torch._assert_async(condition, message)


def version(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def sparse_indices(tensor: Tensor) -> Tensor:
    """Unlike `indices()` and `values()`, these two take a tensor that is not marked as coalesced."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def allow_foreach(parameter_type: Any) -> None:
    """Optimizers take their fast path only for the types that they know."""
    _foreach_supported_types.append(parameter_type)


# A gradient's way to `grad`, and from there.

# The autograd nodes that only move a gradient's elements.
VIEW_NODES = tuple(f"{view}Backward0" for view in ("T", "Transpose", "Permute", "View", "ReshapeAlias", "Alias"))
# The calls that read `grad` for GradScaler, for `clip_grads_with_norm_`, and for any optimizer's step.
UNSCALING_CALLS = ("GradScaler._unscale_grads_", "ShardedGradScaler._unscale_grads_")
CLIP_BY_NORM_CALL = "_clip_grads_with_norm_"
STEP_CALL = "Optimizer.profile_hook_step.<locals>.wrapper"


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass adds to a leaf's `grad` at this node, as `torch.autograd.grad` does not."""
    try:
        accumulates = isinstance(node, torch._C._functions.AccumulateGrad)
        return accumulates and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `torch.autograd.grad` wants this leaf's gradient returned
        return False


# Modules.

# Subclasses override these by name, as PyTorch's own do.
MODULE_METHODS = ("_apply", "_load_from_state_dict", "_save_to_state_dict")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dictionary, which may be edited."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def replace_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    """For a shallow copy, which shares that dictionary with its original."""
    module._buffers = buffers


def accumulation_hooks(parameter: Tensor) -> list[Callable]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


# The call in which DDP asks which parameters have sparse gradients.
DDP_REDUCER = "DistributedDataParallel._build_params_for_reducer"

# Activation checkpointing.

CHECKPOINT_FIRST_RUNS = ("CheckpointFunction.forward", "checkpoint", "_checkpoint_impl")
CHECKPOINT_REPEATS = ("CheckpointFunction.backward", "_checkpoint_hook.__init__.<locals>.unpack_hook")


def checkpoint_of(frame: FrameType) -> object | None:
    """What those calls share for one checkpoint: the reentrant form's `ctx`, or the other form's frame object."""
    names = frame.f_locals
    return names["gen"].gi_frame.f_locals["new_frame"] if "gen" in names else names.get("frame", names.get("ctx"))


def backward_pass_id() -> int:
    """-1 outside a backward pass."""
    return torch._C._current_graph_task_id()


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


# Distributed checkpoints.


def private_metadata_globals() -> dict[tuple[str, str], Any]:
    """What a checkpoint's pickled metadata names beside the classes of `checkpoint.metadata`."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # slow to import

    return {(item.__module__, item.__name__): item for item in (_StorageInfo, torch.serialization._get_layout)}


# oneDNN.


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def replaced(record: _Record, /, **changes: Any) -> _Record:
    """`_replace`, whose result PyTorch 2.11 turns into an empty tuple where it crosses a graph break."""
    return type(record)(**(record._asdict() | changes))  # type: ignore[call-overload]
