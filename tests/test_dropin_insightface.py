"""insightface's training loop on the drop-ins, beside a plain Partial FC."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.baselines.partial_fc import PartialFC
from fastloss.dropin.insightface import ArcFace, CombinedMarginLoss, CosFace, PartialFC_V2, reshard_checkpoints

CLASSES = 23
MARGINS = [
    (CosFace(), {}),
    (ArcFace(), {"angle": 0.5, "margin": 0.0}),
    (CombinedMarginLoss(64, 1.0, 2.0, 0.0), {"angle": 2.0, "margin": 0.0}),
    (CombinedMarginLoss(64, 3.0, 0.5, 0.2, 0.3), {"margin": 0.2, "threshold": 0.3}),
]


def unknown(margin):
    return lambda logits, labels: margin(logits, labels)


@pytest.mark.parametrize(("margin", "options"), MARGINS)
@pytest.mark.parametrize("known", [True, False])
def test_margins(backend, margin, options, known):
    head, plain = PartialFC_V2(margin if known else unknown(margin), 8, CLASSES), PartialFC(CLASSES, 8, **options)
    plain.load_state_dict(head.state_dict())
    x, labels = backend.tensor(torch.randn(6, 8)), torch.randint(CLASSES, (6,), device=backend.device)
    losses = [
        (module.to(backend.device)(x, given), module.weight)
        for module, given in ((head, labels[:, None].int()), (plain, labels))
    ]
    for found, wanted in zip(
        *((loss, *torch.autograd.grad(loss, [x, weight])) for loss, weight in losses), strict=True
    ):
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()


def test_sampling_keeps_the_batch_and_a_dense_gradient():
    x, labels, found = torch.randn(6, 8), torch.tensor([0, 1, 2, 3, 3, 22]), []
    for margin in (CosFace(4.0), unknown(CosFace(4.0))):
        torch.manual_seed(0)
        head = PartialFC_V2(margin, 8, CLASSES, sample_rate=0.5)
        head(x, labels).backward()
        found.append(head.weight.grad)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert found[0].any(1).sum() == head.num_sample == 11
    assert found[0][labels].any(1).all()


def test_margins_that_insightface_rejects():
    with pytest.raises(ValueError, match="m3 > 0"):
        CombinedMarginLoss(64, 1.35, 0.0, 0.0)


def train(folder, steps, kind, known=True, plain=False):
    """That script's loop: one optimizer with two groups under a GradScaler, accumulation and per-rank checkpoints."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    backbone, margin = torch.nn.Linear(5, 8), CombinedMarginLoss(64, 1.0, 0.5, 0.0, 0.9)
    head = (
        PartialFC(CLASSES, 8, 1.0, 0.5, 0.0, 0.9)
        if plain
        else PartialFC_V2(margin if known else unknown(margin), 8, CLASSES)
    )
    network = DistributedDataParallel(backbone, broadcast_buffers=False) if ranks > 1 else backbone
    groups = [{"params": module.parameters()} for module in (network, head)]
    optimizer = (
        torch.optim.SGD(groups, 1e-5, 0.9, weight_decay=5e-4) if kind == "sgd" else torch.optim.AdamW(groups, 1e-3)
    )
    scaler, path, first = torch.amp.GradScaler("cpu"), folder / f"checkpoint_gpu_{rank}.pt", 0
    if path.exists():
        saved = torch.load(path)
        backbone.load_state_dict(saved["state_dict_backbone"])
        head.load_state_dict(saved["state_dict_softmax_fc"])
        optimizer.load_state_dict(saved["state_optimizer"])
        first = saved["global_step"]
    for step in range(first + 1, first + steps + 1):
        torch.manual_seed(step)
        loss = head(network(torch.randn(6, 5)[rank::ranks]), torch.randint(CLASSES, (6,))[rank::ranks])
        scaler.scale(loss / 2).backward()
        if step % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    folder.mkdir(exist_ok=True)
    states = {"state_dict_backbone": backbone, "state_dict_softmax_fc": head, "state_optimizer": optimizer}
    torch.save({key: value.state_dict() for key, value in states.items()} | {"global_step": first + steps}, path)


@pytest.mark.parametrize(("kind", "known"), [("sgd", True), ("adamw", False)])
def test_training_moves_between_numbers_of_ranks(pools, tmp_path, kind, known):
    train(tmp_path / "plain", 8, kind, plain=True)
    train(tmp_path / "one", 2, kind, plain=True)
    for source, target, ranks in (("one", "three", 3), ("three", "two", 2)):
        reshard_checkpoints(tmp_path / source, tmp_path / target, ranks)
        pools[ranks].run(train, tmp_path / target, 2, kind, known)
    reshard_checkpoints(tmp_path / "two", tmp_path / "back", 1)
    train(tmp_path / "back", 2, kind, known)
    found, wanted = (torch.load(tmp_path / run / "checkpoint_gpu_0.pt") for run in ("back", "plain"))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)


def test_resharding_refuses_to_lose_or_mix_data(tmp_path):
    train(tmp_path / "one", 2, "sgd")
    with pytest.raises(FileExistsError):
        reshard_checkpoints(tmp_path / "one", tmp_path / "one", 2)
    reshard_checkpoints(tmp_path / "one", tmp_path / "three", 3)
    middle = tmp_path / "three" / "checkpoint_gpu_1.pt"
    torch.save(torch.load(middle) | {"global_step": 1}, middle)
    with pytest.raises(ValueError, match="one step of one run"):
        reshard_checkpoints(tmp_path / "three", tmp_path / "two", 2)
    middle.unlink()
    with pytest.raises(FileNotFoundError):
        reshard_checkpoints(tmp_path / "three", tmp_path / "two", 2)
    assert not (tmp_path / "two").exists()


def test_weight_index_lists_the_sampled_rows():
    head = PartialFC_V2(CosFace(s=4.0), 8, CLASSES, sample_rate=0.5)
    head(torch.randn(3, 8), torch.tensor([2, 20, 20])).backward()
    assert len(head.weight_index) == head.num_sample == 11
    assert torch.equal(head.weight_index, head.weight.grad.any(1).nonzero()[:, 0])
