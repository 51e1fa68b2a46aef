"""A head whose weight's gradient is what a fused optimizer applied, so that it can be judged as any gradient is."""

import torch

from fastloss.optim import SparseSGD
from support.compare import place


class _FusedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, names, *values):
        ctx.arguments = place(dict(zip(names, values, strict=True)), values[0].device)
        ctx.key = "W" if "W" in names else "proxies"
        ctx.optimizer = SparseSGD([ctx.arguments[ctx.key]], lr=1.0, momentum=0.5, fuse=[ctx.arguments[ctx.key]])
        with torch.enable_grad():
            result = function(**ctx.arguments)
        ctx.loss = result[0] if isinstance(result, tuple) else result
        return ctx.loss.detach()

    @staticmethod
    def backward(ctx, upstream):
        weight = ctx.arguments[ctx.key]
        ctx.loss.backward(upstream)
        assert weight.grad is None
        ctx.optimizer.step()
        velocity = ctx.optimizer.state[weight]["momentum_buffer"]  # after one step, it is the gradient
        return None, None, *(velocity if t is weight else getattr(t, "grad", None) for t in ctx.arguments.values())


def through_fused_step(function):
    return lambda **arguments: _FusedStep.apply(function, tuple(arguments), *arguments.values())
