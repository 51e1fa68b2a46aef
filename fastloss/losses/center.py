"""Center loss."""

from torch import Tensor

from fastloss import settings
from fastloss.core import checks
from fastloss.core.checks import Labels
from fastloss.core.plans import CenterPlan
from fastloss.ops.center import center_loss
from fastloss.ops.precision import product_dtype


def center(x: Tensor, centers: Tensor, labels: Labels, *, reduction: str = "mean", ignore_index: int = -100) -> Tensor:
    """Half the squared distance from each row to its class's center. Add it to `softmax` with a small weight."""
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
