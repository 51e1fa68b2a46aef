"""Center loss."""

from torch import Tensor

from fastloss import settings
from fastloss.core import checks
from fastloss.core.checks import Labels
from fastloss.core.plans import CenterPlan
from fastloss.ops.center import center_loss
from fastloss.ops.precision import product_dtype


def center(x: Tensor, centers: Tensor, labels: Labels, *, reduction: str = "mean", ignore_index: int = -100) -> Tensor:
    """Center loss (Wen et al., ECCV 2016): |x - centers[label]|^2 / 2 for each row.

    Add it to `softmax` with a small weight.

    Args:
        x: [B, D] embeddings.
        centers: [C, D], one for each class.
        labels: [B] classes.
        reduction, ignore_index: As in `F.cross_entropy`.

    Example:
        >>> x, W, labels = torch.randn(8, 64), torch.randn(1000, 64), torch.randint(1000, (8,))
        >>> centers = torch.zeros(1000, 64, requires_grad=True)
        >>> loss = fastloss.softmax(x, W, labels) + 0.01 * fastloss.center(x, centers, labels)
    """
    labels, plan = plan_center(x, centers, labels, reduction, ignore_index)
    return center_loss(x, centers, labels, plan, False)


def plan_center(
    x: Tensor, centers: Tensor, labels: Labels, reduction: str, ignore_index: int
) -> tuple[Tensor, CenterPlan]:
    checks.embeddings("x", x)
    checks.vectors("centers", centers, x)
    checks.choice("reduction", reduction, checks.REDUCTIONS)
    backend = settings.backend_for(x, product_dtype(x, centers))
    return checks.labels("labels", labels, x), CenterPlan(
        backend, checks.integer("ignore_index", ignore_index), reduction
    )
