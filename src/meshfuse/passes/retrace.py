"""gradients: a gradient that is taken inside the graph is written out as plain calls.

    e = zeros.index_add(0, r, x[s] * w);  autograd.grad(e, x, g, create_graph=True)
        ->   e = ...;  zeros.index_add(0, s, g[r] * w)

The backward of a message is a message too, so the other rules then fuse both, and autograd derives
their backward as for any graph. The whole graph is traced again, in ATen's spellings.
Near miss: a graph with an `autograd.Function`, whose own backward such a trace would lose.
"""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from meshfuse import internals
from meshfuse.graph.calls import as_call, target_name
from meshfuse.graph.decisions import Decline, Record
from meshfuse.graph.effects import reshapes_in_place, why_beyond_analysis
from meshfuse.graph.values import RETRACED, example, tensors_in
from meshfuse.internals import TracedCall

_GRADIENTS = re.compile(r"grad|_autograd_grad|vector_jacobian_product")
_ATEN = torch.ops.aten
Calls = dict[Node, TracedCall]


def _check_traceable(module: GraphModule) -> None:
    if obstacle := why_beyond_analysis(module, gradients_are_safe=True):
        raise Decline(f"the graph {obstacle[1]}")
    for node in module.graph.nodes:
        call = as_call(node)
        if internals.is_higher_order(node.target):
            raise Decline(f"the graph has the higher-order operator {target_name(node)}")
        if internals.new_sizes(node):
            raise Decline("the graph has a size or a number that depends on data")
        if node.op == "get_attr" and isinstance(example(node), torch.Tensor):
            raise Decline("the graph holds a tensor that is not among its inputs")
        if node.op == "placeholder" and (name := internals.subclass_name(example(node))):
            raise Decline(f"an input is of the tensor subclass {name}")
        on_input = call and call.in_place and getattr(call.first, "op", None) == "placeholder"
        if call and on_input and (call.name == "requires_grad" or reshapes_in_place(call.name)):
            raise Decline(f"the graph calls {call.name}_ on an input")


def _reattach_saved(graph: Graph, calls: Calls) -> None:
    """Undo the `detach` calls by which autograd saves a result, and later restores its history.

    The trace has those calls, but not the history. Left in, they would cut the second derivative.
    """
    detaches = graph.find_nodes(op="call_function", target=_ATEN.detach.default)
    for node in detaches:
        if (regained := internals.history(calls[node].result)) is None:
            continue
        link: Any = node
        while link.target is _ATEN.detach.default and calls[link].source_history != regained:
            link = link.args[0]
        if link.target is _ATEN.detach.default:
            node.replace_all_uses_with(link.args[0])
    for node in reversed(detaches):
        if not node.users:
            graph.erase_node(node)


def _inline_constants(traced: GraphModule) -> None:
    """Spell each constant as `torch.tensor`, so that the caches key on its values."""
    for node in traced.graph.find_nodes(op="get_attr"):
        value = getattr(traced, node.target)
        if internals.is_plain_fake(value) or not isinstance(value, torch.Tensor):
            raise Decline("the graph holds a tensor that is not among its inputs")
        with internals.plain_eager_mode():
            numbers = value.tolist() if value.numel() else None
        kind = {"dtype": value.dtype, "device": value.device}
        node.op, node.kwargs = "call_function", kind
        node.target, node.args = (
            (torch.zeros, (list(value.shape),)) if numbers is None else (torch.tensor, (numbers,))
        )


def _records_history(node: Node, call: TracedCall) -> bool:
    """Whether to run `node` with gradients on. Autograd turns them off inside a custom operator."""
    name = internals.operator_name(node.target)
    is_custom = name is not None and name[0] != "aten"
    return call.grad_enabled or (is_custom and any(map(internals.history, tensors_in(call.result))))


def _restore_modes(graph: Graph, calls: Calls, at_end: bool) -> None:
    """Switch gradients as they were for each call, and autocast off: its casts are calls now."""
    enabled = torch.is_grad_enabled()
    for node in list(graph.nodes):
        if node.op == "output":
            wanted = at_end
        elif node in calls and calls[node].result is not None:
            wanted = _records_history(node, calls[node])
        else:
            continue
        if wanted != enabled:
            with graph.inserting_before(node):
                internals.add_grad_switch(graph, enabled := wanted)
    results = (part for call in calls.values() for part in tensors_in(call.result))
    for device in sorted({part.device.type for part in results}):
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            internals.switch_autocast_off(graph, device)


