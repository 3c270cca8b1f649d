"""Inductor may overwrite an input while other work still needs its old value.

    total = pending.index_add(0, i, m);  pending.zero_();  return total

These graphs are functional but for a last `copy_` into each input that the program overwrites.
Inductor moves that write up into the work that computes it, and loses track of who still needs the
old value: under stock `torch.compile`, `total` above is all zeros. PyTorch 2.16 gets that right,
but after `pending.copy_(total)` it still returns `pending` itself. Two kinds of update are safe,
and stay as they are:

    pointwise:  p.mul_(0.9).add_(g)         each element is computed from that element alone
    scattered:  cache[:, position] = key    each scatter into the input leads to its new value

Any other input is written by `write_back_`, an opaque call at the graph's end. To Inductor the
input is then read-only, at the price of one more copy.
"""

import operator
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.arguments import argument
from meshfuse.graph.traced import CAST, emit, maker
from meshfuse.graph.updates import (
    copy_read_operands,
    earlier_version,
    is_scatter,
    read_operands,
    written_operands,
)
from meshfuse.graph.values import is_tensor
from meshfuse.internals import returns_a_view
from meshfuse.ops.copies import write_back_
from meshfuse.passes.context import TracedContext

aten = torch.ops.aten
_SIZES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def _data_operands(node: Node) -> list[Node]:
    """The operands whose elements `node` reads. `copy` reads only its destination's layout."""
    if node.target in _SIZES:
        return []
    is_copy = node.target in (aten.copy.default, aten.copy_.default)
    return node.all_input_nodes[-1:] if is_copy else node.all_input_nodes


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if node in _data_operands(user)]


def _is_pointwise(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_pointwise(node.all_input_nodes[0])
    name = internals.operator_name(node.target)
    is_foreach = name is not None and name[1].startswith("_foreach_")
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_foreach or is_tagged or node.target is CAST


class _Flow:
    """Which of the written inputs each value depends on, with a bit for each input."""

    def __init__(self, module: GraphModule, written: list[Node]) -> None:
        self._bit = {node: 1 << position for position, node in enumerate(written)}
        self._any_way: dict[Node, int] = {}
        self._across_elements: dict[Node, int] = {}
        for node in module.graph.nodes:
            any_way, across = self._bit.get(node, 0), 0
            for operand in _data_operands(node):
                any_way |= self._any_way[operand]
                across |= self._across_elements[operand]
            self._any_way[node] = any_way
            keeps_places = node.op == "placeholder" or _is_pointwise(node)
            self._across_elements[node] = across if keeps_places else any_way

    def depends(self, value: Node, source: Node) -> bool:
        return bool(self._any_way.get(value, 0) & self._bit[source])

    def depends_across_elements(self, value: Node, source: Node) -> bool:
        return bool(self._across_elements[value] & self._bit[source])


def _with_views(node: Node) -> Iterator[Node]:
    yield node
    for user in node.users:
        is_piece = user.target is operator.getitem and returns_a_view(node.target)
        if is_piece or (returns_a_view(user.target) and user.args[0] is node):
            yield from _with_views(user)


def _is_pointwise_update(write: Node, flow: _Flow) -> bool:
    target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
    is_read_pointwise = all(map(_is_pointwise, _readers(target)))
    return is_read_pointwise and not flow.depends_across_elements(value, target)


def _scatters(value: Node, target: Node) -> list[Node] | None:
    """The scatters that lead from `target` to `value`; None if anything else is on the way."""
    found = []
    while value is not target:
        if returns_a_view(value.target):
            value = value.all_input_nodes[0]
        elif (earlier := earlier_version(value)) is not None:
            found.append(value)
            # `x[0][i] = y` scatters into a view of x, and then scatters that view into x.
            for part in value.all_input_nodes[1:] if is_scatter(value) else ():
                found += _scatters(part, maker(earlier)) or []
            value = earlier
        else:
            return None
    return found


def _is_scattered_update(write: Node, scatters: list[Node], exposed: set[Node]) -> bool:
    target = write.all_input_nodes[0]
    calls = {s if is_scatter(s) else s.all_input_nodes[0] for s in scatters}
    for version in (view for each in (target, *scatters) for view in _with_views(each)):
        if version in exposed:
            return False
        for user in version.users:
            is_other_write = user.target is aten.copy_.default and user is not write
            if is_other_write or (version in written_operands(user).values() and user not in calls):
                return False
    return True


def _read_before_writing(scatters: list[Node], target: Node, flow: _Flow) -> None:
    """In `u[0] = u[-2]`, copy the values out first, so that no kernel reads what it writes."""

    def reads_target(operand: Node) -> bool:
        return flow.depends(operand, target) and maker(operand) not in scatters

    for scatter in filter(is_scatter, scatters):
        copy_read_operands(scatter, read_operands(scatter), reads_target)


def write_back_last(context: TracedContext) -> None:
    module, graph = context.module, context.module.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    writes = [write for write in writes if write.all_input_nodes[0].op == "placeholder"]
    if not writes:
        return
    internals.remove_no_ops(module)  # which would pass for memory of their own
    graph.eliminate_dead_code()  # views of a destination, whose copy has just been removed
    output = graph.output_node()
    is_remade = {} if context.kind == "backward" else internals.results_alias_inputs()
    outputs = enumerate(internals.tree_leaves(output.args))
    exposed = {node for at, node in outputs if not is_remade.get(at)}
    flow = _Flow(module, [write.all_input_nodes[0] for write in writes])
    unsafe = []
    for write in writes:
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if scatters := _scatters(value, target):
            if _is_scattered_update(write, scatters, exposed):
                _read_before_writing(scatters, target, flow)
                continue
        elif _is_pointwise_update(write, flow) and exposed.isdisjoint(_with_views(value)):
            continue
        unsafe.append(write)
    if unsafe:
        inputs, values = ([argument(write, side) for write in unsafe] for side in ("self", "src"))
        for write, target in zip(unsafe, inputs, strict=True):
            write.replace_all_uses_with(target)
            graph.erase_node(write)
            context.note(write, "overwrites an input only at the graph's end")
        results = [node for node in output.all_input_nodes if is_tensor(node)]
        emit(output, write_back_, inputs, values, results)
