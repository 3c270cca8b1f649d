"""The segment sum of rows that never exist whole: a run of calls makes them, a range at a time.

The ranges are of positions in the plan's sorted order. So their bounds follow from sizes alone,
whatever the degrees are, and nothing waits for the GPU. The loop is inside the operator, which
keeps the graph small and lets the number of ranges follow each call's size.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.kernels.runtime.limits import CHUNK_ROWS, partial_count
from meshfuse.ops.dense_layers import row_tiles
from meshfuse.ops.registration import KERNEL_OPERATORS, kernel_operator
from meshfuse.rows.dense.stages import read_stage


class Step(NamedTuple):
    """A call, whose results are appended to the values. In its arguments, `{"value": n}` stands for
    the n-th value and `{"dtype": name}` for a dtype. The first values are the inputs."""

    operator: str  # such as "aten.mm"
    arguments: list[Any]
    finished: list[int]  # the values that nothing reads afterwards


class Program(NamedTuple):
    steps: list[Step]
    summed: list[Any]  # the fields of `kernels.graph.ranges.Rows`, written as a step's arguments
    mean: bool
    width: int
    dtype: str  # of the sums
    range_rows: int  # at most

    def text(self) -> str:
        """The operator gets JSON, so that PyTorch's caches key on it."""
        return json.dumps(self)


@functools.cache
def _parse(text: str) -> Program:
    steps, *rest = json.loads(text)
    return Program([Step(*step) for step in steps], *rest)


def _tiles_of_range(operands: list[Tensor], stage: str, indices: list[Tensor]) -> list[Tensor]:
    """`row_tiles` on a range's rows, which are in order already and have no batch axis."""
    on_edges = [operands[slot] for slot in read_stage(stage).edge_slots]
    batched = [operand if operand.ndim == 3 else operand[None] for operand in operands]
    rows = len((on_edges + indices)[0])
    return [out[0] for out in KERNEL_OPERATORS[row_tiles](batched, stage, indices, None, 1, rows)]


@functools.cache
def _function(name: str) -> Callable[..., Any]:
    namespace, _, own = name.partition(".")
    operator = getattr(getattr(torch.ops, namespace), own).default
    return _tiles_of_range if operator is row_tiles else KERNEL_OPERATORS.get(operator, operator)


def _read(argument: Any, values: list[Any]) -> Any:
    if isinstance(argument, list):
        return [_read(part, values) for part in argument]
    if isinstance(argument, dict):
        is_value = "value" in argument
        return values[argument["value"]] if is_value else getattr(torch, argument["dtype"])
    return argument


def _summed_rows(program: Program, values: list[Any]) -> list[Any]:
    """Run the steps on one range, and free each value as early as possible."""
    for step in program.steps:
        results = _function(step.operator)(*_read(step.arguments, values))
        values += [results] if isinstance(results, Tensor) else results
        del results
        for position in step.finished:
            values[position] = None
    return [
        part.contiguous() if isinstance(part, Tensor) else part
        for part in _read(program.summed, values)
    ]


def _ranges(rows: int, most: int) -> list[tuple[int, int]]:
    """Ranges of nearly equal length, in whole chunks. Even no rows get one, to zero the sums."""
    chunks = max(partial_count(rows) // 2, 1)
    count = -(-chunks // max(most // CHUNK_ROWS, 1))
    length = -(-chunks // count) * CHUNK_ROWS
    return [(first, min(first + length, rows)) for first in range(0, chunks * CHUNK_ROWS, length)]


def _allocate(order: Tensor, items: Tensor, segments: int, text: str, *_: list[Tensor]) -> Tensor:
    program = _parse(text)
    return order.new_empty((segments, program.width), dtype=getattr(torch, program.dtype))


@kernel_operator(
    "(Tensor order, Tensor items, SymInt segments, str program, Tensor[] ordered,"
    " Tensor[] unordered, Tensor[] shared) -> Tensor",
    _allocate,
    only_launches=False,
)
def sum_in_ranges(
    sums: Tensor,
    order: Tensor,
    items: Tensor,
    segments: int,
    text: str,
    ordered: list[Tensor],
    unordered: list[Tensor],
    shared: list[Tensor],
) -> None:
    """`ordered` has its rows in the plan's order already, and those of `unordered` are gathered for
    each range. All ranges read the whole of `shared`, such as weights and tables."""
    from meshfuse.kernels.graph.ranges import Rows, range_sum
    from meshfuse.kernels.graph.segments import join_partials

    program, rows = _parse(text), order.shape[0]
    partials = sums.new_empty((partial_count(rows), program.width), dtype=torch.float32)
    for first, last in _ranges(rows, program.range_rows):
        window = slice(first, last + CHUNK_ROWS)  # the range's last item may reach that far
        values = [tensor[window] for tensor in ordered]
        values += [tensor.index_select(0, order[window]) for tensor in unordered]
        values += shared
        summed = Rows(*_summed_rows(program, values))
        range_sum(summed, first, last, items, sums, partials, program.mean)
        del summed
    join_partials(partials, items, sums, "mean" if program.mean else "sum")
