"""ranges: large rows that are only summed are computed a range at a time, and never exist whole.

    e = norm(mlp(features));  m = mlp(e, tables);  s = sum(norm(m))   ->   s = sum_in_ranges(...)

A *run* grows backward from a segment sum, through our matmuls, norms and dense layers, for as long
as nothing else reads their results. It is computed in the order of the sum's plan, so its inputs on
the edges are permuted. That costs nothing for indices and raw features, and a pass for wide rows.
Only graphs without a backward are changed: backward would keep the rows, or make them again whole.
Near miss: messages that also update the edges' state, which has to exist whole.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.arguments import arguments_of, item_position
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.traced import emit
from meshfuse.graph.values import example, fixed_size, is_one, is_tensor, tensor
from meshfuse.kernels.runtime.limits import MAX_SUMMED_WIDTH
from meshfuse.ops.cublas import cublas_activation
from meshfuse.ops.dense_layers import row_tiles
from meshfuse.ops.matmul import matmul_forward
from meshfuse.ops.matmul_norm import matmul_norm
from meshfuse.ops.norm import ForwardDtypes, norm_forward
from meshfuse.ops.ranges import Program, Step, sum_in_ranges
from meshfuse.ops.segments import sum_segments
from meshfuse.passes import profit
from meshfuse.passes.after_autograd.edits import VIEWS, calls, is_plain_norm
from meshfuse.passes.budget.timeline import size_in_bytes
from meshfuse.passes.context import TracedContext
from meshfuse.rows.dense.stages import read_stage
from meshfuse.rows.program import dtype_name

aten = torch.ops.aten

_RESHAPES = (*VIEWS, aten.expand.default, aten.unsqueeze.default, aten.squeeze.dim)


class _Operands(NamedTuple):
    """A call's tensors: those with a row for each of its result's, and those read whole."""

    rows: list[Node]
    shared: list[Node]


def _operands(rows: list[Any], shared: list[Any]) -> _Operands:
    return _Operands([*filter(None, rows)], [*filter(None, shared)])


def _of_layer(given: dict[str, Any]) -> _Operands:
    addends, gathers = given["addends"], len(given["indices"])
    rows = [*given["inputs"], *given["indices"], *addends[gathers:]]
    return _operands(rows, [*given["weights"], given["bias"], *addends[:gathers]])


def _of_norm(given: dict[str, Any]) -> _Operands | None:
    if not is_plain_norm(given) or given["statistics"] or given["order"]:
        return None
    rows = [given["x"], given["addend"], given["residual"]]
    return _operands(rows, [given["weight"], given["bias"]])


def _of_matmul_norm(given: dict[str, Any]) -> _Operands:
    shared = [given[name] for name in ("right", "bias", "scale", "shift")]
    return _operands([given["x"], given["residual"]], shared)


def _of_addmm(given: dict[str, Any]) -> _Operands | None:
    is_plain = len(given) == 3 and tensor(given["self"]).ndim == 1
    return _operands([given["mat1"]], [given["mat2"], given["self"]]) if is_plain else None


def _of_tiles(given: dict[str, Any]) -> _Operands | None:
    if isinstance(given["batch"], Node) or given["batch"] != 1:
        return None
    own, operands = read_stage(given["stage"]).edge_slots, given["operands"]
    shared = [operand for slot, operand in enumerate(operands) if slot not in own]
    return _operands([*(operands[slot] for slot in sorted(own)), *given["indices"]], shared)


# The calls that compute each row on its own.
_STEPS: dict[Any, Callable[[dict[str, Any]], _Operands | None]] = {
    matmul_forward: _of_layer,
    norm_forward: _of_norm,
    matmul_norm: _of_matmul_norm,
    row_tiles: _of_tiles,
    cublas_activation: lambda given: _operands([given["x"]], [given["weight"], given["bias"]]),
    aten.addmm.default: _of_addmm,
    aten.mm.default: lambda given: _operands([given["self"]], [given["mat2"]]),
}


class _Sum(NamedTuple):
    call: Node
    result: Node
    operands: _Operands
    summed: list[Any]  # the fields of `kernels.graph.ranges.Rows`


def _as_sum(call: Node) -> _Sum | None:
    """A segment sum, or a norm that writes nothing but one."""
    given = arguments_of(call)
    if call.target is sum_segments:
        values = given["values"]
        is_one_table = all(map(is_one, tensor(values).shape[:-2]))
        return _Sum(call, call, _operands([values], []), [values]) if is_one_table else None
    written = [name for name in ForwardDtypes._fields if given[name] is not None]
    if written != ["sums"] or len(call.users) != 1 or not is_plain_norm(given):
        return None
    rows = [given["x"], given["addend"], given["residual"] if given["sum_residual"] else None]
    shared = [given["weight"], given["bias"]]
    summed = [*rows, *shared, given["eps"], given["centre"]]
    return _Sum(call, next(iter(call.users)), _operands(rows, shared), summed)


def _keeps_rows(node: Node) -> bool:
    """Whether `node` is its operand with other leading axes, as with a batch of one."""
    if node.target not in _RESHAPES:
        return False
    new, old = tensor(node), tensor(node.all_input_nodes[0])
    return min(new.ndim, old.ndim) > 1 and all(
        internals.known_true(a == b)
        for a, b in ((new.shape[-1], old.shape[-1]), (new.numel(), old.numel()))
    )


def _source(node: Node) -> Node:
    while _keeps_rows(node):
        node = node.all_input_nodes[0]
    return node


def _grow(total: _Sum) -> dict[Node, _Operands]:
    """The calls of the run, in the graph's order. The sum is the last."""
    run = {total.call: total.operands}

    def stays_inside(node: Node) -> bool:
        return bool(node.users) and all(
            stays_inside(user)
            if user.target is operator.getitem or _keeps_rows(user)
            else user in run and node not in run[user].shared
            for user in node.users
        )

    for call in reversed(calls(total.call.graph, *_STEPS)):
        is_inside = call is not total.call and stays_inside(call)
        if is_inside and (operands := _STEPS[call.target](arguments_of(call))):
            run[call] = operands
    return dict(reversed(run.items()))


