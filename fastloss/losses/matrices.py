"""The whole matrix, for users who need it. The result is float32, or float64 for float64 inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastloss import checks
from fastloss.checks import Labels, Number
from fastloss.engine.head import head_rows
from fastloss.formulas.objectives import target_logit
from fastloss.losses.classification import check_inputs, combined_head
from fastloss.losses.head import Head, Subset, finish, plan_head
from fastloss.plans import COS, GAIN


def similarity(a: Tensor, b: Tensor | None = None) -> Tensor:
    """The [A, B] cosines between the rows of `a` and the rows of `b`, or of `a` itself."""
    checks.embeddings("a", a)
    b = a if b is None else b
    checks.vectors("b", b, a, at_least=0)
    if not b.shape[0]:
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
    """The [B, C] logits of `margin_softmax`. An ignored row gets no margin."""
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
    target = finish(rows, head._replace(objective=target_logit), backend, "none")
    return logits.scatter_(1, labels[:, None], torch.where(ignored, rows[GAIN] * rows[COS], target)[:, None])


def plain_logits(x: Tensor, weight: Tensor, head: Head) -> Tensor:
    """The head's [B, C] logits without its margin."""
    logits = _matrix(x, weight, head, None)[0]
    return logits if head.bias is None else logits + head.bias


def _matrix(x: Tensor, weight: Tensor, head: Head, columns: Tensor | None) -> tuple[Tensor, Tensor, str]:
    flat, head = weight.flatten(0, -2), head._replace(bias=None)
    plan = plan_head(x, flat, head, Subset(), ignore_index=-1, smooth=False, stats=False, matrix=True)
    rows, logits, _ = head_rows(x, flat, None, 1.0 if head.scale is None else head.scale, columns, None, plan)
    if weight.dim() == 3:
        logits = logits.unflatten(1, weight.shape[:2]).max(2).values
    return logits, rows, plan.backend
