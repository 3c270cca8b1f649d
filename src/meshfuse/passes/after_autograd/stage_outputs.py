"""Part of `absorb_epilogues`: a stage of a row program writes what its rows become next.

    stage.rows.to(half)           ->   the stage writes them in half precision, or a copy of them
    tiles(stage.rows.float())     ->   the later stage reads them as they are
    stage.rows.sum(0)             ->   the stage sums them too
    a walk's total of its rows    ->   the sum of its segments' sums, if it writes those
    stage.rows + grad             ->   the stage reads `grad` too

The casts are autocast's, and those around a split linear's float32 table. The others are gradients
of a bias and of a residual, whose linear or norm is too wide to be part of the row program.
"""

import json
import operator
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.arguments import argument, item_position, set_argument
from meshfuse.graph.traced import CAST, emit, evaluate, maker
from meshfuse.graph.values import is_one, same_shape, tensor
from meshfuse.ops.dense_layers import row_tiles
from meshfuse.ops.messages import walk_segments
from meshfuse.ops.registration import KERNEL_OPERATORS
from meshfuse.passes import profit
from meshfuse.passes.after_autograd.edits import (
    VIEWS,
    is_column_sum,
    is_exclusive,
    is_widening,
    like_terms,
    replace,
    without_views,
)
from meshfuse.rows.dense.stages import Stage, read_stage
from meshfuse.rows.program import Output, Value, dtype_name
from meshfuse.rows.schedule import read_stage as read_walk

aten = torch.ops.aten

STAGES = (walk_segments, row_tiles)


def _outputs(call: Node) -> list[Output]:
    return [Output(*output) for output in json.loads(argument(call, "stage"))[1]]


def _set_outputs(call: Node, outputs: list[Output], new_values: Sequence[Value] = ()) -> None:
    stage: list[Any] = json.loads(argument(call, "stage"))
    stage[:2] = [*stage[0], *new_values], outputs
    set_argument(call, "stage", json.dumps(stage, separators=(",", ":")))
    evaluate(call)


def _stage_of(node: Node) -> tuple[Node, int] | None:
    """For an output of a stage, or a view of one: the call and the output's position."""
    item = without_views(node)
    if item.target is operator.getitem and (call := item.all_input_nodes[0]).target in STAGES:
        return call, item_position(item)
    return None


def walk_that_sums(node: Node) -> Node | None:
    """The walk of which `node` is a sum over segments, if there is one."""
    call, at = _stage_of(node) or (node, 0)
    if call.target is not walk_segments:
        return None
    stage = read_walk(argument(call, "stage"))
    return call if stage.values[stage.outputs[at].value].op == "segment_sum" else None


def _is_only_reader(source: Node, call: Node, at: int) -> bool:
    """Whether one call alone reads the output at this position, and does so through `source`."""
    items = [item for item in call.users if item.users and item_position(item) == at]
    return len(items) == 1 and is_exclusive(source)


def absorb_cast(cast: Node) -> bool:
    source, dtype = cast.all_input_nodes[0], argument(cast, "dtype")
    if not (found := _stage_of(source)) or dtype not in (torch.float16, torch.bfloat16):
        return False
    (call, at), outputs = found, _outputs(found[0])
    if outputs[at].dtype != "float32":
        return False
    narrow = outputs[at]._replace(dtype=dtype_name(dtype))
    if _is_only_reader(source, call, at):
        outputs[at] = narrow
    elif call.target is row_tiles and narrow.kind == "edges":
        outputs, at = [*outputs, narrow], len(outputs)
    else:
        return False
    _set_outputs(call, outputs)
    replace(cast, emit(cast, operator.getitem, call, at), source)
    return True


def absorb_widening(cast: Node) -> bool:
    source, forms = cast.all_input_nodes[0], [cast]
    if not is_widening(cast) or not _stage_of(source):
        return False
    for form in forms:
        forms += [user for user in form.users if user.target in VIEWS]
    readers = {user for form in forms for user in form.users}.difference(forms)
    if {reader.target for reader in readers} != {row_tiles}:
        return False
    cast.replace_all_uses_with(source)
    cast.graph.erase_node(cast)
    for view in forms[1:]:
        evaluate(view)
    return True


def absorb_column_sum(total: Node) -> bool:
    source = total.all_input_nodes[0]
    if not (found := _stage_of(source)) or not is_column_sum(total):
        return False
    (call, at), outputs = found, _outputs(found[0])
    batch, *matrix = tensor(without_views(source)).shape
    if outputs[at].kind != "edges" or not is_one(batch):
        return False
    if not same_shape(tensor(source).shape, matrix):
        return False
    _set_outputs(
        call, [*outputs, Output(outputs[at].value, "total", dtype_name(tensor(total).dtype))]
    )
    sums = emit(total, operator.getitem, call, len(outputs))
    shape = [int(size) for size in tensor(total).shape]
    replace(total, emit(total, aten.view.default, sums, shape), total)
    return True


def sum_segments_again(call: Node) -> bool:
    """A total over all edges is also that of their segments' sums, where the walk writes those.

    Without it the walk has fewer registers in use, and takes neighbouring segments together.
    """
    values, outputs = read_walk(argument(call, "stage")).values, _outputs(call)
    last = outputs[-1]
    summed = {
        values[output.value].operands[0]: at
        for at, output in enumerate(outputs)
        if values[output.value].op == "segment_sum" and output.dtype in (last.dtype, "float32")
    }
    items = [item for item in call.users if item_position(item) == len(outputs) - 1]
    if last.kind != "total" or last.value not in summed or len(items) != 1:
        return False
    [item], dtype = items, getattr(torch, last.dtype)
    _set_outputs(call, outputs[:-1])
    sums = emit(item, operator.getitem, call, summed[last.value])
    total = emit(item, aten.sum.dim_IntList, emit(item, CAST, sums, torch.float32), [1], True)
    replace(item, emit(item, CAST, total, dtype), item)
    return True


def _has_registers_for_a_row(stage: Stage) -> bool:
    """A weight's gradient or a norm would take them."""
    is_light = not any(value.op == "outer" or value.is_reduction for value in stage.values)
    rows = sum(value.op == "load" and value.detail[1] != "parameter" for value in stage.values)
    return is_light and rows < profit.DENSE_MAX_CROWDED_INPUTS


def _add_in_stage(add: Node, source: Node, addend: Node) -> bool:
    call, at = _stage_of(source) or (add, 0)
    if call.target is not row_tiles or addend > call or not _is_only_reader(source, call, at):
        return False
    if maker(addend).op != "placeholder" and maker(addend).target not in KERNEL_OPERATORS:
        return False  # Inductor might not have written it
    stage, operands = read_stage(argument(call, "stage")), argument(call, "operands")
    outputs, count = [*stage.outputs], len(stage.values)
    rows, value = outputs[at], stage.values[outputs[at].value]
    if rows.kind != "edges" or not _has_registers_for_a_row(stage):
        return False
    shape = [argument(call, "batch"), argument(call, "rows"), value.size]
    set_argument(call, "operands", [*operands, emit(call, aten.reshape.default, addend, shape)])
    load = Value("load", value.shape, (), (len(operands), "edge"))
    outputs[at] = rows._replace(value=count + 1)
    _set_outputs(call, outputs, [load, Value("add", value.shape, (rows.value, count))])
    replace(add, emit(add, operator.getitem, call, at), source)
    return True


def absorb_addend(add: Node) -> bool:
    return any(_add_in_stage(add, *pair) for pair in permutations(like_terms(add), 2))
