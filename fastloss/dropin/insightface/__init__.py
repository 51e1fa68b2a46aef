"""The head of insightface's `arcface_torch`: import these in place of its `partial_fc_v2` and `losses`."""

from fastloss.dropin.insightface.checkpoints import reshard_checkpoints
from fastloss.dropin.insightface.margins import ArcFace, CombinedMarginLoss, CosFace
from fastloss.dropin.insightface.partial_fc import PartialFC_V2

__all__ = ["ArcFace", "CombinedMarginLoss", "CosFace", "PartialFC_V2", "reshard_checkpoints"]
