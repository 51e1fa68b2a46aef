"""Wrote the files beside it, with fastloss 0.1.0, on one rank and on three. Later versions must open them whole.

Run from this folder: `torchrun --standalone --nproc-per-node N write.py`.
"""

import copy
from fractions import Fraction

import torch
import torch.distributed as dist

import fastloss
from fastloss import nn
from fastloss.dropin import insightface, pml

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x, labels = torch.randn(6, 4), torch.tensor([0, 1, 1, 4, 6, 6])

backbone, bank = torch.nn.Linear(4, 4), nn.MemoryBank(nn.Circle(), 8)
head = nn.Softmax(7, 4, bias=True, sample_rate=0.7, sparse_grad=True, process_group=dist.group.WORLD)
optimizer = fastloss.optim.SparseSGD([*backbone.parameters(), *head.parameters()], 0.1, 0.9)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
(head(backbone(x), labels) + bank(backbone(x), labels)).backward()
optimizer.step()
scheduler.step()
items = {"backbone": backbone, "head": head, "bank": bank, "optimizer": optimizer, "scheduler": scheduler}
fastloss.distributed.save(f"ranks{ranks}", **items, step=1, notes={"best": [0.5, None]})
torch.save({name: item.state_dict() for name, item in items.items()}, f"ranks{ranks}/rank{rank}.pt")

if ranks == 1:
    fastloss.distributed.save("object", step=Fraction(1, 3))
    modules = {
        "arcface": nn.ArcFace(7, 4, sub_centers=2, scale=torch.nn.Parameter(torch.tensor(20.0)), sample_rate=0.7),
        "sphereface": nn.SphereFace(7, 4, blend_start=100.0),
        "center": nn.Center(7, 4, alpha=0.5),
        "proxy_anchor": nn.ProxyAnchor(7, 4),
        "bank": bank,
        "partial_fc": insightface.PartialFC_V2(insightface.CosFace(), 4, 7),
        "cosface_loss": pml.losses.CosFaceLoss(7, 4),
        "cross_batch_memory": pml.losses.CrossBatchMemory(pml.losses.ContrastiveLoss(), 4, 8),
    }
    saved = {}
    for name, module in modules.items():
        module(x, labels)
        saved[name] = {"state": copy.deepcopy(module.state_dict()), "loss": module.eval()(x, labels).detach()}
    torch.save({"x": x, "labels": labels, "modules": saved}, "modules.pt")
dist.destroy_process_group()
