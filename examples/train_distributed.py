"""A sharded, sampled ArcFace head beside a DDP backbone, in mixed precision.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --steps 100
    torchrun --standalone --nproc-per-node 3 examples/train_distributed.py --steps 200  # resumes

The data is synthetic: each identity is a fixed random code, seen through noise.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fastloss

INPUTS, FEATURES = 64, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=256, help="over all ranks")
    parser.add_argument("--sample-rate", type=float, default=0.3)
    parser.add_argument("--steps", type=int, default=200, help="in all, counting earlier runs")
    parser.add_argument("--checkpoints", type=Path, default=Path("out/checkpoints"))
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    codes = torch.randn(options.classes, INPUTS)
    backbone = nn.Sequential(nn.Linear(INPUTS, 256), nn.GELU(), nn.Linear(256, FEATURES)).to(device)
    backbone = nn.parallel.DistributedDataParallel(backbone)
    head = fastloss.nn.ArcFace(
        options.classes,
        FEATURES,
        scale=32.0,
        sample_rate=options.sample_rate,
        sparse_grad=True,
        process_group=dist.group.WORLD,
        return_stats=True,
        device=device,
    )
    groups = [{"params": backbone.parameters()}, {"params": head.parameters()}]
    optimizer = fastloss.optim.SparseSGD(groups, lr=0.02, momentum=0.9, weight_decay=5e-4)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)

    state = {"backbone": backbone, "head": head, "optimizer": optimizer, "scaler": scaler}
    try:
        first = fastloss.distributed.load(options.checkpoints, **state)["step"]
    except FileNotFoundError:
        first = 0
    if rank == 0:
        print(f"starting at step {first} on {ranks} ranks", flush=True)

    for step in range(first + 1, options.steps + 1):
        generator = torch.Generator().manual_seed(step)
        labels = torch.randint(options.classes, (options.batch,), generator=generator)
        inputs = codes[labels] + 0.3 * torch.randn(options.batch, INPUTS, generator=generator)
        inputs, labels = inputs[rank::ranks].to(device), labels[rank::ranks].to(device)
        with torch.autocast(device.type, torch.float16):
            loss, stats = head(backbone(inputs), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % 50 == 0 or step == options.steps:
            fastloss.distributed.save(options.checkpoints, **state, step=step)
            if rank == 0:
                accuracy = (stats.predicted == labels).float().mean()
                print(f"step {step}: loss {loss:.3f}, accuracy among the sampled classes {accuracy:.0%}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