def _results(call: Node) -> list[Node]:
    return [call] if is_tensor(call) else list(call.users)


def _row_bytes(node: Node) -> int:
    value = tensor(node)
    return value.itemsize * (likely_elements(node, slice(-1, None)) if value.ndim > 1 else 1)


def _program(
    total: _Sum, run: dict[Node, _Operands], inputs: _Operands, range_rows: int
) -> Program:
    rows = {node: at for at, node in enumerate(inputs.rows)}
    shared = {node: at for at, node in enumerate(inputs.shared, len(rows))}
    count, steps = len(rows) + len(shared), []

    def written(argument: Any, operands: _Operands) -> Any:
        if isinstance(argument, list | tuple):
            return [written(part, operands) for part in argument]
        if isinstance(argument, Node):
            is_shared = argument in operands.shared
            return {"value": shared[argument] if is_shared else rows[_source(argument)]}
        return {"dtype": dtype_name(argument)} if isinstance(argument, torch.dtype) else argument

    last_reader = {_source(node): call for call, operands in run.items() for node in operands.rows}
    for call, operands in list(run.items())[:-1]:
        finished = [rows[node] for node, reader in last_reader.items() if reader is call]
        name = ".".join(internals.operator_name(call.target) or ())
        arguments = call.args[:3] if call.target is row_tiles else call.args  # not order and sizes
        steps.append(Step(name, written(arguments, operands), finished))
        for result in _results(call):
            rows[result] = count + (0 if result is call else item_position(result))
        count += 1 if is_tensor(call) else len(example(call))
    sums, mean = tensor(total.result), arguments_of(total.call)["mean"]
    summed = written(total.summed, total.operands)
    return Program(steps, summed, mean, int(sums.shape[-1]), dtype_name(sums.dtype), range_rows)


def _sum_in_ranges(total: _Sum) -> bool:
    run, given, call = _grow(total), arguments_of(total.call), total.call
    made = [result for step in run if step is not call for result in _results(step)]
    width = fixed_size(tensor(total.result).shape[-1]) or 0
    if not made or not 0 < width <= MAX_SUMMED_WIDTH:
        return False
    if any(set(operands.rows) & set(operands.shared) for operands in run.values()):
        return False
    read = dict.fromkeys(_source(node) for operands in run.values() for node in operands.rows)
    widest = max(map(_row_bytes, made))
    outer = [node for node in read if node not in made]
    thin = [node for node in outer if _row_bytes(node) <= widest * profit.RANGE_THIN_SHARE]
    wide = [node for node in outer if node not in thin]
    whole = likely_elements(given["order"]) * widest
    if not profit.repays_ranges(whole, size_in_bytes(total.result)):
        return False
    if wide and whole < profit.RANGE_MIN_BYTES_WITH_COPY:
        return False

    def as_rows(node: Node) -> Node:
        if tensor(node).ndim <= 2:
            return node
        return emit(call, aten.reshape.default, node, [-1, int(tensor(node).shape[-1])])

    shared = [*dict.fromkeys(node for operands in run.values() for node in operands.shared)]
    program = _program(total, run, _Operands(thin + wide, shared), profit.RANGE_BYTES // widest)
    ordered = [emit(call, internals.UNCHECKED_INDEX, as_rows(n), [given["order"]]) for n in thin]
    plan = given["order"], given["items"], given["segments"]
    sums = emit(call, sum_in_ranges, *plan, program.text(), ordered, [*map(as_rows, wide)], shared)
    if tensor(total.result).ndim == 3:
        sums = emit(call, aten.unsqueeze.default, sums, 0)
    total.result.replace_all_uses_with(sums)
    return True


def compute_in_ranges(context: TracedContext) -> None:
    graph = context.module.graph
    for call in calls(graph, norm_forward, sum_segments) if context.kind == "inference" else ():
        if call.users and (total := _as_sum(call)) and _sum_in_ranges(total):
            context.note(call, "computes the rows that it sums in ranges")
            graph.eliminate_dead_code()
