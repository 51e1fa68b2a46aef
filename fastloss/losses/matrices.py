"""The whole matrix, for users who need it. The result is float32, or float64 for float64 inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastloss._compat import replaced
from fastloss.core import capture, checks
from fastloss.core.checks import Labels, Number
from fastloss.core.head import Subset
from fastloss.core.plans import COS, GAIN
from fastloss.formulas.geometry import divisor
from fastloss.formulas.objectives import target_logit
from fastloss.losses.classification import check_inputs, combined_head
from fastloss.losses.head import finish
from fastloss.losses.rows import Head, plan_head
from fastloss.ops.head import head_rows


def similarity(a: Tensor, b: Tensor | None = None) -> Tensor:
    """The matrix of cosines between the rows of `a` and the rows of `b`. It is differentiable.

    Args:
        a: [A, D].
        b: [B, D]; by default `a` itself.

    Returns:
        [A, B], in float32, or float64 for float64 inputs.

    Example:
        >>> fastloss.similarity(torch.tensor([[3.0, 4.0]]), torch.eye(2))
        tensor([[0.6000, 0.8000]])
    """
    checks.embeddings("a", a)
    b = a if b is None else b
    checks.vectors("b", b, a, at_least=0)
    if not capture.exporting() and not b.shape[0]:
        return (a @ b.T).to(torch.promote_types(a.dtype, torch.float32))
    return plain_logits(a, b, Head(1.0))


def margin_logits(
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
    ignore_index: int = -100,
) -> Tensor:
    """The matrix of `margin_softmax`'s logits, for a loss that needs them all. It is differentiable.

    The target's logit is scale * (cos(m1 theta + m2) - m3), or scale * psi(c), and the others are scale * c. The
    arguments are those of `margin_softmax`. An ignored row gets no margin.

    Returns:
        [B, C], in float32, or float64 for float64 inputs.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> fastloss.margin_logits(x, W, labels, m2=0.5).shape
        torch.Size([8, 1000])
    """
    check_inputs(x, W, sub_centers=True)
    head = combined_head(x, m1, m2, m3, scale, psi, past_pi, easy_margin, straight_through)
    labels = checks.labels("labels", labels, x).long()
    checks.label_range(labels, W.shape[0], checks.integer("ignore_index", ignore_index))
    ignored, labels = labels == ignore_index, labels.clamp(0, W.shape[0] - 1)
    columns = labels
    if W.dim() == 3:
        own = torch.nn.functional.normalize(W.detach()[labels].to(torch.promote_types(W.dtype, torch.float32)), dim=2)
        columns = labels * W.shape[1] + (own * x.detach()[:, None]).sum(2).argmax(1)
    logits, rows, backend = _matrix(x, W, head, columns)
    target = finish(rows, replaced(head, objective=target_logit), backend, "none")
    return logits.scatter_(1, labels[:, None], torch.where(ignored, rows[GAIN] * rows[COS], target)[:, None])


def plain_logits(x: Tensor, weight: Tensor, head: Head) -> Tensor:
    """The head's [B, C] logits without its margin."""
    logits = _exportable(x, weight, head) if capture.exporting() else _matrix(x, weight, head, None)[0]
    return logits if head.bias is None else logits + head.bias


def _exportable(x: Tensor, weight: Tensor, head: Head) -> Tensor:
    """In standard operators, for runtimes that lack fastloss's."""
    exact = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    x, rows = x.to(exact), weight.flatten(0, -2).to(exact)
    if head.scale is not None:
        x = x * (head.scale / divisor(x.norm(dim=1, keepdim=True)))
    if head.normalize_weight:
        rows = rows / divisor(rows.norm(dim=1, keepdim=True))
    return _best_sub_center(torch.nn.functional.linear(x, rows), weight)


def _best_sub_center(logits: Tensor, weight: Tensor) -> Tensor:
    return logits.unflatten(1, weight.shape[:2]).max(2).values if weight.dim() == 3 else logits


def _matrix(x: Tensor, weight: Tensor, head: Head, columns: Tensor | None) -> tuple[Tensor, Tensor, str]:
    flat, head = weight.flatten(0, -2), replaced(head, bias=None)
    plan = plan_head(x, flat, head, Subset(), ignore_index=-1, smooth=False, stats=False, matrix=True)
    rows, logits, _ = head_rows(
        x, flat, None, 1.0 if head.scale is None else head.scale, plan, columns, None, None, None
    )
    return _best_sub_center(logits, weight), rows, plan.backend
