"""`from fastloss.dropin.pml import losses, miners`, in place of pytorch-metric-learning's.

Each class extends its namesake, and runs that library's code wherever the engine would not give the
same number. Names that are not here are that library's own.
"""

from fastloss.dropin.pml import losses, miners

__all__ = ["losses", "miners"]
