"""`from fastloss.dropin.pml import losses, miners`, in place of pytorch-metric-learning's.

Each class extends its namesake, and runs that library's code wherever fastloss would not give the
same number. Names that are not here are that library's own.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from fastloss.dropin.pml import losses, miners

__all__ = ["losses", "miners"]


def __getattr__(name: str) -> ModuleType:
    if name.startswith("_") or find_spec(f"pytorch_metric_learning.{name}") is None:
        raise AttributeError(f"neither {__name__} nor pytorch_metric_learning has {name!r}")
    return import_module(f"pytorch_metric_learning.{name}")
