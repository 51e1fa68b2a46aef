"""A formula's slopes, as the back ends take them, against autograd's."""

import torch
from torch import Tensor

from fastloss.formulas.tracing import Formula

_STEP = 1e-12


def check_slopes(formula: Formula, scores: Tensor, **numbers: float | Tensor) -> None:
    """Raise a `ValueError` that names the first score at which a slope is not finite, or is not autograd's.

    It checks, in float64, the slope in the score, whether derived or returned, and the slope in each number.

    Args:
        formula: A function marked with `@formula`.
        scores: The similarities or distances to try, in any shape.
        **numbers: A value for each of the formula's other arguments.

    Example:
        >>> @formula
        ... def hinge(d, margin):
        ...     return (margin - d).relu()
        >>> check_slopes(hinge, torch.linspace(0, 2, 100), margin=1.0)
    """
    if not isinstance(formula, Formula):
        raise TypeError(f"formula must be a function marked with @formula, got {type(formula).__name__}")
    _, *names = formula.parameters
    if sorted(numbers) != sorted(names):
        raise TypeError(f"{formula} needs the numbers {names}, got {list(numbers)}")
    formula.require_unchanged()
    given = [torch.as_tensor(value, dtype=torch.float64, device="cpu") for value in (scores, *map(numbers.get, names))]
    points, *values = (value.detach().flatten() for value in torch.broadcast_tensors(*given))
    _, *slopes = formula.fused(("score",), tuple(names), slopes=tuple(names))(points, values)
    found = torch.stack([slope + torch.zeros_like(points) for slope in slopes])

    # At a kink, the slope of either side will do.
    exact, *sides = (_autograd(formula, points + step, values) for step in (0.0, _STEP, -_STEP))
    right = torch.stack([torch.isclose(found, wanted, rtol=1e-6, atol=1e-9) for wanted in (exact, *sides)]).any(0)
    if len(wrong := (~(right & found.isfinite())).nonzero()):
        argument, place = wrong[0].tolist()
        raise ValueError(
            f"at {formula.parameters[0]} = {points[place]:g}, the slope of {formula.name} in "
            f"{formula.parameters[argument]} is {found[argument, place]:g}; autograd gives {exact[argument, place]:g}"
        )


@torch.enable_grad()
def _autograd(formula: Formula, points: Tensor, values: list[Tensor]) -> Tensor:
    inputs = [value.clone().requires_grad_() for value in (points, *values)]
    result = formula(*inputs)
    total = (result[0] if isinstance(result, tuple) else result) + 0 * inputs[0]
    return torch.stack(torch.autograd.grad(total.sum(), inputs, materialize_grads=True))
