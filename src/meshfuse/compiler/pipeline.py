"""Running the table of passes on one graph, before autograd and after it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.compiler.table import (
    AFTER_AUTOGRAD,
    FUSE,
    LOWER,
    PASSES,
    PROLOGUE,
    RETRACE,
    SIMPLIFY,
    Pass,
    Phase,
)
from meshfuse.graph.decisions import Record, sketch
from meshfuse.graph.editor import Editor
from meshfuse.graph.effects import subgraphs, why_beyond_analysis
from meshfuse.graph.normalise import normalise
from meshfuse.graph.values import example
from meshfuse.internals import GraphKind
from meshfuse.passes.context import Context, Settings, TracedContext
from meshfuse.passes.lower.prologue import Prologue
from meshfuse.passes.simplify.edge_index import is_wrapped_index
from meshfuse.workarounds.negative_bit import reader_of_negated_input


def _enabled(settings: Settings, *phases: Phase) -> list[Pass]:
    return [each for each in PASSES if each.phase in phases and each.name not in settings.disabled]


def _checkpointed_bodies(module: GraphModule) -> list[GraphModule]:
    """The subgraphs that are rewritten too. Those of an `autograd.Function` are left alone."""
    calls = (node for node in module.graph.nodes if internals.is_checkpoint(node.target))
    return [body for call in calls for body in subgraphs(call)]


def _with_bodies(module: GraphModule) -> list[GraphModule]:
    """The graph after its checkpointed regions, the innermost of them first."""
    return [inner for body in _checkpointed_bodies(module) for inner in _with_bodies(body)] + [
        module
    ]


def _rewrite_graph(
    module: GraphModule, checkpointed: bool, settings: Settings, record: Record
) -> None:
    normalise(module)
    editor = Editor(module, checkpointed=checkpointed)
    editor.erase_unused(module.graph.nodes)
    for opening in dict.fromkeys(editor.effects.transformed.values()):
        record.decline("any", opening, "calls under torch.func or forward-mode AD stay as they are")
    context = Context(editor, settings, record)
    for each in _enabled(settings, SIMPLIFY, FUSE, LOWER):
        each.function(replace(context, name=each.name))
    module.graph.lint()
    module.recompile()


def _note_subclasses(module: GraphModule, record: Record) -> None:
    """Report each tensor-subclass input.

    Rules never match calls on a subclass, so nothing else would mention it.
    """
    for node in module.graph.find_nodes(op="placeholder"):
        if (
            node.users
            and not is_wrapped_index(node)
            and (name := internals.subclass_name(example(node)))
        ):
            reason = f"calls that read the tensor subclass {name} are left as they are"
            record.decline("any", next(iter(node.users)), reason)


def rewrite(module: GraphModule, settings: Settings, record: Record) -> None:
    """Simplify, fuse and lower a captured graph in place, and add what was done to `record`."""
    record.graphs += 1
    _note_subclasses(module, record)
    if not (reader := reader_of_negated_input(module)):
        for each in _enabled(settings, RETRACE):
            each.function(module, record, each.name)
    modules = _with_bodies(module)
    for graph in modules:
        sketch(graph.graph, record.before)
    if reader:
        reason = "the graph runs eagerly, because an input has the negative bit; see resolve_neg()"
        record.decline("any", reader, reason)
    elif obstacle := next(filter(None, map(why_beyond_analysis, modules)), None):
        node, reason = obstacle
        record.decline("any", node, f"the graph is left as it is, because it {reason}")
    else:
        for graph in modules:
            _rewrite_graph(graph, graph is not module, settings, record)
    for graph in modules:
        sketch(graph.graph, record.after)


def split_off_prologue(
    module: GraphModule, inputs: Sequence[Any], settings: Settings, record: Record
) -> tuple[Prologue, GraphModule, Sequence[Any]]:
    """The work to do before each call, and the graph and the inputs that are left to compile."""
    prologue = Prologue()
    for each in _enabled(settings, PROLOGUE):
        prologue, module, inputs = each.function(module, inputs, partial(record.note, each.name))
    return prologue, module, inputs


def after_autograd(
    module: GraphModule,
    kind: GraphKind,
    settings: Settings,
    *,
    has_wrappers: bool = False,
    is_rewritten: bool = False,
    has_gradient: bool = False,
) -> Record:
    """Edit a forward, backward or inference graph on its way to Inductor. Returns what was done."""
    context = TracedContext(module, kind, Record(), has_wrappers, is_rewritten, has_gradient)
    for each in _enabled(settings, AFTER_AUTOGRAD):
        each.function(replace(context, name=each.name))
    module.recompile()
    return context.record
