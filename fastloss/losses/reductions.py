"""The matrix of a head or of a batch's pairs, reduced to a few differentiable numbers a row."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastloss import _compat
from fastloss._compat import replaced
from fastloss.core import checks
from fastloss.core.checks import FINITE, POSITIVE, Labels, Number
from fastloss.core.head import HeadResult, Subset, Targets
from fastloss.core.plans import COS, HAS_TARGET, LOWEST, OTHERS, SIN
from fastloss.distributed import exchange
from fastloss.formulas import objectives
from fastloss.formulas.classes import scaled
from fastloss.formulas.pairs import over_each_kind
from fastloss.formulas.tracing import Formula, Pool
from fastloss.losses.comparison import Pooled, Refs, compare
from fastloss.losses.head import Classes, checked_subset, classify
from fastloss.losses.rows import Hardest, Head, Terms, plan_head, row_statistics
from fastloss.ops.head import head_targets

_MEASURES = ("dot", "euclidean", "squared", "cosine")


class ClassRows(NamedTuple):
    """What `reduce_classes` finds. All are [B], and 0 or False in an ignored row."""

    others: Tensor  # the pool of every class but the target
    cos: Tensor  # the target's cosine
    sin: Tensor  # its sine, which keeps its digits at small angles; it carries no gradient
    counted: Tensor  # False in an ignored row

    @property
    def angle(self) -> Tensor:
        """The target's angle. Unlike `cos.acos()`, it has a finite slope at 0 and pi."""
        cos = self.cos.detach()
        return torch.atan2(self.sin, cos) - (self.cos - cos) / self.sin.clamp(min=1e-6)


class PairPool(NamedTuple):
    """One pool of each anchor. Both are [B]. An empty sum is 0, and an empty log-sum-exp -1e30."""

    value: Tensor
    count: Tensor  # type: ignore[assignment]


def reduce_classes(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    others: Pool | None = None,
    hardest: Hardest | None = None,
    ignore_index: int = -100,
    classes: Classes = None,
    **numbers: Number,
) -> ClassRows:
    """Each row's target cosine, and one pool of its cosines c with all the other classes.

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        others: What each other class adds, and how that is pooled. By default it is log sum exp(scale * c).
        hardest: Another formula for each row's most similar other classes.
        ignore_index: The label of rows that take no part.
        classes: The rows of `W` to use, as in the built-in heads.
        **numbers: The formula's numbers, or without one `scale`. Each is a float or a 0-d tensor, and a formula's may
            be a [B] tensor. Tensors get gradients.

    Example:
        >>> x, W, labels = torch.randn(8, 16), torch.randn(100, 16), torch.arange(8)
        >>> rows = reduce_classes(x, W, labels, scale=64.0)
        >>> loss = reduce_rows(torch.nn.functional.softplus(rows.others - 64.0 * (rows.cos - 0.35)), rows.counted)
    """
    labels, ignore_index, subset = _checked_inputs(x, W, labels, ignore_index, classes)
    if others is None and hardest is None:
        _require_names(["scale"], numbers)
        head = Head(checks.number("scale", numbers["scale"], x, POSITIVE, learnable=True))
    else:
        head = Head(1.0, terms=_checked_terms(others or Pool(scaled, "logsumexp"), hardest, None, numbers, x))
    plan = plan_head(x, W, head, subset, ignore_index=ignore_index, smooth=False, stats=False, matrix=False)
    rows, _ = row_statistics(x, W, labels, head, subset, plan)
    counted = rows[HAS_TARGET] > 0
    pool = torch.where(rows[OTHERS] == -torch.inf, LOWEST, rows[OTHERS]).where(counted, 0.0)
    return ClassRows(others=pool, cos=rows[COS].where(counted, 0.0), sin=rows[SIN].detach(), counted=counted)