def _check_histories(graph: Graph, calls: Calls) -> None:
    """Decline if a tensor got its backward from something other than its operator."""

    def kind(history: Any) -> Any:
        return history and history[0].name()

    for node in graph.nodes:
        if (call := calls.get(node)) is None:
            continue
        for before, now in zip(tensors_in(call.result), tensors_in(example(node)), strict=False):
            if (history := internals.history(before)) is None:
                continue
            is_foreign = internals.is_python_function(history[0]) or not call.grad_enabled
            if is_foreign and kind(history) != kind(internals.history(now)):
                raise Decline("the graph has an autograd.Function, whose backward would be lost")


def _check_results(captured: Graph, traced: Graph) -> None:
    def kinds(graph: Graph) -> list[Any]:
        nodes = internals.tree_leaves(graph.output_node().args)
        values = [example(node) if isinstance(node, Node) else node for node in nodes]
        return [(t.dtype, t.ndim, t.requires_grad) for t in tensors_in(values)]

    if kinds(captured) != kinds(traced):
        raise Decline("a result needs a gradient only for a tensor that the graph itself makes")


def _trace(module: GraphModule) -> Graph:
    """The graph in ATen's operators, with an example for each. `module` is not changed."""
    examples = [example(node) for node in module.graph.find_nodes(op="placeholder")]
    if (near := next(tensors_in(examples), None)) is None:
        raise Decline("the graph has no tensor among its inputs")
    with internals.on_examples(near):
        inputs = [internals.without_history(each) for each in examples]
        traced, calls = internals.trace_to_aten(Interpreter(module).run, inputs)
        grad_enabled_at_end = torch.is_grad_enabled()
    graph = traced.graph
    if any(map(internals.new_sizes, graph.nodes)):
        raise Decline("the graph has a size or a number that depends on data")
    _inline_constants(traced)
    with internals.on_examples(near):
        _reattach_saved(graph, calls)
        _restore_modes(graph, calls, grad_enabled_at_end)
        runner = Interpreter(traced, garbage_collect_values=False)
        runner.run(*map(internals.without_history, examples), enable_io_processing=False)
        for node, value in runner.env.items():
            node.meta = internals.place_in(node.meta) | {RETRACED: True}
            if node.op != "output" and internals.mode_switch(node.target) is None:
                node.meta["example_value"] = value
        _check_histories(graph, calls)
    _check_results(module.graph, graph)
    return graph


def _replace_calls(graph: Graph, traced: Graph) -> None:
    """The inputs stay, since Dynamo has noted on them where each comes from."""
    output = graph.output_node()
    old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    inputs = (each.find_nodes(op="placeholder") for each in (traced, graph))
    with graph.inserting_before(output):
        results: Any = graph.graph_copy(traced, dict(zip(*inputs, strict=True)))
    output.args = (tuple(results),)
    for node in reversed(old):
        graph.erase_node(node)


def write_out_gradients(module: GraphModule, record: Record, name: str) -> None:
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    if not (gradients := [node for node in calls if _GRADIENTS.fullmatch(target_name(node))]):
        return
    try:
        _check_traceable(module)
        traced = _trace(module)
    except Decline as reason:
        record.decline(name, gradients[0], str(reason))
        return
    for node in gradients:
        record.apply(name, node, "wrote the gradient out as plain calls")
    _replace_calls(module.graph, traced)
    module.recompile()


def is_retraced(module: GraphModule) -> bool:
    return any(RETRACED in node.meta for node in module.graph.nodes)


def saving_less(module: GraphModule) -> AbstractContextManager[None]:
    """For the time of compiling `module`.

    PyTorch saves for backward any value whose readers are far apart, taking it to be in memory
    anyway. A written-out gradient reads each gather and product far from where it was made, but
    Inductor computes those twice. SchNet's forces save 12 edge tensors without that guess, not 19.
    """
    return internals.recomputing_distant_values() if is_retraced(module) else nullcontext()
