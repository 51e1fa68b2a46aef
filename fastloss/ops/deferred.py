"""The gradient of a weight that an optimizer has fused, between `backward` and `step`.

`backward` stops after dx and leaves its arguments here, and `step` runs the rest with the update as its epilogue.
Whatever needs the gradient itself, such as a second `backward`, has it formed first.
"""

from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fastloss import _compat
from fastloss.core import checks
from fastloss.core.capture import capturing
from fastloss.core.plans import HeadPlan, RowUpdate
from fastloss.ops import grad_attribute
from fastloss.ops.operators import operator, run_in_place, sparse_rows
from fastloss.ops.update import update_rows

MOST_PASSES = 256  # of `backward` for one step
_MARK = "fused_by_fastloss"  # on the weight, where `torch.compile` can guard on it

head_backward = operator("head_backward", HeadPlan)


class Work(NamedTuple):
    """The arguments of a head's backward routine, but for the weight."""

    plan: HeadPlan
    x: Tensor
    bias: Tensor | None
    classes: Tensor | None
    d_rows: Tensor
    saved: tuple[Tensor, ...]


class Layout(NamedTuple):
    """How a head saw this rank's part of the parameter: `kernel.T` is another layout than `kernel`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


class DeferredGradient:
    """It holds either one head's `Work`, or the sum of several, in that head's layout."""

    by_id: ClassVar[WeakValueDictionary[int, "DeferredGradient"]] = WeakValueDictionary()
    any_exists: ClassVar[bool] = False

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self._layout = self._own_layout()
        self._work: Work | None = None
        self._total: Tensor | None = None
        self._passes, self._stays_sparse, self._captured = 0, False, False
        self._stamp: tuple[int, ...] = ()

    @classmethod
    def fuse(cls, parameter: Tensor) -> "DeferredGradient":
        """Heads defer the parameter's gradient for as long as the result is kept."""
        if (deferred := deferred_gradient(parameter)) is None:
            deferred = cls.by_id[id(parameter)] = cls(parameter)
            setattr(parameter, _MARK, True)
            cls.any_exists = True
        return deferred

    def __del__(self) -> None:
        vars(self.parameter).pop(_MARK, None)
        type(self).any_exists = any(other is not self for other in self.by_id.values())

    @property
    def pending(self) -> bool:
        return self._passes > 0

    def _own_layout(self) -> Layout:
        rows = own_rows(self.parameter)
        return Layout(rows.shape, rows.stride())

    def _seen(self, tensor: Tensor) -> Tensor:
        """The parameter, or a tensor with its strides, as the head saw it."""
        rows = own_rows(tensor)
        return rows if self._layout == self._own_layout() else rows.as_strided(*self._layout)

    def takes(self, layout: Layout) -> bool:
        if self.pending:
            return layout == self._layout
        return layout == self._own_layout() or own_rows(self.parameter).is_contiguous()

    def add(self, work: Work, layout: Layout) -> None:
        if not work.plan.sharded and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                "a weight in fuse= has no gradient for DDP to average, so its copies on the ranks would drift apart: "
                "shard the head with process_group or fastloss.distributed.shard_classes, or leave it out of fuse="
            )
        if self._passes >= MOST_PASSES:
            raise RuntimeError(
                f"a weight in fuse= has had {MOST_PASSES} backward passes and no step: call its optimizer's step() or "
                "zero_grad(), or leave it out of fuse="
            )
        earlier = self.pending
        if earlier:
            self._form()
        # The caller may reuse its buffers, and GradScaler unscales `d_rows` in place.
        bias = None if work.bias is None else work.bias.detach().clone()
        d_rows = work.d_rows.clone(memory_format=torch.contiguous_format)
        self._work = work._replace(x=work.x.detach().clone(), bias=bias, d_rows=d_rows)
        self._stays_sparse = work.plan.compact and (self._stays_sparse or not earlier)
        self._layout, self._stamp, self._captured = layout, self._current_stamp(), capturing()
        self._passes += 1
        grad_attribute.watch(self.parameter, self)
        if earlier or not len(work.x):
            self._form()

    def _current_stamp(self) -> tuple[int, ...]:
        rows = own_rows(self.parameter)
        return _compat.version(self.parameter), _compat.version(rows), rows.data_ptr()

    def check(self) -> None:
        """Raise if the gradient can no longer be had."""
        if self._captured != capturing():
            raise RuntimeError("with fuse=, a CUDA graph must capture the optimizer's step together with backward")
        if self._work is not None and self._stamp != self._current_stamp():
            raise RuntimeError(
                "a weight in fuse= was changed between backward and step, and its gradient needs the old values: "
                "change it after step() or zero_grad()"
            )

    def _form(self) -> None:
        self.check()
        if (work := self._work) is None:
            return
        weight, classes = self._seen(self.parameter), work.classes
        plan = work.plan._replace(need_x=False, need_bias=False, compact=classes is not None)
        gradient = head_backward(plan, work.x, weight, work.bias, classes, work.d_rows, None, *work.saved)[1]
        if classes is not None:
            gradient = sparse_rows(classes[classes >= 0], gradient[classes >= 0], weight)
        self._work, self._total = None, _sum(self._total, gradient)

    def discard(self) -> None:
        self._work, self._total, self._passes = None, None, 0
        grad_attribute.unwatch(self.parameter)

    def release(self) -> None:
        """Form the gradient, and add it to the parameter's `grad` as autograd would have."""
        self._form()
        total, other = self._total, grad_attribute.accumulated(self.parameter)
        assert total is not None
        self.discard()
        sparse = total.is_sparse and (self._stays_sparse or (other is not None and other.is_sparse))
        if not sparse or self._layout != self._own_layout():
            dense = torch.zeros_like(self.parameter)
            self._seen(dense).add_(total)
            total = dense
        self.parameter.grad = _sum(other, total)

    def settle(self) -> bool:
        """Whether it is the parameter's whole gradient. If another has reached `grad`, it is released to join that."""
        if self.pending and grad_attribute.accumulated(self.parameter) is not None:
            self.release()
        return self.pending

    def values(self, *, formed: bool) -> Tensor:
        """A tensor to scale in place of the gradient. Unless it is `formed`, it has another norm."""
        self._form() if formed else self.check()
        if self._work is not None:
            return self._work.d_rows
        assert self._total is not None
        return self._total.values() if self._total.is_sparse else self._total

    def apply(self, update: RowUpdate) -> None:
        """Its tensors are the parameter and its state, whole."""
        update, work = update._replace(tensors=tuple(map(self._seen, update.tensors))), self._work
        if work is None:
            assert self._total is not None
            update_rows(update, self._total)
        else:
            plan, weight = work.plan._replace(need_x=False, need_bias=False), update.tensors[0]
            tensors = (work.x, weight, work.bias, work.classes, work.d_rows, *work.saved)
            run_in_place(plan.backend, "head_update", weight, plan, update, *tensors)
        self.discard()


