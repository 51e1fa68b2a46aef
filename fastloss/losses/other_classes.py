"""Heads that reshape the other classes' logits as well as the target's. They use only what `extend` offers."""

from torch import Tensor

from fastloss.core import checks
from fastloss.core.checks import ANGLE, FINITE, FRACTION, POSITIVE, Labels, Number
from fastloss.core.head import HeadResult
from fastloss.distributed.head import over_mesh
from fastloss.formulas.classes import binary_other, binary_target, circle_target, curricular_other, curricular_target
from fastloss.formulas.pairs import circle_negative
from fastloss.formulas.tracing import Pool
from fastloss.losses.classification import check_inputs, checked_scale
from fastloss.losses.head import Classes
from fastloss.losses.reductions import class_loss, target_cosines


def curricularface(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    t: Number,
    *,
    margin: Number = 0.5,
    scale: Number = 64.0,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """CurricularFace (Huang et al., CVPR 2020): hard classes count for little at first, and for more as t grows.

    Cross-entropy with `arcface`'s target logit, scale * cos(theta + margin). Another class with cosine c gets

        scale * c * (t + c)   if c > cos(theta + margin)
        scale * c             otherwise

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        t: A running mean of the targets' cosines, which `fastloss.nn.CurricularFace` keeps for you.
        margin: In radians. Here and in `t` and `scale`, a 0-d tensor gets a gradient.
        scale: What multiplies every logit.
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.curricularface(x, W, labels, 0.3)
    """
    if checks.is_dtensor(W):
        return over_mesh(curricularface, **locals())
    check_inputs(x, W, sub_centers=True)
    margin, scale = checks.number("margin", margin, x, ANGLE, learnable=True), checked_scale(scale, x)
    own = target_cosines(x, W, labels, ignore_index=ignore_index, classes=classes)
    return class_loss(
        x,
        W,
        labels,
        target=curricular_target,
        others=Pool(curricular_other, "logsumexp"),
        own_cos=own.cos,
        own_sin=own.sin,
        margin=margin,
        t=checks.number("t", t, x, FINITE, learnable=True),
        scale=scale,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def circle_softmax(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    *,
    margin: Number = 0.25,
    gamma: Number = 256.0,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """Circle loss on classes (Sun et al., CVPR 2020): a cosine counts for more the further it is from its optimum.

    Cross-entropy over these logits, with c the cosine to a class. The two maxima carry no gradient.

        gamma * max(1 + margin - c, 0) * (c - 1 + margin)   for the target
        gamma * max(c + margin, 0) * (c - margin)           for the others

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        margin: The radius of the decision circle, over sqrt(2). Here and in `gamma`, a 0-d tensor gets a gradient.
        gamma: What multiplies every logit.
        reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        class_weight: [C], as `F.cross_entropy`'s `weight`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.circle_softmax(x, W, labels, gamma=128.0)
    """
    if checks.is_dtensor(W):
        return over_mesh(circle_softmax, **locals())
    check_inputs(x, W, sub_centers=True)
    margin = checks.number("margin", margin, x, FINITE, learnable=True)
    gamma = checks.number("gamma", gamma, x, POSITIVE, learnable=True)
    return class_loss(
        x,
        W,
        labels,
        target=circle_target,
        others=Pool(circle_negative, "logsumexp"),
        steep=True,
        margin=margin,
        gamma=gamma,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        return_stats=return_stats,
        classes=classes,
    )


def sphereface2(
    x: Tensor,
    W: Tensor,
    labels: Labels,
    bias: Number,
    *,
    margin: Number = 0.4,
    scale: Number = 40.0,
    positive_weight: Number = 0.7,
    power: Number = 3.0,
    reduction: str = "mean",
    ignore_index: int = -100,
    return_stats: bool = False,
    classes: Classes = None,
) -> HeadResult:
    """SphereFace2 (Wen et al., ICLR 2022): a binary classifier for each class, and no softmax.

    With g = 2 ((c + 1) / 2)^power - 1 for a class's cosine c, and p = `positive_weight`, a row's loss is

        p / scale * softplus(-scale * (g - margin) - bias)            for its target, plus
        (1 - p) / scale * softplus(scale * (g + margin) + bias)       for each other class

    Args:
        x: [B, D] embeddings.
        W: [C, D] class weights, or [C, K, D] with K sub-centers, of which the nearest counts.
        labels: [B] classes.
        bias: One number for all classes. Learn it, as `fastloss.nn.SphereFace2` does.
        margin, scale: Here and in `bias` and `positive_weight`, a 0-d tensor gets a gradient.
        positive_weight: The paper's lambda, from 0 to 1.
        power: The paper's t, which spreads the cosines.
        reduction, ignore_index: As in `F.cross_entropy`.
        return_stats: Whether to return `(loss, HeadStats)`, with each row's top class and its target's cosine.
        classes: The rows of `W` to use, with -1 as padding. They must include every label.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> loss = fastloss.sphereface2(x, W, labels, torch.tensor(8.0, requires_grad=True))
    """
    if checks.is_dtensor(W):
        return over_mesh(sphereface2, **locals())
    check_inputs(x, W, sub_centers=True)
    return class_loss(
        x,
        W,
        labels,
        target=binary_target,
        others=Pool(binary_other, "sum"),
        margin=checks.number("margin", margin, x, FINITE, learnable=True),
        scale=checked_scale(scale, x),
        bias=checks.number("bias", bias, x, FINITE, learnable=True),
        power=checks.number("power", power, x, POSITIVE),
        share=checks.number("positive_weight", positive_weight, x, FRACTION, learnable=True),
        reduction=reduction,
        ignore_index=ignore_index,
        return_stats=return_stats,
        classes=classes,
    )
