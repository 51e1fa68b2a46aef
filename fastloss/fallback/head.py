"""A head's forward and backward passes: the targets on their own, the other classes tile by tile."""

import torch
from torch import Tensor

from fastloss import checks, outputs, pages
from fastloss.checks import Number
from fastloss.fallback.head_tiles import Sweep, Tile, column_factors, logit_gradient, tiles, tiling
from fastloss.fallback.primitives import add_rows, as_tensor, gradient_dtype, length_of, product
from fastloss.formulas import xp
from fastloss.formulas.geometry import LN_2, cosine_and_sine, row_gradients, target_gain
from fastloss.outputs import class_count, with_centers
from fastloss.plans import BEST, ELSEWHERE, IGNORED, OTHERS, TOTAL, HeadPlan, accumulator


def allocate_head_forward(
    plan: HeadPlan, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor | None, *_: object
) -> list[Tensor]:
    batch, centers, exact = x.shape[0], with_centers(weight).shape[1], accumulator(plan.product)
    size, kept = tiling(plan, x, weight, classes)
    rows, predicted, matrix = outputs.head_results(plan, x, weight)
    return [
        rows,
        predicted,
        pages.warm(matrix),
        x.new_empty((3, batch), dtype=torch.int64),  # target, its sub-center, its place in `classes`
        x.new_empty((5, batch), dtype=exact),  # scale, the target's two gains, top logit, sum
        x.new_empty((class_count(weight, classes) * centers, 1), dtype=exact),  # column factors
        pages.warm(x.new_empty((kept * centers, batch), dtype=gradient_dtype(plan.product, x))),
        x.new_empty(((kept + size - 1) // size, batch), dtype=exact),  # the kept tiles' offsets
    ]


def allocate_head_backward(plan: HeadPlan, *tensors: Tensor) -> list[Tensor]:
    return [pages.warm(gradient) for gradient in outputs.allocate_head_backward(plan, *tensors)]


def _targets(plan: HeadPlan, labels: Tensor | None, x: Tensor, rows: int) -> Tensor:
    """Each row's row of the weight, or ELSEWHERE, or IGNORED."""
    if labels is None:
        return x.new_full(x.shape[:1], ELSEWHERE, dtype=torch.int64)
    labels = labels.long()
    checks.label_range(labels, plan.num_classes, plan.ignore_index)
    target = labels - plan.first_class
    if rows < plan.num_classes or not target.is_cpu:
        target.masked_fill_(target.clamp(0, rows - 1) != target, ELSEWHERE)
    return target.masked_fill_(labels == plan.ignore_index, IGNORED)


def _without(values: Tensor, dropped: Tensor) -> Tensor:
    """Zeros in the dropped rows, even where they held NaN."""
    if values.is_cpu and not dropped.any():
        return values
    return values.masked_fill(dropped.view(-1, *[1] * (values.dim() - 1)), 0.0)


def _slots(target: Tensor, classes: Tensor | None) -> Tensor:
    """Each target's place among the classes in use, or a negative number."""
    if classes is None:
        return target
    ordered, order = classes.sort()
    found = torch.searchsorted(ordered, target).clamp_(max=len(classes) - 1)
    return torch.where(target < 0, target, order[found])


def _scaled(plan: HeadPlan, x: Tensor, norm: Tensor, scale: Tensor) -> Tensor:
    """The embeddings as the logits see them."""
    return x * (scale / length_of(norm)) if plan.normalize_x else x


def head_forward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    labels: Tensor | None,
    scale: Number,
) -> None:
    rows, predicted, matrix, places, state, factors, kept, offsets = results
    target = _targets(plan, labels, x, len(weight))
    absent, safe = target < 0, target.clamp(min=0)
    x = _without(x.to(rows.dtype), target == IGNORED)
    x_norm = xp.row_norm(x)
    x_unit, scale = x / length_of(x_norm), as_tensor(scale, x).expand_as(x_norm)

    w, center = weight.index_select(0, safe).to(x.dtype), torch.zeros_like(target)
    if w.dim() == 3:
        center = xp.row_dot(w / length_of(xp.row_norm(w)), x_unit[:, None]).argmax(1)[:, 0]
        w = w[torch.arange(len(w), device=w.device), center]
    w_norm = xp.row_norm(w)
    cos, sin = cosine_and_sine(x_unit, w / length_of(w_norm))
    x_gain, w_gain = target_gain(x_norm, w_norm, scale, plan.normalize_x, plan.normalize_weight, plan.true_norms)
    zero = torch.zeros_like(cos)
    target_bias = zero if bias is None else bias[safe, None].to(x.dtype)
    count = len(weight) if classes is None else (classes >= 0).sum()
    own = _without(torch.cat([cos, x_gain * w_gain, target_bias, sin, zero + 1.0], 1), absent)
    torch.cat([zero, zero, own[:, :4], zero + count, own[:, 4:], zero], 1, out=rows.T)
    torch.stack([target, center, _slots(target, classes)], out=places)
    torch.cat([scale, x_gain, w_gain], 1, out=state[:3].T)
    if not len(x):
        return

    scaled, (size, _) = _scaled(plan, x, x_norm, scale), tiling(plan, x, weight, classes)
    sweep = Sweep(plan, scaled, scale, places[2], bias)
    centers, top, total = with_centers(weight).shape[1], state[3], state[4]
    for tile in tiles(weight, classes, size, x.dtype):
        columns = slice(tile.span.start * centers, tile.span.stop * centers)
        factors[columns] = column_factors(tile, plan.normalize_weight)
        if plan.matrix:
            torch.mul(product(scaled, tile.weight.T), factors[columns].T, out=matrix[:, tile.span])
            continue
        logits, winners = sweep.logits(tile, factors[columns])
        if plan.stats:
            _update_best(tile, logits, rows[BEST], predicted)
        exponentials, offset, sums, logit_sums = sweep.exponentials(tile, logits, winners)
        if tile.number < len(offsets):
            kept[columns], offsets[tile.number] = exponentials, offset
        if tile.number:
            higher = torch.maximum(top, offset)
            sums = torch.addcmul(total * (top - higher).exp2_(), sums, (offset - higher).exp2_())
            offset = higher
        top[:], total[:] = offset, sums
        if plan.smooth:
            rows[TOTAL].add_(logit_sums, alpha=LN_2)
    if not plan.matrix:
        torch.mul(total.log2().add_(top), LN_2, out=rows[OTHERS])
    if plan.stats:
        predicted.add_(plan.first_class).masked_fill_(target == IGNORED, -1)


def _update_best(tile: Tile, logits: Tensor, best: Tensor, predicted: Tensor) -> None:
    """Keep each row's largest logit so far and its class, the first on a tie."""
    value = logits.amax(0)
    # Five float passes are faster on CPU than one `max` with indices.
    countdown = torch.arange(len(logits), 0, -1, dtype=logits.dtype, device=logits.device)[:, None]
    first = torch.eq(logits, value, out=torch.empty_like(logits)).mul_(countdown).amax(0)
    index = (len(logits) - first.clamp_(min=1)).long()
    index = index + tile.span.start if tile.ids is None else tile.ids[index]
    if tile.number:
        index, value = torch.where(value > best, index, predicted), torch.maximum(value, best)
    best[:], predicted[:] = value, index


def head_backward(
    plan: HeadPlan,
    results: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor | None,
    d_rows: Tensor | None,
    d_matrix: Tensor | None,
    places: Tensor,
    state: Tensor,
    factors: Tensor,
    kept: Tensor,
    offsets: Tensor,
) -> None:
    dx, d_weight, d_bias, d_scale = results
    target, center, slots = places
    ignored = target == IGNORED
    if not len(x) or (x.is_cpu and ignored.all()):
        for gradient in results:
            gradient.zero_()
        return
    upstream = state.new_zeros((len(x), 5)) if d_rows is None else _without(d_rows[:5].T, ignored)
    scale, x_gain, w_gain = state[:3, :, None]
    x = _without(x.to(state.dtype), ignored)
    scaled = _scaled(plan, x, xp.row_norm(x), scale)
    top, total = state[3], state[4]
    slope = upstream[:, OTHERS] / total.clamp(min=1.0)  # a sum is at least 1, or 0 with no other class
    shift = upstream[:, TOTAL].contiguous() if plan.smooth else None

    narrow = gradient_dtype(plan.product, x)
    sweep, operand = Sweep(plan, scaled, scale, slots, bias), scaled.to(narrow)
    pulled, centers = torch.zeros_like(x), with_centers(weight).shape[1]
    scattered = classes is not None and not plan.compact
    if scattered:
        d_weight.zero_()
        d_bias.zero_()
    for tile in tiles(weight, classes, tiling(plan, x, weight, classes)[0], x.dtype):
        columns = slice(tile.span.start * centers, tile.span.stop * centers)
        factor, by_columns = factors[columns], tile.weight.stride(1) != 1  # [D, C] weights keep their layout
        if plan.matrix:
            assert d_matrix is not None
            gradient = d_matrix[:, tile.span].T.to(x.dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            if tile.number < len(offsets):
                exponentials, offset = kept[columns], offsets[tile.number]
            else:
                exponentials, offset, _, _ = sweep.exponentials(tile, *sweep.logits(tile, factor))
            gradient = logit_gradient(exponentials, (offset - top).exp2_().mul_(slope), shift)
        if plan.need_bias:
            _store(d_bias, tile, gradient.sum(1), scattered)
        gradient = (gradient.mul_(factor) if plan.normalize_weight else gradient).to(narrow)
        if plan.need_x:
            own = tile.weight.to(narrow)
            pulled += product(own.T, gradient).T if by_columns else product(gradient.T, own)
        if plan.need_weight:
            pushed = product(operand.T, gradient.T).T if by_columns else product(gradient, operand)
            in_place = not scattered and d_weight.dtype == x.dtype and (weight.dim() == 2 or d_weight.is_contiguous())
            pushed = d_weight[tile.span].flatten(0, -2).copy_(pushed) if in_place else pushed.to(x.dtype)
            if plan.normalize_weight:
                radial = xp.row_dot(pushed, tile.weight).mul_(factor).mul_(factor)
                pushed.addcmul_(radial, tile.weight, value=-1.0)
            if not in_place:
                _store(d_weight, tile, pushed.unflatten(0, (-1, *weight.shape[1:-1])), scattered)

    absent, safe = target < 0, target.clamp(min=0)
    w = weight.index_select(0, safe) if weight.dim() == 2 else weight[safe, center]
    d_cos, d_gain, d_target_bias = _without(upstream[:, 2:], absent).split(1, dim=1)
    w, w_gain = _without(w.to(x.dtype), absent), _without(w_gain, absent)
    own_dx, own_dw, own_scale = row_gradients(
        x, w, pulled, x_gain, w_gain, scale, d_cos, d_gain, plan.normalize_x, plan.normalize_weight
    )
    if plan.need_x:
        dx[:], d_scale[:] = _without(own_dx, ignored), _without(own_scale[:, 0], ignored)
    destination = slots.clamp(min=0) if plan.compact else safe
    if plan.need_weight:
        own_dw = _without(own_dw, absent)
        if weight.dim() == 3:
            own_dw = own_dw[:, None] * torch.nn.functional.one_hot(center, centers)[..., None]
        add_rows(d_weight, destination, own_dw)
    if plan.need_bias:
        add_rows(d_bias, destination, d_target_bias[:, 0])


def _store(gradient: Tensor, tile: Tile, values: Tensor, scattered: bool) -> None:
    if scattered:
        assert tile.ids is not None
        add_rows(gradient, tile.ids.clamp(min=0), _without(values, tile.ids < 0).to(gradient.dtype))
    else:
        gradient[tile.span] = values
