"""The mathematics, written once for both back ends.

The functions in `geometry`, `margins`, `objectives`, `triplets` and `updates` use operators, `xp` and each other. The
PyTorch back end calls them as they are, and `kernels.common.lowering` rebuilds them as Triton functions. A `formula`,
such as a user's or those in `pairs`, is ordinary PyTorch, which `tracing` turns into such a function with its slopes.
"""
