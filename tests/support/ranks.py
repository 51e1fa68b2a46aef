"""Real processes on gloo, kept alive between tests because starting them takes seconds."""

import multiprocessing
import os
import runpy
import socket
import sys
import traceback
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist

# Ranks are forked from one server, which imports these once.
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp", "pytest"]
_SLOW_IMPORTS += ["pytorch_metric_learning.losses", "lightning", "transformers.trainer"]
_ON_THIS_CPU = {
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
}


def _started(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    with patch.dict(os.environ, _ON_THIS_CPU):
        process = context.Process(target=target, args=arguments, daemon=True)
        process.start()
    return process


def _run_script(environment, script, arguments, prepare):
    os.environ.update(environment)
    os.chdir(script.parent)
    sys.path.insert(0, str(script.parent))
    sys.argv[1:] = arguments
    if prepare is not None:
        prepare()
    runpy.run_path(str(script), run_name="__main__")


def run_program(script, ranks, *arguments, prepare=None):
    """In new processes, with the variables that torchrun sets. Each calls `prepare` first."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "TORCHELASTIC_RUN_ID": "test"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GROUP_RANK": "0"}
    processes = [
        _started(_run_script, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, script, arguments, prepare)
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.join(120)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


def _serve(rank, ranks, store, pipe):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), ranks, rank)
    while (job := pipe.recv()) is not None:
        try:
            torch.manual_seed(0)
            job[0](*job[1:])
            pipe.send("")
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self, count, folder):
        self.count, self.folder, self.starts, self.workers = count, folder, 0, []

    def _start(self):
        self.starts += 1
        store = self.folder / f"store-{self.count}-{self.starts}"
        for rank in range(self.count):
            ours, theirs = multiprocessing.Pipe()
            self.workers.append((_started(_serve, rank, self.count, store, theirs), ours))

    def run(self, function, *arguments):
        """Call the function on every rank, and fail if it fails on any."""
        if not self.workers:
            self._start()
        for _, pipe in self.workers:
            pipe.send((function, *arguments))
        for _, pipe in self.workers:
            if failure := pipe.recv() if pipe.poll(120) else "a rank hangs":
                self.stop()
                raise AssertionError(failure)

    def stop(self):
        for process, _ in self.workers:
            process.kill()
        self.workers = []
