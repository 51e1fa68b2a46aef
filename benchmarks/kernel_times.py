"""Where a step's time on the GPU goes."""

import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from fastloss.measure import Step

_STEPS, _NAMED = 3, 6


def kernel_times(step: Step) -> dict[str, float]:
    """Milliseconds in each of the longest kernels, and in all others together."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_STEPS):
            step()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        name = re.sub(r"void |\w+::|\(anonymous namespace\)::|_kernel$|<.*", "", event.key)[:40]
        times[name] += event.self_device_time_total / 1e3 / _STEPS
    longest = dict(times.most_common(_NAMED))
    return {name: round(ms, 4) for name, ms in (longest | {"others": times.total() - sum(longest.values())}).items()}
