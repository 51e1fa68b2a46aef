"""Inside the real transformers, accelerate and Lightning."""

import os
import re
from pathlib import Path
from runpy import run_path

import pytest
import torch
import transformers

from fastloss import nn, sampling
from fastloss.dropin import insightface, pml
from support import reference
from support.backends import running_on
from support.ranks import run_program

PAGE = Path(__file__).parent.parent / "docs" / "frameworks.md"
LOSSES = {
    "arcface": lambda D, C: nn.ArcFace(C, D, margin=0.2, scale=30.0),
    "sampled": lambda D, C: nn.CosFace(C, D, sample_rate=0.5),
    "annealed": lambda D, C: nn.LSoftmax(C, D, blend_start=100.0),
    "softmax": lambda D, C: nn.Softmax(C, D, bias=True, device="cpu"),
    "center": lambda D, C: nn.Center(C, D, alpha=0.5),
    "curricular": lambda D, C: nn.CurricularFace(C, D),
    "sphereface2": lambda D, C: nn.SphereFace2(C, D),
    "proxies": lambda D, C: nn.ProxyAnchor(C, D, margin=0.2),
    "bank": lambda D, C: nn.MemoryBank(nn.Circle(margin=0.2), 700, embedding_size=D),
    "learned": lambda D, C: nn.ArcFace(C, D, scale=torch.nn.Parameter(torch.tensor(30.0))),
    "partial-fc": lambda D, C: insightface.PartialFC_V2(insightface.ArcFace(), D, C),
    "pml": lambda D, C: pml.losses.ArcFaceLoss(C, D),
    "pml-sphereface": lambda D, C: pml.losses.SphereFaceLoss(C, D),
    "pml-proxies": lambda D, C: pml.losses.ProxyNCALoss(C, D),
}


class Config(transformers.PreTrainedConfig):
    model_type = "embedder"


class Embedder(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.backbone = torch.nn.Linear(5, config.features)
        self.head = LOSSES[config.loss](config.features, config.classes) if config.loss else None
        self.post_init()

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)


def step(model, inputs, labels):
    loss = model.train()(inputs, labels)
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(
    ("backend_name", "rows", "features", "classes"),
    [("torch", 6, 32, 50), ("torch", 300, 64, 5000), ("triton", 6, 8, 9)],
)
@pytest.mark.parametrize("loss", LOSSES)
def test_from_pretrained_gives_the_saved_loss(tmp_path, loss, backend_name, rows, features, classes):
    with running_on(backend_name) as backend:
        model = Embedder(Config(loss=loss, features=features, classes=classes)).to(backend.device)
        batch = torch.randn(rows, 5, device=backend.device), torch.arange(rows, device=backend.device) % 3
        model(*batch)
        model.save_pretrained(tmp_path)
        loaded = Embedder.from_pretrained(tmp_path).to(backend.device)
        for parameter in loaded.parameters():  # they lie unaligned in the file, which changes a product's rounding
            parameter.data = parameter.data.clone()
        torch.testing.assert_close(step(loaded, *batch), step(model, *batch), rtol=0, atol=0)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_head_that_the_checkpoint_lacks_starts_as_usual(tmp_path, loss):
    Embedder(Config(loss=None, features=32, classes=500)).save_pretrained(tmp_path)
    model, usual = Embedder.from_pretrained(tmp_path, loss=loss), LOSSES[loss](32, 500).state_dict()
    batch = torch.randn(6, 5), torch.arange(6) % 3
    if loss == "learned":
        with pytest.raises(ValueError, match="scale must be"):
            model(*batch)
        return
    for name, value in model.head.state_dict().items():
        if value.is_floating_point() and value.numel() > 1:
            assert value.std().item() == pytest.approx(usual[name].std().item(), rel=0.15)
        elif name != "sampler_state":
            assert torch.equal(value, usual[name])
    assert model(*batch).isfinite()


def fsdp_on_cpu():
    """Accelerate makes this switch only for accelerators."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    original = AcceleratorState.__init__

    def switched(state, *arguments, fsdp_plugin=None, **options):
        original(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = switched
    os.environ["ACCELERATE_USE_CPU"] = "true"


def in_one_process(page, ranks_by_epoch):
    """Plain PyTorch on the whole batch, and on the classes that those ranks draw."""
    model, data = page["Model"](), page["dataset"]()
    optimizer, state = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), model.head.sampler_state
    for ranks in ranks_by_epoch:
        for batch in torch.utils.data.DataLoader(data, page["BATCH"]):
            labels, blocks = batch["labels"], torch.arange(page["CLASSES"]).chunk(ranks)
            draws = [sampling.sample_classes(labels, state, -100, int(b[0]), len(b), len(b) // 5) for b in blocks]
            used = torch.cat([block[ids[ids >= 0]] for block, ids in zip(blocks, draws, strict=True)])
            state[1] += 1
            optimizer.zero_grad()
            x = model.backbone(batch["inputs"])
            reference.arcface(x, model.head.weight[used], torch.searchsorted(used, labels)).backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
            optimizer.step()
    return model


@pytest.mark.parametrize("program", ["train_fsdp.py", "train_lightning.py", "train_trainer.py"])
def test_the_docs_programs_match_one_process(tmp_path, program):
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE.read_text(), re.S):
        (tmp_path / name).write_text(code)
    for ranks, epochs in ((2, "1"), (3, "2")):
        run_program(tmp_path / program, ranks, epochs, prepare=fsdp_on_cpu if "trainer" in program else None)
    page = run_path(str(tmp_path / "model.py"))
    start, wanted = page["Model"]().state_dict(), in_one_process(page, (2, 3))
    exported, inputs = torch.export.load(tmp_path / "model.pt2"), torch.randn(7, 32)
    assert torch.equal(exported.state_dict["head.sampler_state"], wanted.head.sampler_state)
    for name, value in wanted.named_parameters():
        assert (exported.state_dict[name] - value).norm() <= 1e-3 * (value - start[name]).norm()
    torch.testing.assert_close(exported.module()(inputs), wanted(inputs), rtol=0, atol=1e-2)


UNDER_DDP = """
import pytest, torch, torch.distributed as dist, lightning, transformers
from torch.distributed.device_mesh import init_device_mesh
import fastloss

class Model(lightning.LightningModule):
    _ddp_params_and_buffers_to_ignore = ["head.weight"]

    def __init__(self, plain):
        super().__init__()
        self.backbone = torch.nn.Linear(5, 8)
        self.head = fastloss.nn.ArcFace(136, 8, process_group=dist.group.WORLD if plain else None)
        if not plain:
            fastloss.distributed.shard_classes(self.head, init_device_mesh("cpu", (2,)))

    def forward(self, inputs, labels):
        raise AssertionError("training began")

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

dist.init_process_group("gloo")
data = torch.utils.data.StackDataset(inputs=torch.randn(8, 5), labels=torch.arange(8))
for plain in (True, False):
    with pytest.raises(RuntimeError, match="cannot wrap a sharded head.*shard_classes"):
        lightning.Trainer(strategy="ddp", devices=2, logger=False).fit(Model(plain), torch.utils.data.DataLoader(data))
    with pytest.raises(RuntimeError, match="cannot wrap a sharded head.*shard_classes"):
        arguments = transformers.TrainingArguments("out", use_cpu=True)
        transformers.Trainer(Model(plain), arguments, train_dataset=data).train()
"""


def test_trainers_under_ddp_refuse_a_sharded_head(tmp_path):
    (tmp_path / "train.py").write_text(UNDER_DDP)
    run_program(tmp_path / "train.py", 2)
