"""What every pair loss does once it has described its terms."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastloss import _compat, settings
from fastloss._compat import replaced
from fastloss.core import checks
from fastloss.core.checks import Labels, Number
from fastloss.core.plans import PairPlan
from fastloss.distributed import exchange
from fastloss.formulas.tracing import AnchorFormula, Pool
from fastloss.ops.operators import learned_first, needs_grad, number_table
from fastloss.ops.pairs import pair_loss
from fastloss.ops.precision import product_dtype


class TripletStats(NamedTuple):
    """How many of the mined triplets are of each kind, as 0-d int64 tensors."""

    easy: Tensor  # gap >= margin
    semihard: Tensor  # 0 < gap < margin
    hard: Tensor  # gap <= 0


TripletResult = Tensor | tuple[Tensor, TripletStats]


class Pooled(NamedTuple):
    """A loss that pools each anchor's positives and its negatives, and combines the two in the same kernel."""

    positives: Pool
    negatives: Pool
    combine: AnchorFormula
    numbers: dict[str, Number]  # one that `combine` takes gets no gradient
    measure: str = "dot"
    normalize: bool = True
    overlap: bool = False  # the negatives' pool takes the positives too
    split: bool = False  # `combine` gives its two parts different divisors
    symmetric: bool = False  # a pair's slope depends on nothing but that pair
    epsilon: Number | None = None  # multi-similarity's mining, for similarities with two log-sum-exps
    least_positive: float = float("inf")  # which takes the least similar positive to be at most this


class Triplets(NamedTuple):
    margin: Number
    mining: str  # "window", "batch_hard" or "nearest_semihard"
    measure: str
    normalize: bool
    soft: bool = False
    lower: Number = -float("inf")  # the window is lower < gap <= upper...
    upper: Number | None = float("inf")  # ...or with None, lower < gap < margin
    stats: bool = False


class SharedRefs(NamedTuple):
    """In place of a process group, says that every rank has all the refs already."""

    group: exchange.Group


class Refs(NamedTuple):
    vectors: Tensor | None = None
    labels: Labels | None = None
    self_index: Labels | None = None
    process_group: "exchange.Group | SharedRefs | None" = None


def compare(
    x: Tensor, labels: Labels, loss: Pooled | Triplets, reduction: str, ignore_index: int, refs: Refs
) -> TripletResult:
    """`reduction` has been checked."""
    ignore_index, active = checks.integer("ignore_index", ignore_index), reduction == "mean_active"
    reduction, stats = "mean" if active else reduction, isinstance(loss, Triplets) and loss.stats
    if refs.process_group is None:
        labels = checks.labels("labels", labels, x)
        results = run(x, labels, loss, reduction, ignore_index, *_checked(refs, x), active=active, details=stats)
    else:
        results = _across_ranks(x, labels, loss, reduction, ignore_index, refs, active)
    return (results[0], TripletStats(*results[-1].sum(1))) if stats else results[0]


@_compat.disable_compile
def _across_ranks(
    x: Tensor, labels: Labels, loss: Pooled | Triplets, reduction: str, ignore_index: int, refs: Refs, active: bool
) -> tuple[Tensor, Tensor]:
    """This rank's anchors against every rank's refs."""
    given = refs.process_group
    group = given.group if isinstance(given, SharedRefs) else cast(exchange.Group, given)
    exchange.check_group(group)

    def checked() -> list[Tensor]:
        own_labels, (vectors, ref_labels, own) = checks.labels("labels", labels, x).long(), _checked(refs, x)
        if vectors is None or ref_labels is None:
            return [own_labels, x, own_labels, torch.arange(len(x), device=x.device)]
        own = torch.full_like(own_labels, -1) if own is None else own.long()
        checks.self_index(own, len(vectors))
        return [own_labels, vectors, ref_labels.long(), own]

    if isinstance(given, SharedRefs):
        own_labels, vectors, ref_labels, own = checked()
    else:
        (own_labels, vectors, ref_labels, own), (_, rows, label_rows, _) = exchange.agree(group, checked)
        vectors, ref_labels = rows.gather(vectors), label_rows.gather(ref_labels)
        own = torch.where(own < 0, own, own + rows.own.start)
    local = "sum" if reduction == "mean" else reduction
    value, terms, kinds = run(
        x, own_labels, loss, local, ignore_index, vectors, ref_labels, own, active=active, details=True
    )
    if local == "sum":
        value = exchange.summed(value, group)
    if reduction == "mean":
        value = value / exchange.reduced(terms[2].sum(), group).clamp(min=1.0)
    if isinstance(loss, Triplets) and loss.stats:
        kinds = exchange.reduced(kinds.sum(1, keepdim=True), group)
    return value, kinds


