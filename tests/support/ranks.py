"""Real processes on gloo, kept alive between tests because starting them takes seconds."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist


def _serve(rank, ranks, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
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
        context, self.starts = multiprocessing.get_context("spawn"), self.starts + 1
        store = self.folder / f"store-{self.count}-{self.starts}"
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.count, store, theirs), daemon=True)
            process.start()
            self.workers.append((process, ours))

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
