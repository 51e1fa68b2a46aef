"""sentence-transformers' in-batch loss, for its trainer."""

import torch
import torch.distributed as dist
from sentence_transformers.sentence_transformer import losses as original
from sentence_transformers.util import cos_sim
from torch import Tensor

import fastloss

__all__ = ["MultipleNegativesRankingLoss"]


class MultipleNegativesRankingLoss(original.MultipleNegativesRankingLoss):
    """sentence-transformers' class, with its arguments. It runs `fastloss.infonce` where that is the same loss.

    The dataset's first column holds the queries, its second their matches, and any others hold extra negatives.

    Example:
        >>> model = None  # your SentenceTransformer
        >>> fastloss.dropin.sentence_transformers.MultipleNegativesRankingLoss(model).path()
        'fused'
    """

    def path(self) -> str:
        """Either "fused", or why it runs sentence-transformers' code."""
        if self.similarity_fct is not cos_sim:
            reason = "its similarity is not the cosine"
        elif self.hardness_mode is not None and self.hardness_strength > 0:
            reason = "it weighs negatives by their hardness"
        elif set(self.directions) != {"query_to_doc"} and not self._symmetric:
            reason = "its directions are not covered"
        else:
            return "fused"
        return f"sentence-transformers, as {reason}"

    @property
    def _symmetric(self) -> bool:
        return set(self.directions) == {"query_to_doc", "doc_to_query"} and self.partition_mode == "per_direction"

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor) -> Tensor:
        if self.path() != "fused" or len(embeddings) < 2:  # that library raises for a single column
            return super().compute_loss_from_embeddings(embeddings, labels)
        return fastloss.infonce(
            embeddings[0],
            torch.cat(embeddings[1:]),
            scale=self.scale,
            symmetric=self._symmetric,
            process_group=dist.group.WORLD if self.gather_across_devices and dist.is_initialized() else None,
        )
