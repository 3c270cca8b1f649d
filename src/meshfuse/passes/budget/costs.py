"""What it takes to compute a call again."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from meshfuse import internals
from meshfuse.graph.arguments import argument, arguments_of
from meshfuse.graph.estimates import likely_elements, likely_size
from meshfuse.graph.values import example, is_tensor, tensors_in
from meshfuse.ops.cublas import cublas_matmul, float32_matmul
from meshfuse.ops.dense_layers import row_tiles
from meshfuse.ops.masked_attention import attention_forward
from meshfuse.ops.matmul import matmul_forward
from meshfuse.ops.shared_input_linears import shared_input_matmuls
from meshfuse.passes import profit
from meshfuse.passes.budget.timeline import size_in_bytes
from meshfuse.rows.dense.stages import read_stage


def _rows_by_weights(rows: Node, weights: list[Node]) -> int:
    return likely_elements(rows, slice(-1)) * sum(map(likely_elements, weights))


def _of_two_matrices(call: Node) -> int:
    return _rows_by_weights(argument(call, "left"), [argument(call, "right")])


def _of_layer(call: Node) -> int:
    inputs = argument(call, "inputs")
    return _rows_by_weights(inputs[0], argument(call, "weights")) if inputs else 0


def _of_stage(call: Node) -> int:
    values = read_stage(argument(call, "stage")).values
    a_row = sum(v.size * values[v.operands[0]].size for v in values if v.op == "dense")
    return a_row * likely_elements(next(iter(call.users)), slice(2))


_MULTIPLIES: dict[Any, Callable[[Node], int]] = {
    cublas_matmul: _of_two_matrices,
    float32_matmul: _of_two_matrices,
    matmul_forward: _of_layer,
    row_tiles: _of_stage,
    shared_input_matmuls: lambda call: _rows_by_weights(
        argument(call, "x"), argument(call, "weights")
    ),
    attention_forward: lambda call: (
        2 * likely_elements(argument(call, "q")) * likely_elements(argument(call, "k"), slice(2, 3))
    ),
}


def _multiplies(call: Node) -> int:
    if count := _MULTIPLIES.get(call.target):
        return count(call)
    if count := flop_registry.get(getattr(call.target, "overloadpacket", None)):
        args, kwargs = map_arg((call.args, call.kwargs), example)
        return likely_size(count(*args, **kwargs, out_val=example(call)), call) // 2
    return 0


def seconds(call: Node) -> float:
    """Of moving its operands and results, or of its matmul, whichever takes longer."""
    if (
        call.op != "call_function"
        or call.target is operator.getitem
        or internals.returns_a_view(call.target)
    ):
        return 0.0
    written = [call] if is_tensor(call) else list(call.users)
    moved = sum(map(size_in_bytes, [*call.all_input_nodes, *written]))
    operands = (part for node in call.all_input_nodes for part in tensors_in(example(node)))
    size = min((part.itemsize for part in operands if part.is_floating_point()), default=4)
    rate = profit.HALF_MULTIPLIES_A_SECOND if size == 2 else profit.MULTIPLIES_A_SECOND
    return max(moved / profit.BYTES_A_SECOND, _multiplies(call) / rate)


def can_be_repeated(call: Node) -> bool:
    """Whether computing it in backward gives the same, and does nothing else."""
    if internals.must_be_saved(call) or internals.new_sizes(call):
        return False
    if call.op == "placeholder":  # unless forward ends by writing to it
        return not any(
            internals.writes_a_tensor(user.target)
            for user in call.users
            if internals.operator_name(user.target)
        )
    if call.op == "get_attr" or call.target is operator.getitem:
        return True
    target: Any = call.target
    namespace, _ = internals.operator_name(target) or ("", "")
    if namespace not in ("aten", "prims", "meshfuse") or internals.writes_a_tensor(target):
        return False
    is_seeded = torch.Tag.nondeterministic_seeded in target.tags  # as attention is, for its dropout
    return not is_seeded or arguments_of(call).get("dropout_p") == 0
