"""Name the back end in use, and run ArcFace beside plain PyTorch: error, time and peak memory."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fastloss
from fastloss import measure, plain, sampling, settings

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"wants a positive integer, got {text!r}")
    return int(text)


def _step(loss: Callable, x: Tensor, W: Tensor, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        value = loss(x, W, labels)
    return value.detach(), *torch.autograd.grad(value, [x, W])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m fastloss", description=__doc__)
    parser.add_argument("--classes", type=_positive, default=360_232 if on_gpu else 85_742)
    parser.add_argument("--batch", type=_positive, default=128)
    parser.add_argument("--features", type=_positive, default=512)
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16" if on_gpu else "fp32", help="of autocast")
    options = parser.parse_args()

    torch.manual_seed(0)
    device, dtype = torch.device("cuda" if on_gpu else "cpu"), _DTYPES[options.dtype]
    x = torch.randn(options.batch, options.features, device=device, requires_grad=True)
    W = torch.empty(options.classes, options.features, device=device).normal_(std=0.01).requires_grad_()
    labels = torch.randint(options.classes, (options.batch,), device=device)
    hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"fastloss {fastloss.__version__}, torch {torch.__version__}, {hardware}")
    print(f"back end: {settings.backend_for(x, dtype)}")
    print(f"class sampler: {sampling.status()}")
    print(f"\nArcFace forward and backward, {options.dtype}, x {list(x.shape)}, W {list(W.shape)}", flush=True)

    losses: dict[str, Callable] = {"fastloss": fastloss.arcface, "plain PyTorch": plain.arcface}
    steps = {name: partial(_step, loss, x, W, labels, dtype) for name, loss in losses.items()}
    exact = _step(plain.arcface, x.double(), W.double(), labels, torch.float32)
    times = measure.milliseconds(dict(steps), device, rounds=2)
    print(f"{'':14}{'ms':>9}{'peak MiB':>10}   error against float64: loss, dx, dW")
    for name, step in steps.items():
        errors = [(a - b).norm() / b.norm().clamp(min=1e-300) for a, b in zip(step(), exact, strict=True)]
        peak = measure.peak_bytes(step, device)
        memory = "-" if peak is None else f"{peak / 2**20:.0f}"
        print(f"{name:14}{times[name]:9.1f}{memory:>10}   {', '.join(f'{error:.1e}' for error in errors)}")
    print(f"speed-up: {times['plain PyTorch'] / times['fastloss']:.1f}x")


if __name__ == "__main__":
    main()
