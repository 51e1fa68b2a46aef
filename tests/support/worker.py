"""A process that compiles kernels, since one that interprets them cannot."""

import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache, wraps
from importlib import import_module
from unittest.mock import patch

import torch


@cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))


def _call(module, name, arguments):
    torch.manual_seed(0)
    getattr(import_module(module), name).__wrapped__(**arguments)


def in_compiling_process(test):
    """Runs a test there. Its arguments must pickle, and pytest does not explain its assertions."""

    @wraps(test)
    def call(**arguments):
        with patch.dict(os.environ, {"TRITON_INTERPRET": "0"}):
            future = _pool().submit(_call, test.__module__, test.__name__, arguments)
        if isinstance(future.exception(), BrokenExecutor):  # a crash costs only this test
            _pool.cache_clear()
        future.result()

    return call
