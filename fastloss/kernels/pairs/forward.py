"""The order in which a pair loss's forward kernels run."""

import torch
from torch import Tensor

from fastloss.core import checks, outputs
from fastloss.core.checks import Number
from fastloss.core.plans import PairPlan
from fastloss.kernels.common.device import check_runnable
from fastloss.kernels.common.reduce import reduce_terms
from fastloss.kernels.pairs.chunks import allocate_kept, scored_chunks, unpack
from fastloss.kernels.pairs.operands import Check, prepare_embeddings
from fastloss.kernels.pairs.pools import reduce_pools
from fastloss.kernels.pairs.triplets import mine_triplets


def allocate_pair_forward(plan: PairPlan, x: Tensor, refs: Tensor | None, *_: object) -> list[Tensor]:
    return [*outputs.pair_results(plan, x), *allocate_kept(plan, x, (x if refs is None else refs).shape[0])]


def pair_forward(
    plan: PairPlan,
    results: list[Tensor],
    x: Tensor,
    refs: Tensor | None,
    labels: Tensor | None,
    ref_labels: Tensor | None,
    self_index: Tensor | None,
    table: Tensor | None,
    *given: Number,
) -> None:
    loss, terms, kinds, divisors, numbers, *saved = results
    check_runnable(x, refs, plan.product, *given)
    kept = unpack(saved)
    count = kept.refs.labels.shape[0]
    if not (x.shape[0] and count):
        reduce_terms(plan.reduction, terms.zero_(), loss, divisors)
        kinds.zero_()
        return
    check = None if self_index is None else Check(self_index, limit=count, exempt=-1, message=checks.BAD_SELF_INDEX)
    if labels is None and ref_labels is not None:
        check = Check(ref_labels, limit=x.shape[0], exempt=plan.ignore_index, message=checks.BAD_LABEL)
    source, source_labels = (x, labels) if refs is None else (refs, ref_labels)
    prepare_embeddings(plan, source, source_labels, kept.refs, kept.pivot, given=given, numbers=numbers, check=check)
    if kept.order.shape[0]:
        torch.sort(kept.refs.labels, stable=True, out=(torch.empty_like(kept.order), kept.order))
    for chunk in scored_chunks(plan, kept, x, labels=labels, self_index=self_index, first_pass=True):
        if plan.mining == "pooled":
            reduce_pools(plan, chunk, numbers=numbers, table=table, terms=terms, state=kept.state)
        else:
            mine_triplets(plan, chunk, numbers=numbers, order=kept.order, terms=terms, kinds=kinds)
    reduce_terms(plan.reduction, terms, loss, divisors)
