"""The drop-in beside the real sentence-transformers."""

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.util import dot_score

from fastloss.dropin.sentence_transformers import MultipleNegativesRankingLoss

KINDS = (MultipleNegativesRankingLoss, losses.MultipleNegativesRankingLoss)
SYMMETRIC = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}


def results(kind, options, columns):
    leaves = columns.clone().requires_grad_()
    loss = kind(None, **options).compute_loss_from_embeddings(list(leaves), None)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("columns", [2, 4])
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"scale": 5.0, "gather_across_devices": True}, True),
        (SYMMETRIC, True),
        ({"directions": SYMMETRIC["directions"]}, False),
        ({"similarity_fct": dot_score, "scale": 1.0}, False),
        ({"hardness_mode": "all_negatives", "hardness_strength": 2.0}, False),
    ],
)
def test_values_and_gradients_are_the_originals(options, fused, columns):
    embeddings = torch.randn(columns, 7, 12)
    torch.testing.assert_close(*(results(kind, options, embeddings) for kind in KINDS))
    assert (MultipleNegativesRankingLoss(None, **options).path() == "fused") == fused


def gathered():
    torch.manual_seed(dist.get_rank())
    embeddings, options = torch.randn(3, 4, 12), SYMMETRIC | {"gather_across_devices": True}
    ours, (own_loss, gradient) = (results(kind, options, embeddings) for kind in KINDS)
    dist.all_reduce(own_loss)
    torch.testing.assert_close(ours, (own_loss / 2, gradient))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gathered_from_two_ranks(pools):
    pools[2].run(gathered)


def fine_tuned(kind, folder):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    before = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    topics = [(animal, food) for animal in ("cat", "horse", "parrot") for food in ("fish", "hay", "seeds", "apples")]
    columns = {
        "anchor": [f"Does a {animal} eat {food}?" for animal, food in topics],
        "positive": [f"We gave our {animal} some {food} today." for animal, food in topics],
        "negative": [f"The {animal} walked past a shop that sells {food}." for animal, food in topics],
    }
    # Adam would blow rounding up to a whole step wherever the gradient is 0, as in the attention keys' biases.
    settings = SentenceTransformerTrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=6,
        optim="sgd",
        learning_rate=0.05,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
    )
    trainer = SentenceTransformerTrainer(model, settings, Dataset.from_dict(columns), loss=kind(model))
    trainer.train()
    curve = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    return curve, torch.cat([parameter.detach().flatten() for parameter in model.parameters()]) - before


@pytest.mark.slow
def test_fine_tuning_follows_the_original(tmp_path):
    (curve, moved), (their_curve, they_moved) = (fine_tuned(kind, tmp_path) for kind in KINDS)
    assert len(curve) == 3
    assert they_moved.norm() > 0.01
    torch.testing.assert_close(curve, their_curve, rtol=1e-4, atol=0)
    assert (moved - they_moved).norm() < 1e-4 * they_moved.norm()
