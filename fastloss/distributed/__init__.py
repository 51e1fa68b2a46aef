"""Classes split over ranks, batches gathered from them, and checkpoints that outlive their number."""

from fastloss.distributed.checkpoint import export_weight, load, save
from fastloss.distributed.shards import Shard

__all__ = ["Shard", "export_weight", "load", "save"]
