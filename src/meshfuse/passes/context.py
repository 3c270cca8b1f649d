"""What a pass is given: the graph, the settings, and the record that it writes to."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from meshfuse.graph.decisions import Decline, Record
from meshfuse.graph.editor import Editor
from meshfuse.graph.estimates import likely_elements
from meshfuse.graph.values import tensor
from meshfuse.internals import GraphKind
from meshfuse.passes import profit


@dataclass(frozen=True)
class Settings:
    disabled: frozenset[str] = frozenset()
    force: bool = False
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Context:
    """For a pass before autograd."""

    editor: Editor
    settings: Settings
    record: Record
    name: str = ""  # of the pass that is running

    def note(self, node: Node, what: str) -> None:
        """Record an edit by a pass that is no rule."""
        self.record.note(self.name, node, what)

    def require_gain(self, condition: bool, reason: str) -> None:
        """Decline a rewrite that is safe but would not pay, unless it is forced."""
        if not condition and not self.settings.force:
            raise Decline(reason)

    def require_large(self, node: Node, least: int, size: int | None = None) -> None:
        """On a GPU, decline unless `size`, by default that of `node`'s value, is `least` bytes."""
        value = tensor(node)
        size = likely_elements(node) * value.element_size() if size is None else size
        least = min(least, profit.MIN_BYTES) if self.settings.cuda_graphs else least
        self.require_gain(
            size >= least or value.is_cpu,
            f"{size / 2**20:.1f} MiB is too small to repay the launches (from {least >> 20} MiB)",
        )


@dataclass(frozen=True)
class TracedContext:
    """For a pass after autograd. The pipeline recompiles `module` when all passes have run."""

    module: GraphModule
    kind: GraphKind
    record: Record
    has_wrappers: bool  # whether an input is a tensor such as `DTensor`, which holds others
    is_rewritten: bool  # whether a pass before autograd changed the graph
    has_gradient: bool  # whether the rule `gradients` wrote one out
    name: str = ""  # of the pass that is running

    def note(self, node: Node, what: str) -> None:
        self.record.note(self.name, node, what)


# A rule looks at one call. It returns what it did, or None if the call is not its kind, or raises
# `Decline` for a near miss.
Rule = Callable[[Node, Context], str | None]


def each_call(rule: Rule, *, last_first: bool = False) -> Callable[[Context], None]:
    """A pass that offers every call to `rule`, in order, and records its answers."""

    def run(context: Context) -> None:
        for node in context.editor.nodes(last_first=last_first):
            try:
                what = rule(node, context)
            except Decline as reason:
                context.record.decline(context.name, node, str(reason))
            else:
                if what is not None:
                    context.record.apply(context.name, node, what)

    return run
