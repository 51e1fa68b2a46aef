"""Which framework's code is calling. Wrappers and checkpoints tell a submodule nothing, so it looks up the stack."""

import sys
from collections.abc import Collection, Iterator
from types import FrameType

_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "transformers.", "accelerate.", "deepspeed.")


def named(functions: Collection[str]) -> Iterator[FrameType]:
    """The running calls of the frameworks' functions that have these qualified names, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_qualname in functions and frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
            yield frame
        frame = frame.f_back
