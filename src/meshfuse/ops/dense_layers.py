"""`dense_layers`: a scheduled row program with dense layers, as one differentiable operator.

As in `messages`, all tensors in between are [batch, rows, width]. A weight is [1, outputs, inputs].
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse import internals
from meshfuse.ops.cublas import cublas_matmul
from meshfuse.ops.matrices import as_table
from meshfuse.ops.plan import Plan
from meshfuse.ops.registration import fused_operator, kernel_operator, without_autocast
from meshfuse.ops.segments import sum_segments
from meshfuse.ops.slots import restore_slots, save_slots
from meshfuse.rows.dense.schedule import Ending, Phase, read_phase
from meshfuse.rows.dense.stages import read_stage
from meshfuse.rows.schedule import as_tuples
from meshfuse.rows.segments import RECEIVERS


class Recipe(NamedTuple):
    """All that the operator needs but its tensors. It is passed as JSON, so caches key on it."""

    forward: Phase
    backward: Phase
    features: tuple[int, ...]  # how many feature axes each operand has
    shapes: tuple[tuple[int, ...], ...]  # of a row of each result
    dtypes: tuple[str, ...]  # of each result
    means: tuple[tuple[int, int], ...]  # the results that are means, and their indices
    differentiable: tuple[int, ...]  # the results that take a gradient
    gradients: tuple[int, ...]  # the operands that get one, in the order of backward's endings

    def as_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@functools.lru_cache(1024)
def _read_recipe(text: str) -> Recipe:
    forward, backward, *rest = json.loads(text)
    return Recipe(read_phase(forward), read_phase(backward), *as_tuples(rest))


def _allocate(
    operands: list[Tensor],
    stage: str,
    indices: list[Tensor],
    order: Tensor | None,
    batch: int,
    rows: int,
) -> tuple[Tensor, ...]:
    values, outputs, _ = read_stage(stage)
    leading = {"edges": (batch, rows), "total": (1, 1)}
    return tuple(
        operands[0].new_empty((*leading[kind], values[value].size), dtype=getattr(torch, dtype))
        for value, kind, dtype in outputs
    )


@kernel_operator(
    "(Tensor[] operands, str stage, Tensor[] indices, Tensor? order, SymInt batch, SymInt rows)"
    " -> Tensor[]",
    _allocate,
)
def row_tiles(
    outputs: tuple[Tensor, ...],
    operands: list[Tensor],
    stage: str,
    indices: list[Tensor],
    order: Tensor | None,
    batch: int,
    rows: int,
) -> None:
    from meshfuse.kernels.graph.tiles import take_tiles

    weights = {value.detail[0] for value in read_stage(stage).values if value.op == "dense"}
    dense = [
        t if t.stride(2) == 1 or t.shape[2] == 1 or slot in weights else t.contiguous()
        for slot, t in enumerate(operands)
    ]
    take_tiles(stage, dense, indices, order, outputs, batch, rows)


class _Sizes(NamedTuple):
    batch: int
    rows: int
    segments: Sequence[int]  # for each index


def _end(ending: Ending, slots: dict[int, Tensor], plans: Sequence[Plan], sizes: _Sizes) -> Tensor:
    first, *others = (slots[slot] for slot in ending.slots)
    if ending.how == "written":
        return first
    if ending.how == "outer":
        grad, x = (t.expand(sizes.batch, -1, -1).flatten(0, 1) for t in (first, *others))
        return cublas_matmul(grad.T, x, None)
    _, order, items = plans[ending.index]
    rows = first.expand(sizes.batch, -1, -1)
    segments = sizes.segments[ending.index]
    return sum_segments(rows, order, items, segments, ending.how == "mean", rows.dtype)


def _run(phase: Phase, slots: dict[int, Tensor], plans: list[Plan], sizes: _Sizes) -> list[Tensor]:
    """An ending runs as soon as it can, so that the rows which it reads are freed early."""
    ended: dict[Ending, Tensor] = {}
    for launch in (None, *phase.launches):
        if launch:
            operands = [slots[slot] for slot in launch.operands]
            indices = [plans[index].index for index in launch.indices]
            order = plans[RECEIVERS].order if indices else None
            outputs = row_tiles(operands, launch.stage, indices, order, sizes.batch, sizes.rows)
            slots.update(zip(launch.outputs, outputs, strict=True))
        for ending in phase.endings:
            if ending not in ended and all(slot in slots for slot in ending.slots):
                ended[ending] = _end(ending, slots, plans, sizes)
    return [ended[ending] for ending in phase.endings]


class _DenseLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, sizes: _Sizes, *flat: Tensor) -> Any:
        count = len(recipe.features)
        slots, plans = dict(enumerate(flat[:count])), flat[count:]
        ended = _run(recipe.forward, slots, Plan.each(plans), sizes)
        results = [t.to(getattr(torch, name)) for t, name in zip(ended, recipe.dtypes, strict=True)]
        ctx.recipe, ctx.sizes = recipe, sizes
        save_slots(ctx, flat[:count], plans, slots, recipe.backward.reads)
        fixed = (result for at, result in enumerate(results) if at not in recipe.differentiable)
        ctx.mark_non_differentiable(*fixed)
        return tuple(results)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, *grads: Tensor) -> Any:  # type: ignore[override]
        recipe, first = ctx.recipe, len(ctx.operands)
        plans, slots = restore_slots(ctx, grads)
        for at, index in recipe.means:
            counts = plans[index].counts(ctx.sizes.segments[index])
            slots[first + at] = (grads[at].float() / counts).to(grads[at].dtype)
        found: list[Tensor | None] = [None] * (first + 3 * len(plans))
        ended = _run(recipe.backward, slots, plans, ctx.sizes)
        for at, grad in zip(recipe.gradients, ended, strict=True):
            shape, dtype = ctx.operands[at]
            if grad.ndim == 2 or grad.shape[2] != shape[2]:  # of a weight
                grad = grad.view(shape)
            elif shape[0] == 1 and not internals.known_true(grad.shape[0] == 1):
                grad = grad.sum(0, keepdim=True, dtype=torch.float32)  # the members shared it
            found[at] = grad.to(dtype)
        return None, None, *found


@fused_operator(
    "(str recipe, Tensor[] operands, Tensor[] plans, SymInt[] segments, SymInt[] batch,"
    " SymInt rows) -> Tensor[]"
)
@without_autocast
def dense_layers(
    recipe: str,
    operands: list[Tensor],
    plans: list[Tensor],
    segments: list[int],
    batch: list[int],
    rows: int,
) -> list[Tensor]:
    """Each index has three tensors in `plans` and a size in `segments`; the receivers' first."""
    how = _read_recipe(recipe)
    tables = [as_table(t, count, batch) for t, count in zip(operands, how.features, strict=True)]
    results = _DenseLayers.apply(how, _Sizes(math.prod(batch), rows, segments), *tables, *plans)
    return [
        result.view(*batch, result.shape[1], *shape)
        for result, shape in zip(results, how.shapes, strict=True)
    ]
