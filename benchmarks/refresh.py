"""Measure every published CPU time again, and rewrite the docs from the results: python -m benchmarks.refresh"""

import os
import subprocess
import sys
import time


def main() -> None:
    start, environment = time.monotonic(), os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    for module in ("run", "release", "python_time", "report"):
        subprocess.run([sys.executable, "-m", f"benchmarks.{module}"], env=environment, check=True)
        print(f"benchmarks.{module} is done after {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
