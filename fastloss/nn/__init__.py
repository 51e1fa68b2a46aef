"""The losses as modules, all called as `module(x, labels)`."""

from fastloss.nn.center import Center
from fastloss.nn.classification import ArcFace, CosFace, LSoftmax, MarginSoftmax, Softmax, SphereFace

__all__ = ["ArcFace", "Center", "CosFace", "LSoftmax", "MarginSoftmax", "Softmax", "SphereFace"]
