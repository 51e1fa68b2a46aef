"""The order in which a pair loss's backward kernels run."""

import torch
from torch import Tensor

from fastloss.core.plans import PairPlan
from fastloss.kernels.pairs.anchors import Backward
from fastloss.kernels.pairs.chunks import scored_chunks, unpack
from fastloss.kernels.pairs.dx import side_gradient
from fastloss.kernels.pairs.pools import fill_pool_slopes
from fastloss.kernels.pairs.slopes import Slopes
from fastloss.kernels.pairs.triplets import mine_triplets


def pair_backward(
    plan: PairPlan,
    results: list[Tensor],
    x: Tensor,
    refs: Tensor | None,
    upstream: Tensor,
    labels: Tensor | None,
    self_index: Tensor | None,
    table: Tensor | None,
    terms: Tensor,
    divisors: Tensor,
    numbers: Tensor,
    *saved: Tensor,
) -> None:
    (dx, d_refs, d_learned), kept = results, unpack(saved)
    if not (x.shape[0] and kept.refs.labels.shape[0]):
        dx.zero_()
        d_refs.zero_()
        d_learned.zero_()
        return
    dtype = torch.bfloat16 if kept.refs.precision.backward == torch.bfloat16 else torch.float32
    source, buffer, from_chunks = x if refs is None else refs, None, None
    for chunk in scored_chunks(plan, kept, x, labels=labels, self_index=self_index, first_pass=False):
        rows, (size, width) = chunk.rows, chunk.scores.shape
        buffer = torch.empty_like(chunk.scores, dtype=dtype) if buffer is None else buffer[:size]
        backward = Backward(upstream, upstream.stride(0), upstream.stride(1), divisors=divisors, slopes=buffer)
        if plan.mining == "pooled":
            fill_pool_slopes(
                plan, chunk, numbers=numbers, table=table, state=kept.state, backward=backward, d_learned=d_learned
            )
        else:
            mine_triplets(plan, chunk, numbers=numbers, order=kept.order, backward=backward)

        # Anchors that are their own refs get both sides' gradients. In one chunk, (G + G.T) @ x is one product.
        twice, whole = plan.mirrored and plan.need_x and not plan.symmetric, size == x.shape[0]
        if plan.need_x:
            slopes = Slopes(direct=buffer, transposed=buffer if twice and whole else None, width=width)
            own, out, losses = (x, dx, terms) if whole else (x[rows], dx[rows], terms[0, rows])
            side_gradient(plan, slopes, x=own, own=chunk.anchors, others=kept.refs, out=out, losses=losses)
        if plan.need_refs or (twice and not whole):
            out = d_refs if whole else torch.empty_like(source, dtype=torch.float32)
            slopes = Slopes(direct=None, transposed=buffer, width=width)
            side_gradient(plan, slopes, x=source, own=kept.refs, others=chunk.anchors, out=out)
            if not whole:
                from_chunks = out if from_chunks is None else from_chunks.add_(out)
    if from_chunks is not None:
        dx.add_(from_chunks) if refs is None else d_refs.copy_(from_chunks)