def _checked(refs: Refs, x: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if refs.vectors is None:
        if refs.labels is not None or refs.self_index is not None:
            raise ValueError("ref_labels and self_index describe refs, but refs is None")
        return None, None, None
    checks.vectors("refs", refs.vectors, x, at_least=0)
    if refs.labels is None:
        raise ValueError("refs needs ref_labels, one for each of its rows, got None")
    self_index = None if refs.self_index is None else checks.labels("self_index", refs.self_index, x)
    return refs.vectors, checks.labels("ref_labels", refs.labels, refs.vectors), self_index


def run(
    x: Tensor,
    labels: Tensor | None,
    loss: Pooled | Triplets,
    reduction: str,
    ignore_index: int,
    refs: Tensor | None = None,
    ref_labels: Tensor | None = None,
    self_index: Tensor | None = None,
    active: bool = False,
    details: bool = False,
) -> tuple[Tensor, ...]:
    """Call the operator on checked arguments. Without labels, the anchors are class proxies."""
    proxies, others = labels is None, x if refs is None else refs
    embeddings, weights = (others, x) if proxies else (x, others)
    product = product_dtype(embeddings, weights, allow_half=loss.measure == "dot")
    plan = PairPlan(
        backend=settings.backend_for(x, product),
        product=product,
        workspace=settings.workspace_limit(x if proxies else None),
        measure=loss.measure,
        normalize=loss.normalize or loss.measure == "cosine",
        reduction=reduction,
        active=active,
        ignore_index=ignore_index,
        need_x=needs_grad(x),
        need_refs=needs_grad(refs),
        mirrored=refs is None,
        mining="pooled" if isinstance(loss, Pooled) else loss.mining,
    )
    if isinstance(loss, Pooled):
        plan, table, (a, b, c) = _plan_pools(plan, loss, x)
        epsilon = 0.0 if loss.epsilon is None else loss.epsilon
    else:
        plan, table = replaced(plan, soft=loss.soft, open_window=loss.upper is None, stats=loss.stats), None
        a, b, c, epsilon = loss.margin, loss.lower, loss.margin if loss.upper is None else loss.upper, 0.0
    return pair_loss(x, refs, table, labels, ref_labels, self_index, a, b, c, epsilon, details, plan)


def _plan_pools(plan: PairPlan, loss: Pooled, x: Tensor) -> tuple[PairPlan, Tensor | None, list[Number]]:
    """Also returns the formulas' numbers: as a table, or as three scalars, which take no launch."""
    numbers, learned = learned_first(loss.numbers)
    plan = replaced(
        plan,
        positive=loss.positives.formula,
        negative=loss.negatives.formula,
        combine=loss.combine,
        numbers=" ".join(list(numbers)),
        learned=learned,
        lse_positives=loss.positives.reduction == "logsumexp",
        lse_negatives=loss.negatives.reduction == "logsumexp",
        overlap=loss.overlap,
        split=loss.split,
        symmetric=loss.symmetric and plan.mirrored and plan.reduction != "none" and not learned,
        filtered=loss.epsilon is not None,
        least_positive=loss.least_positive,
    )
    if learned or len(numbers) > 3 or any(isinstance(value, Tensor) and value.dim() > 0 for value in numbers.values()):
        return plan, number_table(numbers, x, plan.product), [0.0] * 3
    return plan, None, [*numbers.values(), *[0.0] * (3 - len(numbers))]
