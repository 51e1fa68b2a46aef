"""Cross-entropy over class weights, with the margins of the face-recognition papers."""

import math
from collections.abc import Callable

from torch import Tensor

from fastloss._compat import replaced
from fastloss.core import checks
from fastloss.core.checks import ANGLE, AT_LEAST_ONE, FINITE, NON_NEGATIVE, POSITIVE, Labels, Number
from fastloss.core.head import HeadResult
from fastloss.distributed.head import over_mesh
from fastloss.formulas import margins
from fastloss.formulas.classes import nearer, scaled
from fastloss.formulas.tracing import Pool
from fastloss.losses.head import Classes, classify
from fastloss.losses.rows import Hardest, Head, Terms

PAST_PI: dict[str, Callable] = {
    "linear": margins.linear,
    "continuous": margins.continuous,
    "clip": margins.clip,
    "unfold": margins.unfold,
    "wrap": margins.wrap,
}


def softmax(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """Cross-entropy over the logits x @ W.T + bias, without holding them.

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights.
        labels: [B] classes.
        bias: [C].
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.softmax(x, W, labels, label_smoothing=0.1)
    """
    if checks.is_dtensor(W):
        return over_mesh(softmax, **locals())
    check_inputs(x, W)
    if bias is not None:
        checks.floats("bias", bias)
        checks.same_device("bias", bias, x)
        if bias.shape != W.shape[:1]:
            raise ValueError(f"bias must have shape [{W.shape[0]}], got {list(bias.shape)}")
    head = Head(scale=None, normalize_weight=False, bias=bias)
    return classify(
        x,
        W,
        labels,
        head,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def lsoftmax(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    margin: Number = 4,
    blend: Number = 5.0,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """L-Softmax (Liu et al., Large-Margin Softmax Loss, ICML 2016): the target's angle is multiplied by a margin.

    Cross-entropy over the logits x . w. With theta the angle to the target's w, the target's logit becomes

        |x| |w| (blend cos(theta) + psi) / (1 + blend)
        psi = (-1)^k cos(margin theta) - 2k, where k = floor(margin theta / pi)

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights.
        labels: [B] classes.
        margin: Any number from 1 up.
        blend: The paper's lambda, the weight of the plain cosine. At 0 training collapses.
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.lsoftmax(x, W, labels, margin=2)
    """
    if checks.is_dtensor(W):
        return over_mesh(lsoftmax, **locals())
    check_inputs(x, W)
    head = _multiplicative_head(x, margin, blend, scale=None, normalize_weight=False)
    return classify(
        x,
        W,
        labels,
        head,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def sphereface(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    margin: Number = 1.5,
    blend: Number = 0.0,
    scale: Number | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """A-Softmax (Liu et al., SphereFace, CVPR 2017): L-Softmax with normalised weights.

    Cross-entropy over the logits |x| cos(theta), with theta the angle to a class. The target's logit becomes

        |x| (blend cos(theta) + psi) / (1 + blend)
        psi = (-1)^k cos(margin theta) - 2k, where k = floor(margin theta / pi)

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights.
        labels: [B] classes.
        margin: Any number from 1 up.
        blend: The paper's lambda, the weight of the plain cosine.
        scale: If given, it takes the place of |x|. A 0-d tensor gets a gradient.
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.sphereface(x, W, labels, margin=4, blend=5.0)
    """
    if checks.is_dtensor(W):
        return over_mesh(sphereface, **locals())
    check_inputs(x, W)
    head = _multiplicative_head(x, margin, blend, None if scale is None else checked_scale(scale, x), True)
    return classify(
        x,
        W,
        labels,
        head,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def cosface(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    margin: Number = 0.35,
    scale: Number = 64.0,
    filter_above: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """CosFace (Wang et al., CVPR 2018): a margin is taken from the target's cosine.

    Cross-entropy over the logits scale * c, with c the cosine to a class. The target's is scale * (c - margin).

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        margin: A number, a 0-d tensor or a [B] tensor. A tensor gets a gradient.
        scale: What multiplies every cosine. A 0-d tensor gets a gradient.
        filter_above: Other classes' cosines above this count as 0.
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.cosface(x, W, labels, margin=0.4)
    """
    if checks.is_dtensor(W):
        return over_mesh(cosface, **locals())
    check_inputs(x, W, sub_centers=True)
    head = Head(
        checked_scale(scale, x),
        m3=checks.number("margin", margin, x, FINITE, per_row=True, learnable=True),
        filter_above=_checked_filter(filter_above),
    )
    return classify(
        x,
        W,
        labels,
        head,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def arcface(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    margin: Number = 0.5,
    scale: Number = 64.0,
    past_pi: str = "linear",
    easy_margin: bool = False,
    straight_through: bool = False,
    hard_k: int = 0,
    hard_margin: Number = 0.0,
    filter_above: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """ArcFace (Deng et al., CVPR 2019): a margin is added to the target's angle.

    Cross-entropy over the logits scale * c, with c = cos(theta) the cosine to a class. The target's logit is
    scale * cos(theta + margin).

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        margin: In radians: a number, a 0-d tensor or a [B] tensor. A tensor gets a gradient.
        scale: What multiplies every cosine. A 0-d tensor gets a gradient.
        past_pi: What replaces the cosine once theta + margin passes pi, where it would rise again. "linear" is
            c - margin sin(margin), "continuous" is c - 1 + cos(margin), "clip" is -1, "unfold" goes on falling as
            in `sphereface`, and "wrap" lets it rise.
        easy_margin: Whether the margin applies only where c > 0.
        straight_through: Whether the target's logit takes slope `scale` in c, whatever the margin does to its value.
        hard_k, hard_margin: The inter-top-k penalty (Zhao et al., ICASSP 2022). Each row's `hard_k` most similar other
            classes get scale * cos(theta - hard_margin). Ties go to the lower id.
        filter_above: Other classes' cosines above this count as 0.
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss, stats = fastloss.arcface(x, W, labels, return_stats=True)
        >>> accuracy = (stats.predicted == labels).float().mean()
    """
    if checks.is_dtensor(W):
        return over_mesh(arcface, **locals())
    check_inputs(x, W, sub_centers=True)
    checks.choice("past_pi", past_pi, PAST_PI)
    head = Head(
        checked_scale(scale, x),
        margin=PAST_PI[past_pi],
        m2=checks.number("margin", margin, x, ANGLE, per_row=True, learnable=True),
        easy_margin=checks.flag("easy_margin", easy_margin),
        straight_through=checks.flag("straight_through", straight_through),
        filter_above=_checked_filter(filter_above),
    )
    hard_margin = checks.number("hard_margin", hard_margin, x, ANGLE, learnable=True)
    if checks.integer("hard_k", hard_k, at_least=0):
        head = _with_hard_classes(head, int(hard_k), hard_margin)
    return classify(
        x,
        W,
        labels,
        head,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def margin_softmax(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    m1: Number = 1.0,
    m2: Number = 0.0,
    m3: Number = 0.0,
    scale: Number = 64.0,
    psi: Callable[[Tensor], Tensor] | None = None,
    past_pi: str | None = None,
    easy_margin: bool = False,
    straight_through: bool = False,
    filter_above: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """The three margins together (Deng et al., ArcFace, CVPR 2019), or a margin of your own.

    Cross-entropy over the logits scale * c, with c = cos(theta) the cosine to a class. The target's logit is
    scale * (cos(m1 theta + m2) - m3), or scale * psi(c).

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        m1: What multiplies the angle.
        m2, m3: Each a number, a 0-d tensor or a [B] tensor. A tensor gets a gradient. `m2` is in radians.
        scale: What multiplies every cosine. A 0-d tensor gets a gradient.
        psi: In place of the margins, a differentiable function from the [B] target cosines to [B].
        past_pi: As in `arcface`. The default is "linear" if m1 = 1, and "unfold" otherwise.
        easy_margin: Whether the margin applies only where c > 0.
        straight_through: Whether the target's logit takes slope `scale` in c, whatever the margin does to its value.
        filter_above: Other classes' cosines above this count as 0.
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.margin_softmax(x, W, labels, m2=0.3, m3=0.2)
        >>> loss = fastloss.margin_softmax(x, W, labels, psi=lambda c: 1 - 2 * c.acos() / torch.pi)
    """
    if checks.is_dtensor(W):
        return over_mesh(margin_softmax, **locals())
    check_inputs(x, W, sub_centers=True)
    head = combined_head(x, m1, m2, m3, scale, psi, past_pi, easy_margin, straight_through)
    head = replaced(head, filter_above=_checked_filter(filter_above))
    return classify(
        x,
        W,
        labels,
        head,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def combined_head(
    x: Tensor,
    m1: Number,
    m2: Number,
    m3: Number,
    scale: Number,
    psi: Callable[[Tensor], Tensor] | None,
    past_pi: str | None,
    easy_margin: bool,
    straight_through: bool,
) -> Head:
    m1 = checks.number("m1", m1, x, POSITIVE)
    m2 = checks.number("m2", m2, x, ANGLE, per_row=True, learnable=True)
    m3 = checks.number("m3", m3, x, FINITE, per_row=True, learnable=True)
    if past_pi is not None:
        checks.choice("past_pi", past_pi, PAST_PI)
    if past_pi in ("linear", "continuous"):
        _require_value(m1, 1.0, f"past_pi={past_pi!r} needs m1 = 1; use 'unfold', 'clip' or 'wrap'")

    if psi is not None:
        checks.function("psi", psi)
        for value, neutral in ((m1, 1.0), (m2, 0.0), (m3, 0.0)):
            _require_value(value, neutral, "psi replaces the margins: leave m1 = 1, m2 = 0 and m3 = 0")
        margin: Callable = margins.no_margin
    elif isinstance(m1, Tensor):
        margin = margins.linear_or_unfold if past_pi is None else PAST_PI[past_pi]
    elif m1 == 1 and not isinstance(m2, Tensor) and m2 == 0:
        margin = margins.no_margin
    else:
        margin = PAST_PI[past_pi or ("linear" if m1 == 1 else "unfold")]
    return Head(
        checked_scale(scale, x),
        margin=margin,
        m1=m1,
        m2=m2,
        m3=m3,
        psi=psi,
        easy_margin=checks.flag("easy_margin", easy_margin),
        straight_through=checks.flag("straight_through", straight_through),
    )


def check_inputs(x: Tensor, W: Tensor, *, sub_centers: bool = False) -> None:
    checks.embeddings("x", x)
    checks.vectors("W", W, x, sub_centers=sub_centers)


def checked_scale(scale: Number, x: Tensor) -> Number:
    return checks.number("scale", scale, x, POSITIVE, learnable=True)


def _multiplicative_head(
    x: Tensor, margin: Number, blend: Number, scale: Number | None, normalize_weight: bool
) -> Head:
    m1, blend = checks.number("margin", margin, x, AT_LEAST_ONE), checks.number("blend", blend, x, NON_NEGATIVE)
    return Head(scale, normalize_weight, margin=margins.unfold, m1=m1, blend=blend)


def _with_hard_classes(head: Head, k: int, margin: Number) -> Head:
    assert head.scale is not None
    if head.filter_above < math.inf:
        raise ValueError("hard_k raises the classes that filter_above drops, so give only one of them")
    numbers = {"scale": head.scale, "hard_margin": margin}
    return replaced(head, terms=Terms(Pool(scaled, "logsumexp"), numbers, Hardest(k, nearer)))


def _checked_filter(threshold: float | None) -> float:
    return math.inf if threshold is None else checks.constant("filter_above", threshold)


def _require_value(value: Number, wanted: float, message: str) -> None:
    if isinstance(value, Tensor):
        checks.require(value == wanted, message)
    elif value != wanted:
        raise ValueError(f"{message} (got {value})")
