"""The ordered list of rules, and the four phases that one graph goes through."""

from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.graph.decisions import Record, sketch
from meshfuse.graph.editor import Editor
from meshfuse.graph.effects import subgraphs, why_beyond_analysis
from meshfuse.graph.normalise import normalise
from meshfuse.graph.values import example
from meshfuse.internals import Phase
from meshfuse.passes.after_autograd.absorb_epilogues import absorb_epilogues
from meshfuse.passes.after_autograd.casts import merge_casts
from meshfuse.passes.context import Context, Pass, Rule, Settings
from meshfuse.passes.fuse.affine import affine
from meshfuse.passes.fuse.matmul import fold_into_matmul
from meshfuse.passes.fuse.norm import norm
from meshfuse.passes.fuse.row_mask import unmask_attention
from meshfuse.passes.fuse.segment_sum import segment_sum
from meshfuse.passes.fuse.shared_input_linears import merge_shared_input_linears
from meshfuse.passes.lower.plans import hoist_plans, share_plans
from meshfuse.passes.lower.regions import mark_results, remove_marks
from meshfuse.passes.simplify.attention import fuse_attention
from meshfuse.passes.simplify.batch.join import batch
from meshfuse.passes.simplify.batch.scatters import merge_scatters
from meshfuse.passes.simplify.dedupe import Repeats, merge_constants
from meshfuse.passes.simplify.fields import keep_fields
from meshfuse.passes.simplify.split_linear import split_linear
from meshfuse.workarounds.aliased_operands import separate_operands
from meshfuse.workarounds.cpu_bounds import check_cpu_indices
from meshfuse.workarounds.merged_results import separate_results
from meshfuse.workarounds.negative_bit import reader_of_negated_input
from meshfuse.workarounds.overwritten_inputs import keep_overwritten
from meshfuse.workarounds.returned_inputs import separate_from_inputs
from meshfuse.workarounds.saved_views import track_saved_views
from meshfuse.workarounds.shared_gradients import separate_gradients
from meshfuse.workarounds.write_back import write_back_last


def _each_call(name: str, rule: Rule) -> tuple[str, Pass]:
    return name, lambda context: context.run(name, rule)


def ordered_rules() -> list[tuple[str, Pass]]:
    return [
        # Algebra, on any device.
        ("dedupe", merge_constants),
        _each_call("dedupe", Repeats()),  # first: the others recognise shared work by its nodes
        ("batch", batch),
        _each_call("batch", merge_scatters),
        _each_call("fields", keep_fields),  # after `batch`, so that it widens one subgraph only
        _each_call("split_linear", split_linear),
        _each_call("attention", fuse_attention),  # before `affine`, which then sees what it reads
        _each_call("dedupe", Repeats()),  # these two repeat casts, slices and masks
        # Fusion, where there are kernels.
        _each_call("affine", affine),  # takes the split's gathers before `segment_sum` does
        _each_call("affine", merge_shared_input_linears),  # of the linears that are left
        _each_call("norm", norm),  # takes the sum that follows it, likewise
        _each_call("segment_sum", segment_sum),
        _each_call("matmul", fold_into_matmul),
        _each_call("attention", unmask_attention),
    ]


def checkpointed_bodies(module: GraphModule) -> list[GraphModule]:
    """The subgraphs that are rewritten too. Those of an `autograd.Function` are left alone."""
    calls = (node for node in module.graph.nodes if internals.is_checkpoint(node.target))
    return [body for call in calls for body in subgraphs(call)]


def _with_bodies(module: GraphModule) -> list[GraphModule]:
    """Innermost first."""
    return [inner for body in checkpointed_bodies(module) for inner in _with_bodies(body)] + [
        module
    ]


def _rewrite_graph(
    module: GraphModule, checkpointed: bool, settings: Settings, record: Record
) -> None:
    normalise(module)
    editor = Editor(module, checkpointed=checkpointed)
    editor.erase_unused(module.graph.nodes)
    context = Context(editor, settings, record)
    for name, rule in ordered_rules():
        if name not in settings.disabled:
            rule(context)
    check_cpu_indices(editor)
    hoist_plans(editor)
    share_plans(editor)
    if checkpointed:
        mark_results(editor)
    module.graph.lint()
    module.recompile()


def _note_subclasses(module: GraphModule, record: Record) -> None:
    """No rule recognises a call that reads one, so none is there to decline it."""
    for node in module.graph.find_nodes(op="placeholder"):
        if node.users and (name := internals.subclass_name(example(node))):
            reason = f"calls that read the tensor subclass {name} are left as they are"
            record.decline("any", next(iter(node.users)), reason)


def rewrite(module: GraphModule, settings: Settings, record: Record) -> None:
    """Apply the rules to a captured graph in place, and add what they did to `record`."""
    record.graphs += 1
    _note_subclasses(module, record)
    modules = _with_bodies(module)
    for graph in modules:
        sketch(graph.graph, record.before)
    if reader := reader_of_negated_input(module):
        reason = "the graph runs eagerly, because an input has the negative bit; see resolve_neg()"
        record.decline("any", reader, reason)
    elif obstacle := next(filter(None, map(why_beyond_analysis, modules)), None):
        node, reason = obstacle
        for name in dict(ordered_rules()):
            if name not in settings.disabled:
                record.decline(name, node, f"the graph is left as it is, because it {reason}")
    else:
        for graph in modules:
            _rewrite_graph(graph, graph is not module, settings, record)
    for graph in modules:
        sketch(graph.graph, record.after)


def after_autograd(module: GraphModule, phase: Phase, has_wrappers: bool = False) -> None:
    """Edit a forward or backward graph on its way to Inductor."""
    if phase == "forward":
        separate_results(module)  # first: it reads the fake values as autograd left them
    if phase != "backward":
        separate_from_inputs(module)
    remove_marks(module)
    absorb_epilogues(module)
    keep_overwritten(module)
    merge_casts(module)
    if phase == "forward":
        track_saved_views(module)
    elif phase == "backward":
        separate_gradients(module, has_wrappers)
    separate_operands(module)
    write_back_last(module, phase)  # last: no pass before it expects a call that writes