def _sum(total: Tensor | None, term: Tensor) -> Tensor:
    """May overwrite either."""
    if total is None:
        return term
    if not total.is_sparse:
        return total.add_(term)
    return (total + term).coalesce() if term.is_sparse else term.add_(total)


def own_rows(tensor: Any) -> Tensor:
    """This rank's part, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if checks.is_dtensor(tensor) else tensor).detach()


def deferred_gradient(parameter: Tensor) -> DeferredGradient | None:
    return DeferredGradient.by_id.get(id(parameter))


def may_be_fused(weight: Tensor) -> bool:
    """As far as `torch.compile` can tell, which does not see what a view is a view of."""
    return hasattr(weight, _MARK) or (_compat.is_view(weight) and DeferredGradient.any_exists)


def taker(node: Any, layout: Layout) -> DeferredGradient | None:
    """Who keeps the gradient that a running backward pass would send to this node, if it ends unchanged in `grad`."""
    while node.name() in (*_compat.VIEW_NODES, "_OwnRowsBackward"):
        node = node.next_functions[0][0]
    deferred = deferred_gradient(node.variable) if _compat.will_accumulate(node) else None
    if deferred is None or _compat.has_gradient_hooks(deferred.parameter):
        return None
    return deferred if deferred.takes(layout) else None
