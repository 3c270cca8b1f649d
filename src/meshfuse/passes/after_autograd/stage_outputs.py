"""Part of `absorb_epilogues`: a stage of a row program writes what its rows become next.

    stage.rows.to(half)    ->   the stage writes them in half precision
    stage.rows.sum(0)      ->   the stage sums them too

The first is the gradient of a split linear's float32 table. The second is that of a bias, whose
linear is too wide to be part of the row program.
"""

import json
import operator
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.arguments import argument, item_position, set_argument
from meshfuse.graph.traced import emit, evaluate
from meshfuse.graph.values import is_one, same_shape, tensor
from meshfuse.ops.dense_layers import row_tiles
from meshfuse.ops.messages import walk_segments
from meshfuse.passes.after_autograd.edits import is_column_sum, is_exclusive, replace, without_views
from meshfuse.rows.program import Output, dtype_name

aten = torch.ops.aten

STAGES = (walk_segments, row_tiles)


def _outputs(call: Node) -> list[Output]:
    return [Output(*output) for output in json.loads(argument(call, "stage"))[1]]


def _set_outputs(call: Node, outputs: list[Output]) -> None:
    stage: list[Any] = json.loads(argument(call, "stage"))
    stage[1] = outputs
    set_argument(call, "stage", json.dumps(stage, separators=(",", ":")))
    evaluate(call)


def _stage_of(node: Node) -> tuple[Node, int] | None:
    """For an output of a stage, or a view of one: the call and the output's position."""
    item = without_views(node)
    if item.target is operator.getitem and (call := item.all_input_nodes[0]).target in STAGES:
        return call, item_position(item)
    return None


def absorb_cast(cast: Node) -> bool:
    source, dtype = cast.all_input_nodes[0], argument(cast, "dtype")
    if not (found := _stage_of(source)) or dtype not in (torch.float16, torch.bfloat16):
        return False
    (call, at), outputs = found, _outputs(found[0])
    readers = [item for item in call.users if item.users and item_position(item) == at]
    if outputs[at].dtype != "float32" or len(readers) > 1 or not is_exclusive(source):
        return False
    outputs[at] = outputs[at]._replace(dtype=dtype_name(dtype))
    _set_outputs(call, outputs)
    replace(cast, emit(cast, operator.getitem, call, at), source)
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
