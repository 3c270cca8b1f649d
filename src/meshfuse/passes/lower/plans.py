"""plans: each index and each attention mask gets one plan, which all layers share.

Each fusing rule asks for the plan that it needs, where it needs it. Lowering then lifts the plans
out of checkpointed regions, so that backward does not sort again, and merges the equal ones.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.arguments import argument, item_position, set_argument
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor, SizeSource, source_nodes
from meshfuse.graph.effects import Effects, subgraphs
from meshfuse.graph.values import is_integer, tensor
from meshfuse.ops.mask_plan import mask_plan
from meshfuse.ops.plan import checked_index, index_plan
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.dedupe import Repeats

_PLANS: dict[Any, str] = {index_plan: "an index plan", mask_plan: "a mask plan"}


@dataclass(frozen=True)
class PlanRequest:
    """An index into axis `dim` of a tensor whose sizes are `shape`."""

    index: Node
    shape: list[SizeSource]
    dim: int
    wrap: bool

    @staticmethod
    def of(editor: Editor, index: Node, indexed: Node, dim: int, wrap: bool) -> "PlanRequest":
        *leading, width = tensor(indexed).shape
        if dim == len(leading):
            raise Decline("it indexes the last axis, so there are no rows to move")
        return PlanRequest(index, [*map(editor.locate, leading), int(width)], dim, wrap)

    @property
    def inputs(self) -> list[Node]:
        return [self.index, *source_nodes(self.shape)]

    @property
    def row(self) -> int:
        """The first axis of the longest row that a kernel can compile in: its sizes are fixed."""
        varying = (at for at, size in enumerate(self.shape) if not isinstance(size, int))
        return max([self.dim, *varying]) + 1

    def emit(self, editor: Editor, anchor: Node, *, shared: bool = False) -> list[Node]:
        """A `shared` plan leaves out the batch and the axes from `row` on. Any other plan has an
        entry for each vector along the last axis, as a matmul or a norm needs it."""
        first, end = (self.dim, self.row) if shared else (0, -1)
        parts = slice(first, self.dim), slice(self.dim, end)
        outer, (size, *inner) = (editor.emit_sizes(anchor, self.shape[part]) for part in parts)
        plan = editor.emit(anchor, index_plan, self.index, size, outer, inner, self.wrap)
        return editor.emit_items(anchor, plan)


def _derivation(plan: Node, effects: Effects) -> list[Node] | None:
    """The calls that lead from a body's inputs to `plan`, if all are pure integer work."""
    steps, pending = set(), [plan]
    while pending:
        node = pending.pop()
        if node.op == "placeholder" or node in steps:
            continue
        if not effects.is_removable(node) or effects.is_overwritten(node) or not is_integer(node):
            return None
        steps.add(node)
        pending += node.all_input_nodes
    return sorted(steps)


def hoist_plans(context: Context) -> None:
    """Build the plans of checkpointed regions outside them, and pass them in."""
    editor = context.editor
    for call in editor.nodes():
        if not internals.is_checkpoint(call.target):
            continue
        [body] = subgraphs(call)
        inner = Editor(body, checkpointed=True)
        inputs = body.graph.find_nodes(op="placeholder")
        outside: dict[Node, Any] = dict(zip(inputs, call.args[1:], strict=True))
        for plan in [node for node in body.graph.nodes if node.target in _PLANS]:
            steps = _derivation(plan, inner.effects)
            if steps is None or inner.effects.writes_to_inputs:
                continue
            for step in steps:
                with editor.graph.inserting_before(call):
                    outside[step] = editor.graph.node_copy(step, outside.__getitem__)
                editor.effects.add_pure(outside[step], call)
            parts = editor.emit_items(call, outside[plan])
            for item in list(plan.users):
                with body.graph.inserting_after(inputs[-1]):
                    inputs.append(body.graph.placeholder(f"plan_{len(inputs)}"))
                call.args = (*call.args, parts[item_position(item)])
                inner.replace((item, inputs[-1]))
            context.note(plan, f"moved {_PLANS[plan.target]} out of its checkpointed region")
        body.recompile()


def share_plans(context: Context) -> None:
    """Merge equal plans and bounds checks, and the integer work that leads to them."""
    checks: dict[Any, str] = {index_plan: "index plan", checked_index: "bounds check"}
    repeats = Repeats(ignored=dict.fromkeys(checks, "wrap"))
    for node in filter(is_integer, context.editor.nodes()):
        with suppress(Decline):
            wraps = node.target not in checks or argument(node, "wrap")
            earlier = repeats.merge(node, context.editor)
            if earlier and earlier.target is mask_plan:
                context.note(node, "reused an earlier mask plan")
            elif earlier and earlier.target in checks:
                context.note(node, f"reused an earlier {checks[earlier.target]}")
                if not wraps:  # one use that refuses negative entries makes the program refuse them
                    set_argument(earlier, "wrap", False)
