"""The base of the classification modules."""

from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastloss import checks, sampling
from fastloss.checks import Labels, Rule
from fastloss.distributed.exchange import Group, on_host
from fastloss.distributed.head import sharded_loss
from fastloss.losses.classification import check_inputs, checked_scale
from fastloss.losses.head import Head, HeadResult, Subset
from fastloss.losses.matrices import plain_logits
from fastloss.nn.options import advances
from fastloss.nn.sharded import ShardedLoss

SAMPLE_RATE = Rule("above 0 and at most 1", lambda rate: 0 < rate <= 1)


class ClassificationHead(ShardedLoss):
    """Called as `head(x, labels)`. Keywords in the call replace the attributes for that call.

    With `sample_rate` below 1, a training step uses the batch's classes and uniformly drawn others,
    up to that share of the classes. `sparse_grad` leaves the rest out of the gradient.
    """

    call_only = ("classes",)
    takes_sub_centers: ClassVar[bool] = False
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
        super().__init__(num_classes, embedding_size, process_group)
        self.sub_centers = checks.integer("sub_centers", sub_centers, at_least=1)
        if sub_centers > 1 and not self.takes_sub_centers:
            raise ValueError(f"sub_centers needs CosFace, ArcFace or MarginSoftmax, got {type(self).__name__}")
        self.sparse_grad = checks.flag("sparse_grad", sparse_grad)
        self._create_weight((self.shard.size,) if sub_centers == 1 else (self.shard.size, sub_centers), options)
        self.register_buffer("sampler_state", None)
        self.reset_parameters()
        self.sample_rate = sample_rate

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sample_rate" and checks.constant(name, value, SAMPLE_RATE) < 1 and self.sampler_state is None:
            self._seed_sampler()
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.sampler_state is not None:
            self._seed_sampler()

    def _seed_sampler(self) -> None:
        state = sampling.new_state()
        if self.process_group is not None:  # one state for all ranks can be resumed on any number of them
            dist.broadcast(state, group=on_host(self.process_group), group_src=0)
        self.sampler_state = state.to(self.weight.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A head that samples and one that does not load each other's state."""
        if self.sampler_state is None:
            state_dict.pop(f"{prefix}sampler_state", None)
        else:
            state_dict.setdefault(f"{prefix}sampler_state", self.sampler_state)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, x: Tensor, labels: Labels, **overrides: Any) -> HeadResult:
        options = self._options(overrides)
        if options.get("classes") is not None:
            if self.sparse_grad or self.process_group is not None:
                raise ValueError("classes= needs a head without sparse_grad and process_group; use sample_rate")
            return self._loss(x, labels, options)
        if self.process_group is None:
            return self._sampled_loss(x, labels, options, Subset())
        self._share_overflows(self.process_group)
        return sharded_loss(self._sampled_loss, x, self.weight, labels, options, self.shard, self.process_group)

    def _sampled_loss(self, x: Tensor, labels: Labels, options: dict[str, Any], subset: Subset) -> HeadResult:
        samples, ids = self.training and self.sample_rate < 1, None
        if samples:
            check_inputs(x, self.weight, sub_centers=True)
            labels = checks.labels("labels", labels, x)
            ids = self._sample(labels, options["ignore_index"], repeated=not advances(self))
        sparse = self.sparse_grad and torch.is_grad_enabled()
        if sparse and ids is None:
            ids = torch.arange(self.shard.size, device=self.weight.device)
        elif sparse and ids is not None and ids.shape[0] > self._wanted():
            ids = ids[ids >= 0]
        result = self._loss(x, labels, options | {"classes": subset._replace(ids=ids, sparse_grad=sparse)})
        if samples and advances(self):
            self.sampler_state[1].add_(1)  # type: ignore[index]
        return result

    def _wanted(self) -> int:
        return max(int(self.sample_rate * self.shard.size), 1)

    def _sample(self, labels: Tensor, ignore_index: int, repeated: bool = False) -> Tensor:
        state = self.sampler_state
        assert state is not None
        state = state - torch.arange(2, device=state.device) if repeated else state
        return sampling.sample_classes(labels.long(), state, ignore_index, *self.shard[:2], self._wanted())

    def sampled_classes(self, labels: Labels) -> Tensor:
        """The rows of `weight` that the next training step will use for these labels (all ranks'), padded with -1."""
        if self.sample_rate == 1:
            return torch.arange(self.shard.size, device=self.weight.device)
        return self._sample(checks.integers("labels", labels, self.weight).flatten(), self._option("ignore_index"))

    def _loss(self, x: Tensor, labels: Labels, options: dict[str, Any]) -> HeadResult:
        return type(self).function(x, self.weight, labels, **options)

    def logits(self, x: Tensor) -> Tensor:
        """[B, C] scores without the margin. A sharded head gives those of this rank's classes."""
        check_inputs(x, self.weight, sub_centers=True)
        return plain_logits(x, self.weight, self._plain_head(x))

    def _plain_head(self, x: Tensor) -> Head:
        scale = self._option("scale")
        return Head(None if scale is None else checked_scale(scale, x))

    def extra_repr(self) -> str:
        shown = {
            "sub_centers": self.sub_centers > 1,
            "sample_rate": self.sample_rate < 1,
            "sparse_grad": self.sparse_grad,
        }
        options = [f"{name}={getattr(self, name)}" for name, differs in shown.items() if differs]
        return ", ".join([super().extra_repr(), *options, *[str(self.shard)] * self._is_split])
