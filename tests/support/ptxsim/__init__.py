"""Run the PTX that Triton compiles for a GPU, thread by thread, on CPU tensors (Triton 3.6, 3.8 and 3.9).

    with emulated(90) as log:    # in a process without TRITON_INTERPRET; 80, 86, 89, 90 or 120
        step()
    assert not log.faults

Triton's own front end, specialisation, compiler and launch checks all run; only the device is replaced. So this
sees what the interpreter cannot: a miscompile, a wrong alignment hint, 32-bit overflow, an argument rounded to fp32,
fused multiply-adds, the drift of long tensor-core sums, tensor descriptors, and warps of one program that race
through global memory.

It does not see time, ptxas, races between programs (`support.audit` does), a missing wait on an asynchronous copy,
or the last bits of the tensor cores' sums and of approximate functions. Blackwell's tcgen05, clusters and warp
specialisation raise NotImplementedError, as does any other instruction that is not here: adding one takes a few lines.
"""

from .driver import emulated
from .memory import DeviceFault

__all__ = ["DeviceFault", "emulated"]