def class_loss(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    target: Formula,
    others: Pool,
    hardest: Hardest | None = None,
    steep: bool = False,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
    **numbers: Number,
) -> HeadResult:
    """A whole head from two formulas of the cosine, with the options of the built-in heads.

    If `others` is a log-sum-exp, the formulas give logits and the loss is their cross-entropy. If it is a sum, they
    give losses, and a row's loss is their total.

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        target: The term of each row's own class.
        others: The term of each other class, and how those are pooled.
        hardest: Another formula for each row's most similar other classes.
        steep: Say so if a term's slope in the cosine can pass about 100. The kernels then multiply in float16 in
            place of bfloat16, whose rounding would show.
        reduction, ignore_index, return_stats, classes: As in `fastloss.arcface`.
        label_smoothing, class_weight: The same, for a cross-entropy only.
        **numbers: The formulas' numbers. Each is a float, a 0-d tensor or a [B] tensor. Tensors get gradients.

    Example:
        >>> x, W, labels = torch.randn(8, 16), torch.randn(100, 16), torch.arange(8)
        >>> target, others = formula(lambda c, margin: 64 * (c - margin)), formula(lambda c: 64 * c)
        >>> loss = class_loss(x, W, labels, target=target, others=Pool(others, "logsumexp"), margin=0.35)
    """
    checks.embeddings("x", x)
    checks.vectors("W", W, x, sub_centers=True)
    if not isinstance(target, Formula):
        raise TypeError(f"target must be a function marked with @formula, got {target!r}")
    terms = _checked_terms(others, hardest, target, numbers, x)
    if others.reduction == "sum" and (label_smoothing or class_weight is not None):
        raise ValueError("label_smoothing and class_weight need a cross-entropy, so others must be a log-sum-exp")
    objective = objectives.summed if others.reduction == "sum" else objectives.cross_entropy
    return classify(
        x,
        W,
        labels,
        Head(1.0, objective=objective, terms=terms, steep=checks.flag("steep", steep)),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def target_cosines(
    x: Tensor, W: Tensor, labels: Labels, *, ignore_index: int = -100, classes: Classes = None
) -> Targets:
    """Each row against its own class alone, with no gradient: for a formula's number that depends on the target.

    Args:
        x, W, labels, ignore_index, classes: As in `reduce_classes`.

    Example:
        >>> target_cosines(torch.tensor([[3.0, 4.0]]), torch.eye(2), [1]).cos
        tensor([0.8000])
    """
    labels, ignore_index, subset = _checked_inputs(x, W, labels, ignore_index, classes)
    x, W = x.detach(), W.detach()
    plan = plan_head(x, W, Head(1.0), subset, ignore_index=ignore_index, smooth=False, stats=False, matrix=False)
    (rows,) = head_targets(plan, x, W, labels)
    if subset.group is not None:
        rows = exchange.reduced(rows, subset.group)
    return Targets(cos=rows[COS], sin=rows[SIN], counted=rows[HAS_TARGET] > 0)


def _checked_inputs(
    x: Tensor, W: Tensor, labels: Labels, ignore_index: int, classes: Classes
) -> tuple[Tensor, int, Subset]:
    checks.embeddings("x", x)
    checks.vectors("W", W, x, sub_centers=True)
    labels, ignore_index = checks.labels("labels", labels, x), checks.integer("ignore_index", ignore_index)
    return labels, ignore_index, checked_subset(classes, W, labels, ignore_index)


def _checked_terms(
    others: Pool, hardest: Hardest | None, target: Formula | None, numbers: dict[str, Number], x: Tensor
) -> Terms:
    names = _number_names("others", others)
    if target is not None:
        names += [name for name in target.parameters[1:] if name not in names]
    if hardest is not None:
        if not isinstance(hardest, Hardest) or not isinstance(hardest.formula, Formula):
            raise TypeError(f"hardest must be a Hardest of a function marked with @formula, got {hardest!r}")
        hardest = replaced(hardest, k=checks.integer("the k of hardest", hardest.k, at_least=1))
        names += [name for name in hardest.formula.parameters[1:] if name not in names]
    return Terms(others, _checked_numbers(names, numbers, x), hardest, target)


def reduce_pairs(
    x: Tensor,
    labels: Labels,
    *,
    positives: Pool,
    negatives: Pool | None = None,
    others: Pool | None = None,
    measure: str = "dot",
    normalize: bool = True,
    ignore_index: int = -100,
    refs: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_index: Labels | None = None,
    process_group: "exchange.Group | None" = None,
    **numbers: Number,
) -> tuple[PairPool, PairPool]:
    """Each row as an anchor: the pool of its positives, then that of its negatives or of all the others.

    Args:
        x: [B, D] embeddings.
        labels: [B] ids. An ignored row has two empty pools.
        positives: What each other row with the anchor's label adds, and how that is pooled. Its formula may take an
            argument named `negatives`, which is the value of the anchor's second pool.
        negatives: The same for the rows with another label.
        others: In place of `negatives`, a pool of positives and negatives alike.
        measure: The formulas' score: "dot", or the distance "euclidean", "squared" or "cosine" (1 - cos).
        normalize: Whether the rows are normalised first.
        ignore_index, refs, ref_labels, self_index, process_group: As in the built-in pair losses.
        **numbers: The formulas' numbers. Each is a float, a 0-d tensor or a [B] tensor. Tensors get gradients.

    Example:
        >>> scaled = formula(lambda s, scale: scale * s)
        >>> x, labels, pool = torch.randn(8, 16), torch.arange(8) // 2, Pool(scaled, "logsumexp")
        >>> own, everyone = reduce_pairs(x, labels, positives=pool, others=pool, scale=10.0)
        >>> loss = reduce_rows(everyone.value - own.value, own.count > 0)
    """
    checks.embeddings("x", x)
    checks.choice("measure", measure, _MEASURES)
    second = negatives if others is None else others
    if second is None or (negatives is not None and others is not None):
        raise TypeError("reduce_pairs takes either negatives= or others=")
    names = [name for name in _number_names("positives", positives) if name != "negatives"]
    names += [name for name in _number_names("negatives" if others is None else "others", second) if name not in names]
    loss = Pooled(
        positives=positives,
        negatives=second,
        combine=over_each_kind,
        numbers=_checked_numbers(names, numbers, x),
        measure=measure,
        normalize=checks.flag("normalize", normalize),
        overlap=others is not None,
    )
    terms = compare(x, labels, loss, "pools", ignore_index, Refs(refs, ref_labels, self_index, process_group))
    first, last, first_count, last_count = cast(Tensor, terms).unbind()
    nan_or_zero = first.detach() * 0.0  # the back ends report a row that is not finite in the first pool

    def finished(pool: Pool, value: Tensor, count: Tensor) -> PairPool:
        empty = LOWEST if pool.reduction == "logsumexp" else 0.0
        return PairPool(value.where(count > 0, empty) + nan_or_zero, count.detach())

    return finished(positives, first, first_count), finished(second, last, last_count)


def reduce_rows(
    losses: Tensor, counts: Tensor, reduction: str = "mean", *, process_group: "exchange.Group | None" = None
) -> Tensor:
    """The loss from each row's, leaving out the rows that do not count. With none left it is 0.

    Args:
        losses: [B].
        counts: [B] booleans, or how many terms each row's loss is the sum of. The mean divides by their total.
        reduction: "mean", "sum" or "none".
        process_group: Reduces over every rank's rows, for pools from `reduce_pairs` with that group.

    Example:
        >>> reduce_rows(torch.tensor([1.0, 3.0, 9.0]), torch.tensor([True, True, False]))
        tensor(2.)
    """
    checks.floats("losses", losses)
    checks.choice("reduction", reduction, checks.REDUCTIONS)
    if not isinstance(counts, Tensor) or losses.dim() != 1 or counts.shape != losses.shape:
        came = list(counts.shape) if isinstance(counts, Tensor) else type(counts).__name__
        raise ValueError(f"losses and counts must both have shape [B], got {list(losses.shape)} and {came}")
    losses = losses.where(counts > 0, 0.0)
    if reduction == "none":
        return losses
    total, count = losses.sum(), counts.detach().sum()
    if process_group is not None:
        total, count = _over_ranks(total, count, process_group)
    return total / count.where(count > 0, 1) if reduction == "mean" else total


@_compat.disable_compile
def _over_ranks(total: Tensor, count: Tensor, group: "exchange.Group") -> tuple[Tensor, Tensor]:
    exchange.check_group(group)
    return exchange.summed(total, group), exchange.reduced(count, group)


def _number_names(name: str, pool: Pool) -> list[str]:
    if not isinstance(pool, Pool) or not isinstance(pool.formula, Formula):
        raise TypeError(f"{name} must be a Pool of a function marked with @formula, got {pool!r}")
    checks.choice(f"the reduction of {name}", pool.reduction, ("sum", "logsumexp"))
    return list(pool.formula.parameters[1:])


def _require_names(names: list[str], numbers: dict[str, Number]) -> None:
    if sorted(numbers) != sorted(names):
        raise TypeError(f"this call needs the numbers {names}, got {list(numbers)}")


def _checked_numbers(names: list[str], numbers: dict[str, Number], x: Tensor) -> dict[str, Number]:
    _require_names(names, numbers)
    return {name: checks.number(name, numbers[name], x, FINITE, per_row=True, learnable=True) for name in names}
