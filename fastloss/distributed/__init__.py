"""Classes split over ranks, batches gathered from them, and checkpoints that outlive their number."""

from fastloss.distributed.checkpoint import export_weight, load, save
from fastloss.distributed.models import clip_grad_norm_, full_state_dict, shard_classes
from fastloss.distributed.shards import Shard

__all__ = ["Shard", "clip_grad_norm_", "export_weight", "full_state_dict", "load", "save", "shard_classes"]
