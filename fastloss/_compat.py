"""PyTorch's private names. No other file touches one, and tests/test_compat.py checks what each is relied on for."""

import torch

# Unlike `torch.compiler.disable`, it does not import the compiler.
disable_compile = torch._disable_dynamo
