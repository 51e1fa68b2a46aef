"""The classes of one sampled training step: the batch's own, and others drawn uniformly."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

_native = import_module("fastloss._native") if find_spec("fastloss._native") else None


@cache
def _native_cuda() -> bool:
    return _native is not None and hasattr(_native, "cuda_is_usable") and _native.cuda_is_usable()


def status() -> str:
    """Where the compiled sampler runs on this machine. PyTorch samples everywhere else."""
    if _native is None:
        return "not built, so PyTorch samples"
    if not hasattr(_native, "sample_on_cuda"):
        return "loaded, built for CPU"
    return "loaded, built for CPU and CUDA" if _native_cuda() else "loaded for CPU; its GPU code cannot run here"


def new_state() -> Tensor:
    """A seed from PyTorch's generator, and step 0."""
    return torch.tensor([int(torch.randint(2**62, (), device="cpu")), 0], device="cpu")


def _empty(labels: Tensor, state: Tensor, ignore_index: int, first_class: int, classes: int, wanted: int) -> Tensor:
    return labels.new_empty(torch.sym_min(torch.sym_max(wanted, labels.shape[0]), classes))


@torch.library.custom_op("fastloss::sample_classes", mutates_args=())
def sample_classes(
    labels: Tensor, state: Tensor, ignore_index: int, first_class: int, classes: int, wanted: int
) -> Tensor:
    """Ascending rows of a block of classes, then -1 as padding: `wanted` of them, or the batch's if those are more.

    The int64 `labels` count all ranks' classes. The same state gives the same draw.
    """
    out = _empty(labels, state, ignore_index, first_class, classes, wanted)
    with torch.cuda.device_of(labels):
        if _native is None or not (labels.is_cpu or (labels.is_cuda and _native_cuda())):
            return _by_ranking(labels, state, ignore_index, first_class, classes, wanted, len(out))
        labels, state = labels.contiguous(), state.to(labels.device).contiguous()
        scratch = labels.new_empty(_native.scratch_words(classes), dtype=torch.int32)
        sampler = _native.Sampler(
            labels.data_ptr(),
            len(labels),
            ignore_index,
            first_class,
            classes,
            wanted,
            state.data_ptr(),
            scratch.data_ptr(),
            out.data_ptr(),
            len(out),
        )
        if labels.is_cpu:
            _native.sample_on_cpu(sampler)
        else:
            _native.sample_on_cuda(sampler, labels.device.index, torch.cuda.current_stream().cuda_stream)
    return out


sample_classes.register_fake(_empty)


def _scrambled(bits: Tensor) -> Tensor:
    for _ in range(3):
        bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * 0x2545F4914F6CDD1D
    return bits


def _by_ranking(
    labels: Tensor, state: Tensor, ignore_index: int, first_class: int, classes: int, wanted: int, length: int
) -> Tensor:
    """The top of a random score for each class. Scores are hashed, as a generator keeps its state on the host."""
    key = _scrambled(_scrambled(_scrambled(state[0]) + state[1]) + first_class)
    scores = _scrambled(torch.arange(classes + 1, device=labels.device) + key) >> 2
    rows = labels - first_class
    scores.index_fill_(0, torch.where((rows >= 0) & (rows < classes) & (labels != ignore_index), rows, classes), 2**62)
    top, ids = scores[:classes].topk(length)
    used = (top == 2**62) | (torch.arange(length, device=labels.device) < wanted)
    ids = torch.where(used, ids, classes).sort().values
    return ids.masked_fill_(ids == classes, -1)
