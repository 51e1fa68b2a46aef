"""The base of the classification modules."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fastloss import _compat, sampling
from fastloss._compat import replaced
from fastloss.core import checks
from fastloss.core.checks import Labels, Rule
from fastloss.core.head import HeadResult, Subset
from fastloss.distributed.exchange import Group, gather_on_host
from fastloss.distributed.shards import local
from fastloss.losses.classification import check_inputs, checked_scale
from fastloss.losses.matrices import plain_logits
from fastloss.losses.rows import Head
from fastloss.nn.recomputation import Call
from fastloss.nn.resizing import Move
from fastloss.nn.sharded import ShardedLoss
from fastloss.search import NearestSubCenter, TopK, own_sub_centers, top_classes

SAMPLE_RATE = Rule("above 0 and at most 1", lambda rate: 0 < rate <= 1)


class ClassificationHead(ShardedLoss):
    """Called as `head(x, labels)`. Keywords in the call replace the attributes for that call.

    With `sample_rate` below 1, a training step uses the batch's classes and uniformly drawn others,
    up to that share of the classes. `sparse_grad` leaves the rest out of the gradient.
    """

    call_only = ("classes",)
    takes_sub_centers: ClassVar[bool] = False
    scale_option: ClassVar[str] = "scale"  # what `logits` multiplies the cosines by
    normalizes_weight: ClassVar[bool] = True
    sampler_state: Tensor | None  # the seed and the step, once there is sampling

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        sub_centers: int = 1,
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        process_group: "Group | None" = None,
        **options: Any,
    ) -> None:
        if checks.integer("sub_centers", sub_centers, at_least=1) > 1 and not self.takes_sub_centers:
            raise ValueError(
                f"sub_centers needs a head on cosines, such as CosFace or ArcFace, got {type(self).__name__}"
            )
        super().__init__(num_classes, (sub_centers,) if sub_centers > 1 else (), embedding_size, process_group, options)
        self.sparse_grad = sparse_grad
        self.register_buffer("sampler_state", None)
        self.reset_parameters()
        self.sample_rate = sample_rate

    @property
    def sub_centers(self) -> int:
        return self.weight.shape[1] if self.weight.dim() == 3 else 1

    def __setattr__(self, name: str, value: Any) -> None:
        starts = name == "sample_rate" and checks.constant(name, value, SAMPLE_RATE) < 1 and self.sampler_state is None
        super().__setattr__(name, value)
        if starts:
            self._reset("sampler_state")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`class_weight` is an option, so it follows to another device, and is never cast or emptied."""
        super()._apply(fn, recurse)
        if vars(self).get("class_weight") is not None:
            vars(self)["class_weight"] = self._option("class_weight")
        return self

    def _option(self, name: str) -> Any:
        value = super()._option(name)
        moves = name == "class_weight" and value is not None and not self.weight.is_meta
        return value.to(self.weight.device) if moves else value

    def _moved(self, move: Move) -> None:
        super()._moved(move)
        if (weights := vars(self).get("class_weight")) is not None:
            kept = weights[move.sources.to(weights.device)]
            self.class_weight = torch.cat([kept, kept.new_ones(self.num_classes - len(kept))])

    def _reset(self, name: str) -> None:
        if name != "sampler_state":
            return super()._reset(name)
        state, group = sampling.new_state(), self._group()
        if group is not None:  # one state for all ranks can be resumed on any number of them
            state = gather_on_host(state, group)[0].clone()
        self.sampler_state = state.to(self.weight.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A head that samples and one that does not load each other's state."""
        key = f"{prefix}sampler_state"
        if self.sampler_state is None:
            state_dict.pop(key, None)
        elif key not in state_dict:
            weight = state_dict.get(f"{prefix}weight", self.weight)
            state_dict[key] = (
                sampling.new_state().to(weight.device) if self.sampler_state.is_meta else self.sampler_state
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, x: Tensor, labels: Labels, **overrides: Any) -> HeadResult:
        """The loss, and with `return_stats` its statistics. A step that samples finds both among the sampled
        classes only, so its accuracy is higher than that over all classes, which `eval()` gives."""
        if self.process_group is not None or checks.is_dtensor(self.weight):
            return self._sharded_forward(x, labels, overrides)
        call = Call(self)
        options = self._options(call, overrides)
        if options.get("classes") is None:
            return self._sampled_loss(call, x, labels, options, Subset())
        if self.sparse_grad or (call.training and self.sample_rate < 1):
            raise ValueError("classes= names the classes itself, so it needs a head without sample_rate or sparse_grad")
        return self._loss(call, x, labels, options)

    @_compat.disable_compile
    def _sharded_forward(self, x: Tensor, labels: Labels, overrides: dict[str, Any]) -> HeadResult:
        call = Call(self)
        return self._across_ranks(partial(self._sampled_loss, call), x, labels, self._options(call, overrides))

    def _sampled_loss(
        self, call: Call, x: Tensor, labels: Labels, options: dict[str, Any], subset: Subset
    ) -> HeadResult:
        ids = call.once("classes", lambda: self._draw_classes(call, x, labels, options["ignore_index"]))
        advances, sparse = call.advances and ids is not None, self.sparse_grad and torch.is_grad_enabled()
        if sparse and ids is None:
            ids = torch.arange(self.shard.size, device=self.weight.device)
        result = self._loss(call, x, labels, options | {"classes": replaced(subset, ids=ids, sparse_grad=sparse)})
        if advances:
            self.sampler_state[1].add_(1)  # type: ignore[index]
        return result

    def _draw_classes(self, call: Call, x: Tensor, labels: Labels, ignore_index: int) -> Tensor | None:
        if not call.training or self.sample_rate == 1:
            return None
        checks.embeddings("x", x)
        assert self.sampler_state is not None
        checks.same_device("W", self.weight, x)
        ids = self._sample(checks.labels("labels", labels, x), call.read(self.sampler_state), ignore_index)
        return ids[ids >= 0] if self.sparse_grad and ids.shape[0] > self._wanted() else ids

    def _wanted(self) -> int:
        return max(int(self.sample_rate * self.shard.size), 1)

    def _sample(self, labels: Tensor, state: Tensor, ignore_index: int) -> Tensor:
        first, size, _ = self.shard
        return sampling.sample_classes(labels.long(), state, ignore_index, first, size, self._wanted())

    def sampled_classes(self, labels: Labels) -> Tensor:
        """This rank's rows that the next training step will use for these labels (all ranks'), padded with -1."""
        if self.sample_rate == 1 or self.sampler_state is None:
            return torch.arange(self.shard.size, device=self.weight.device)
        labels = checks.integers("labels", labels, self.weight).flatten()
        return self._sample(labels, self.sampler_state, self._option("ignore_index"))

    def _loss(self, call: Call, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        return type(self).function(x, local(self.weight), labels, **options)

    def logits(self, x: Tensor) -> Tensor:
        """[B, C] scores without the margin. A sharded head gives those of this rank's classes."""
        if self._gathered_by_fsdp and checks.is_dtensor(self.weight):
            raise RuntimeError("FSDP2 has left only some classes on this rank: call logits inside the model's forward")
        weight = local(self.weight)
        check_inputs(x, weight, sub_centers=True)
        return plain_logits(x, weight, self._plain_head(x))

    def topk(self, x: Tensor, k: int, *, progress: bool = True) -> TopK:
        """Each row's `k` best classes, as `fastloss.topk` finds them: among all, even if sampled or sharded.

        They are in the order of `logits`. Their values are cosines, but logits for `Softmax` and `LSoftmax`, which
        do not normalise their weights. Every rank of a sharded head makes the call, with its own rows.
        """
        bias = local(self.class_parameters().get("bias"))
        options = {"normalize": self.normalizes_weight, "bias": bias, "progress": progress}
        return top_classes(x, local(self.weight), k, split=self._split(), **options)

    def nearest_sub_center(self, x: Tensor, labels: Labels) -> NearestSubCenter:
        """`fastloss.nearest_sub_center` with this head's weights. Every rank of a sharded head makes the call."""
        ignore_index = self._option("ignore_index")
        return own_sub_centers(x, local(self.weight), labels, split=self._split(), ignore_index=ignore_index)

    def _plain_head(self, x: Tensor) -> Head:
        scale = self._option(self.scale_option)
        return Head(None if scale is None else checked_scale(scale, x))

    def extra_repr(self) -> str:
        shown = {
            "sub_centers": self.sub_centers > 1,
            "sample_rate": self.sample_rate < 1,
            "sparse_grad": self.sparse_grad,
        }
        options = [f"{name}={getattr(self, name)}" for name, differs in shown.items() if differs]
        return ", ".join([super().extra_repr(), *options, *[str(self._block)] * (self._block is not None)])
