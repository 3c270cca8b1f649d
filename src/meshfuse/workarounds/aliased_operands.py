"""Inductor removes the clone that keeps a call from reading what the call overwrites.

    u.index_add_(0, i, u.clone())
    advance(u, u.clone())             a custom operator, or a Triton kernel, that writes to u

In the functional graph nothing writes to u, so Inductor removes the clone. It then lets the call
work in place, and under stock `torch.compile` the call reads what it has just written. Such an
operand gets a copy that Inductor cannot remove. PyTorch 2.16 gets both lines above right.
Near miss: `advance(u, u)`, where the two share their memory in eager too.
"""

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.traced import memory
from meshfuse.graph.updates import copy_read_operands, is_scatter, read_operands, written_operands
from meshfuse.graph.values import is_tensor, storages_in
from meshfuse.passes.context import TracedContext


def _separate(call: Node) -> None:
    written = set(map(memory, filter(is_tensor, written_operands(call).values())))
    traced = None if is_scatter(call) else internals.traced_kwargs(call)
    shared = storages_in([*written_operands(call, traced).values()]) if traced else set()
    operands = read_operands(call, traced).items()
    apart_in_eager = [key for key, value in operands if shared.isdisjoint(storages_in(value))]
    copy_read_operands(call, apart_in_eager, lambda operand: memory(operand) in written)


def separate_operands(context: TracedContext) -> None:
    module = context.module
    if not any(map(written_operands, module.graph.nodes)):
        return
    internals.remove_no_ops(module)  # which would pass for memory of their own
    for call in [node for node in module.graph.nodes if written_operands(node)]:
        operands = call.all_input_nodes
        _separate(call)
        if call.all_input_nodes != operands:
            context.note(call, "copied an operand that the call would overwrite while reading it")
