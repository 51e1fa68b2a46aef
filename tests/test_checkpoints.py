"""`fastloss.distributed.save` and `load`, and the files that earlier releases wrote."""

import copy
import math
import pickle
import re
import shutil
from fractions import Fraction
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from fastloss import nn
from fastloss.distributed import export_weight, load, save
from fastloss.dropin import insightface, pml
from fastloss.optim import SparseSGD
from support.wrappers import wrapped

CLASSES = 23
FORMAT1 = Path(__file__).parent / "data" / "format1"


def train(folder, steps, kind="sgd", wrapper="ddp", sample_rate=1.0):
    """Resume from the folder, take some steps on a fixed global batch, and save."""
    group = dist.group.WORLD if dist.is_initialized() else None
    backbone = torch.nn.Linear(5, 8) if group is None else wrapped(torch.nn.Linear(5, 8), wrapper)
    head = nn.Softmax(CLASSES, 8, bias=True, sample_rate=sample_rate, sparse_grad=kind == "sgd", process_group=group)
    groups = [{"params": module.parameters()} for module in (backbone, head)]
    optimizer = SparseSGD(groups, 0.1, 0.9) if kind == "sgd" else torch.optim.AdamW(groups, 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    state = {"backbone": backbone, "head": head, "optimizer": optimizer, "scheduler": scheduler}
    first = load(folder, **state)["step"] if folder.exists() else 0
    rows = slice(None) if group is None else slice(group.rank(), None, group.size())
    for step in range(first, first + steps):
        torch.manual_seed(step)
        optimizer.zero_grad()
        head(backbone(torch.randn(6, 5)[rows]), torch.randint(CLASSES, (6,))[rows]).backward()
        optimizer.step()
        scheduler.step()
    save(folder, **state, step=first + steps)


@pytest.mark.parametrize(("kind", "wrapper"), [("sgd", "ddp"), ("adam", "fsdp")])
def test_resume_on_other_numbers_of_ranks(pools, tmp_path, kind, wrapper):
    for folder, steps in ((tmp_path / "moved", 0), (tmp_path / "stayed", 0), (tmp_path / "stayed", 6)):
        torch.manual_seed(0)
        train(folder, steps, kind)
    pools[3].run(train, tmp_path / "moved", 2, kind, wrapper)
    pools[2].run(train, tmp_path / "moved", 2, kind, wrapper)
    train(tmp_path / "moved", 2, kind)
    for name in ("head.weight", "head.bias", "backbone.weight"):
        torch.testing.assert_close(*(export_weight(tmp_path / run, name) for run in ("moved", "stayed")))


def test_sampling_resumes_exactly(pools, tmp_path):
    for run, steps in (("broken", 2), ("broken", 2), ("whole", 4)):
        pools[2].run(train, tmp_path / run, steps, "sgd", "ddp", 0.4)
    assert torch.equal(*(export_weight(tmp_path / run) for run in ("broken", "whole")))


def bank_resumes(folder):
    banks = [nn.MemoryBank(nn.Circle(), 8) for _ in range(3)]
    for bank, rank in zip(banks, (0, dist.get_rank()), strict=False):
        bank(torch.full((2 + rank, 3), 1.0 + rank), [rank] * (2 + rank))
    save(folder, bank=banks[1])
    load(folder, bank=banks[2])
    torch.testing.assert_close(banks[2].state_dict(), banks[0].state_dict())


def test_a_new_bank_resumes_with_one_ranks_whole_queue(pools, tmp_path):
    pools[2].run(bank_resumes, tmp_path)


def test_nothing_saved_is_dropped_silently(tmp_path):
    save(tmp_path, head=nn.Softmax(CLASSES, 8, bias=True, sample_rate=0.5))
    load(tmp_path, head=nn.Softmax(CLASSES, 8, bias=True))
    with pytest.raises(ValueError, match=r"no place for the checkpoint's 'head\.bias'"):
        load(tmp_path, head=nn.Softmax(CLASSES, 8))


def test_another_optimizer_is_refused_and_changes_nothing(tmp_path):
    head, other = nn.ArcFace(CLASSES, 8), nn.ArcFace(CLASSES, 8)
    save(tmp_path, head=head, optimizer=torch.optim.SGD(head.parameters(), 0.1), scaler=None)
    before, extra = other.weight.clone(), torch.zeros(1, requires_grad=True)
    wrong = {"Adam needs": torch.optim.Adam([other.weight]), "groups of": torch.optim.SGD([other.weight, extra], 0.1)}
    for message, optimizer in wrong.items():
        with pytest.raises(ValueError, match=message):
            load(tmp_path, head=other, optimizer=optimizer)
        assert torch.equal(other.weight, before)
    assert load(tmp_path, head=other, scaler=None) == {"scaler": None}


def test_an_interrupted_save_leaves_the_last_checkpoint(tmp_path):
    head = nn.ArcFace(CLASSES, 8)
    (tmp_path / "notes").mkdir()
    save(tmp_path, head=head, step=1)
    saved = head.weight.detach().clone()
    head.weight.data.fill_(math.nan)
    with patch("torch.distributed.checkpoint.FileSystemWriter.finish", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            save(tmp_path, head=head, step=2)
    assert load(tmp_path, head=head) == {"step": 1}
    assert torch.equal(head.weight, saved)
    save(tmp_path, head=head, step=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fastloss-00000002", "notes"]


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    save(tmp_path, backbone=torch.nn.Linear(2, 2), head=nn.ArcFace(CLASSES, 8))
    backbone = torch.nn.Linear(2, 2)
    before = copy.deepcopy(backbone.state_dict())
    for items, message in (({"head": nn.ArcFace(9, 8)}, "[23, 8]"), ({"other": nn.ArcFace(9, 8)}, "other.weight")):
        with pytest.raises(ValueError, match=re.escape(message)):
            load(tmp_path, backbone=backbone, **items)
    torch.testing.assert_close(backbone.state_dict(), before)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "elsewhere", backbone=backbone)


def stepped(classes=CLASSES, features=8, optimizer=torch.optim.Adam, **options):
    head = nn.ArcFace(classes, features, **options)
    optimizer = optimizer(head.parameters())
    head(torch.randn(4, features), [0, 1, 2, 3]).backward()
    optimizer.step()
    return {"head": head, "optimizer": optimizer}


def assert_refused(folder, items, message):
    """An ordinary error, and nothing changed."""
    before = copy.deepcopy({name: item.state_dict() for name, item in items.items()})
    with pytest.raises(ValueError, match=message):
        load(folder, **items)
    assert items["optimizer"].state_dict()["param_groups"] == before["optimizer"]["param_groups"]
    torch.testing.assert_close(items["optimizer"].state_dict()["state"], before["optimizer"]["state"], rtol=0, atol=0)
    torch.testing.assert_close(items["head"].state_dict(), before["head"], rtol=0, atol=0)


DAMAGE = {
    "zeroed": lambda data, at: data[:at] + bytes(400) + data[at + 400 :],
    "truncated": lambda data, at: data[:at],
}


@pytest.mark.parametrize("sizes", [(40, 8), (5000, 64)], ids=["small", "large"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_changes_nothing(tmp_path, sizes, damage):
    saved = stepped(*sizes)
    save(tmp_path, **saved)
    for path in (next(tmp_path.glob("*/*.distcp")), next(tmp_path.glob("*/.metadata"))):
        data = path.read_bytes()
        rows = (saved["head"].weight, *list(saved["optimizer"].state[saved["head"].weight].values())[1:])
        places = [data.index(row[3].detach().numpy().tobytes()) for row in rows] if path.suffix else [len(data) // 2]
        for place in places:
            path.write_bytes(DAMAGE[damage](data, place))
            assert_refused(tmp_path, stepped(*sizes), "is damaged")
        path.write_bytes(data)
    load(tmp_path, **(loaded := stepped(*sizes)))
    assert torch.equal(loaded["head"].weight, saved["head"].weight)


def one_ranks_file_is_damaged(folder):
    items = stepped(process_group=dist.group.WORLD)
    save(folder, **items)
    if dist.get_rank() == 1:
        path, row = next(folder.glob("*/__1_0.distcp")), items["head"].weight[0].detach().numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    dist.barrier()
    assert_refused(folder, stepped(process_group=dist.group.WORLD), r"head\.weight is damaged")


def a_save_that_would_lose_rows(folder):
    items = stepped(24, process_group=dist.group.WORLD)
    save(folder, **items)
    states = {name: item.state_dict() for name, item in items.items()}
    for wrong in (states, items | {"optimizer": states["optimizer"]}, {"W": items["head"].weight.detach()}):
        with pytest.raises(ValueError, match="only rank 0's would be saved"):
            save(folder, **wrong)
    assert torch.equal(export_weight(folder)[items["head"].shard.rows], items["head"].weight)


@pytest.mark.parametrize("check", [one_ranks_file_is_damaged, a_save_that_would_lose_rows])
def test_on_two_ranks(pools, tmp_path, check):
    pools[2].run(check, tmp_path)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_stored_code_runs_only_if_trusted(tmp_path):
    witness = tmp_path / "ran"
    save(tmp_path, **stepped(), extra=MakesAFile(witness))
    assert_refused(tmp_path, stepped(), "trusted=True")
    assert not witness.exists()
    load(tmp_path, trusted=True)
    witness.unlink()
    next(tmp_path.glob("*/*.crc32")).unlink()
    next(tmp_path.glob("*/.metadata")).write_bytes(pickle.dumps(MakesAFile(witness)))
    for read in (load, export_weight):
        with pytest.raises(ValueError, match="no place in a checkpoint's metadata"):
            read(tmp_path)
    assert not witness.exists()


@pytest.mark.parametrize("other", [torch.optim.Adamax, torch.optim.RMSprop, SparseSGD])
def test_adams_state_is_refused_by_others(tmp_path, other):
    save(tmp_path, **stepped())
    assert_refused(tmp_path, stepped(optimizer=other), f"{other.__name__} needs")


def opens_whole(ranks):
    """Beside what each rank of the first release held as it saved."""
    folder, group = FORMAT1 / f"ranks{ranks}", dist.group.WORLD if dist.is_initialized() else None
    backbone, bank = torch.nn.Linear(4, 4), nn.MemoryBank(nn.Circle(), 8)
    head = nn.Softmax(7, 4, bias=True, sample_rate=0.7, sparse_grad=True, process_group=group)
    optimizer = SparseSGD([*backbone.parameters(), *head.parameters()], 0.1, 0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7])
    items = {"backbone": backbone, "head": head, "bank": bank, "optimizer": optimizer, "scheduler": scheduler}
    assert load(folder, **items) == {"step": 1, "notes": {"best": [0.5, None]}}

    held = [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]
    for name in ("backbone", "bank"):
        torch.testing.assert_close(items[name].state_dict(), held[0][name], rtol=0, atol=0)
    assert (
        scheduler.state_dict().items() >= {key: held[0]["scheduler"][key] for key in ("milestones", "_last_lr")}.items()
    )
    assert torch.equal(head.sampler_state, held[0]["head"]["sampler_state"])
    for index, name in ((2, "weight"), (3, "bias")):
        rows = torch.cat([state["head"][name] for state in held])
        momentum = torch.cat([state["optimizer"]["state"][index]["momentum_buffer"] for state in held])
        assert torch.equal(export_weight(folder, f"head.{name}"), rows)
        assert torch.equal(getattr(head, name), rows[head.shard.rows])
        assert torch.equal(optimizer.state[getattr(head, name)]["momentum_buffer"], momentum[head.shard.rows])
    if ranks == (1 if group is None else group.size()):
        for name, item in items.items():
            item.load_state_dict(held[0 if group is None else group.rank()][name])
    head(backbone(torch.randn(2, 4)), [0, 6]).backward()
    optimizer.step()


@pytest.mark.parametrize("written_on", [1, 3])
def test_format_1_folders_open_on_any_ranks(pools, written_on):
    opens_whole(written_on)
    for pool in pools.values():
        pool.run(opens_whole, written_on)


def test_format_1_objects_open_when_trusted():
    assert load(FORMAT1 / "object", trusted=True) == {"step": Fraction(1, 3)}


def test_damage_to_a_format_1_folder_is_found(tmp_path):
    shutil.copytree(FORMAT1 / "ranks1", tmp_path, dirs_exist_ok=True)
    path, row = next(tmp_path.glob("*/*.distcp")), export_weight(tmp_path)[2].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(ValueError, match="is damaged"):
        export_weight(tmp_path)


def test_format_1_state_dicts_give_the_same_losses():
    saved = torch.load(FORMAT1 / "modules.pt")
    modules = {
        "arcface": nn.ArcFace(7, 4, sub_centers=2, scale=torch.nn.Parameter(torch.tensor(1.0)), sample_rate=0.7),
        "sphereface": nn.SphereFace(7, 4, blend_start=100.0),
        "center": nn.Center(7, 4, alpha=0.5),
        "proxy_anchor": nn.ProxyAnchor(7, 4),
        "bank": nn.MemoryBank(nn.Circle(), 8),
        "partial_fc": insightface.PartialFC_V2(insightface.CosFace(), 4, 7),
        "cosface_loss": pml.losses.CosFaceLoss(7, 4),
        "cross_batch_memory": pml.losses.CrossBatchMemory(pml.losses.ContrastiveLoss(), 4, 8),
    }
    modules["cross_batch_memory"].queue_idx = 6  # that library leaves it out of the state_dict
    for name, record in saved["modules"].items():
        modules[name].load_state_dict(record["state"])
        torch.testing.assert_close(modules[name].state_dict(), record["state"], rtol=0, atol=0)
        torch.testing.assert_close(modules[name].eval()(saved["x"], saved["labels"]), record["loss"])
