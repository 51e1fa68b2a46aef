"""The back end that `use_backend` has forced on this thread."""

import threading


class _Forced(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None


_forced = _Forced()


def force_backend(name: str | None) -> str | None:
    """Returns the one that was forced before."""
    previous, _forced.backend = _forced.backend, name
    return previous


def forced_backend() -> str | None:
    return _forced.backend
