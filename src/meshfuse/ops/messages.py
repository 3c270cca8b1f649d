"""`messages`: a scheduled row program as one differentiable operator.

The rule has already recorded forward and backward, so this only runs their stages in order. All
tensors in between are [batch, rows, width], where a parameter has one row and a shared tensor a
batch of one.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse.ops.heads import expand_heads, project_heads
from meshfuse.ops.matrices import as_table
from meshfuse.ops.plan import Plan
from meshfuse.ops.registration import fused_operator, kernel_operator, without_autocast
from meshfuse.ops.slots import restore_slots, save_slots
from meshfuse.rows.schedule import Launch, Schedule, as_tuples, read_schedule, read_stage


class Recipe(NamedTuple):
    """All that the operator needs but its tensors. It is passed as JSON, so caches key on it."""

    schedule: Schedule
    features: tuple[int, ...]  # how many feature axes each operand has
    shapes: tuple[tuple[int, ...], ...]  # of a row of each result
    differentiable: tuple[int, ...]  # the results that take a gradient
    gradients: tuple[int, ...]  # the operands that get one, in the order of the schedule's
    # A folded linear's work on nodes (see `ops.heads`), with the position of its weight.
    projections: tuple[tuple[int, int], ...]  # of an operand; each adds one after the others
    expansions: tuple[tuple[int, int], ...]  # into a result; each takes one after the others

    def as_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@functools.lru_cache(1024)
def _read_recipe(text: str) -> Recipe:
    schedule, *rest = json.loads(text)
    return Recipe(read_schedule(schedule), *as_tuples(rest))


def _allocate(
    items: Tensor,
    order: Tensor,
    stage: str,
    operands: list[Tensor],
    indices: list[Tensor],
    batch: int,
    segments: int,
) -> tuple[Tensor, ...]:
    values, outputs, *_ = read_stage(stage)
    rows = {"segments": segments, "edges": order.shape[0], "total": 1}
    return tuple(
        items.new_empty((batch, rows[kind], values[value].size), dtype=getattr(torch, dtype))
        for value, kind, dtype in outputs
    )


@kernel_operator(
    "(Tensor items, Tensor order, str stage, Tensor[] operands, Tensor[] indices, SymInt batch,"
    " SymInt segments) -> Tensor[]",
    _allocate,
)
def walk_segments(
    outputs: tuple[Tensor, ...],
    items: Tensor,
    order: Tensor,
    stage: str,
    operands: list[Tensor],
    indices: list[Tensor],
    batch: int,
    segments: int,
) -> None:
    from meshfuse.kernels.graph.walk import walk

    dense = [t if t.stride(2) == 1 or t.shape[2] == 1 else t.contiguous() for t in operands]
    if batch:
        walk(stage, dense, indices, order, items, outputs)


class _Sizes(NamedTuple):
    batch: int
    segments: Sequence[int]  # for each index


def _run(
    launches: Sequence[Launch], slots: dict[int, Tensor], plans: Sequence[Plan], sizes: _Sizes
) -> None:
    for launch in launches:
        plan, segments = plans[launch.walked], sizes.segments[launch.walked]
        operands = [slots[slot] for slot in launch.operands]
        indices = [plans[other].index for other in launch.others]
        outputs = walk_segments(
            plan.items, plan.order, launch.stage, operands, indices, sizes.batch, segments
        )
        slots.update(zip(launch.outputs, outputs, strict=True))


class _Messages(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, sizes: _Sizes, *flat: Tensor) -> Any:
        count = len(flat) - 3 * len(sizes.segments)
        slots, plans = dict(enumerate(flat[:count])), flat[count:]
        _run(recipe.schedule.forward, slots, Plan.each(plans), sizes)
        read = {slot for launch in recipe.schedule.backward for slot in launch.operands}
        ctx.recipe, ctx.sizes = recipe, sizes
        save_slots(ctx, flat[:count], plans, slots, read)
        results = [slots[slot] for slot in recipe.schedule.results]
        fixed = (result for at, result in enumerate(results) if at not in recipe.differentiable)
        ctx.mark_non_differentiable(*fixed)
        return tuple(results)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, *grads: Tensor) -> Any:  # type: ignore[override]
        recipe, (plans, slots) = ctx.recipe, restore_slots(ctx, grads)
        _run(recipe.schedule.backward, slots, plans, ctx.sizes)
        found: list[Tensor | None] = [None] * (len(ctx.operands) + 3 * len(plans))
        for at, slot in zip(recipe.gradients, recipe.schedule.gradients, strict=True):
            shape, dtype = ctx.operands[at]
            found[at] = slots[slot].sum_to_size(shape).to(dtype)  # over a batch that shared it
        return None, None, *found


def _as_matrix(table: Tensor) -> Tensor:
    return table.flatten(0, 1)


@fused_operator(
    "(str recipe, Tensor[] operands, Tensor[] weights, Tensor[] plans, SymInt[] segments,"
    " SymInt[] batch) -> Tensor[]"
)
@without_autocast
def messages(
    recipe: str,
    operands: list[Tensor],
    weights: list[Tensor],
    plans: list[Tensor],
    segments: list[int],
    batch: list[int],
) -> list[Tensor]:
    """Each index has three tensors in `plans` and a size in `segments`; the receivers' first."""
    how = _read_recipe(recipe)
    tables = [as_table(t, count, batch) for t, count in zip(operands, how.features, strict=True)]
    for at, weight in how.projections:
        wide, thin = project_heads(_as_matrix(tables[at]), weights[weight])
        tables.append(thin.unflatten(0, tables[at].shape[:2]))
        tables[at] = wide.view_as(tables[at])
    results = list(_Messages.apply(how, _Sizes(math.prod(batch), segments), *tables, *plans))
    for (at, weight), thin in zip(how.expansions, results[len(how.shapes) :], strict=True):
        expanded = expand_heads(_as_matrix(results[at]), _as_matrix(thin), weights[weight])
        results[at] = expanded.view_as(results[at])
    return [
        result.view(*batch, result.shape[1], *shape)
        for result, shape in zip(results, how.shapes, strict=False)
    ]
