"""What a rule works with, and the checks that the rules share."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from meshfuse.graph.decisions import Decline, Record
from meshfuse.graph.editor import Editor
from meshfuse.graph.values import elements, tensor
from meshfuse.passes.profit import MIN_BYTES


@dataclass(frozen=True)
class Settings:
    disabled: frozenset[str] = frozenset()
    force: bool = False
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Context:
    editor: Editor
    settings: Settings
    record: Record

    def run(self, name: str, rule: "Rule") -> None:
        """Offer every call to `rule`, and record its answers."""
        for node in self.editor.nodes():
            try:
                what = rule(node, self)
            except Decline as reason:
                self.record.decline(name, node, str(reason))
            else:
                if what is not None:
                    self.record.apply(name, node, what)

    def require_gain(self, condition: bool, reason: str) -> None:
        """Decline a rewrite that is safe but would not pay, unless it is forced."""
        if not condition and not self.settings.force:
            raise Decline(reason)

    def require_large(self, node: Node, least: int) -> None:
        value = tensor(node)
        size = (elements(value.shape) or 0) * value.element_size()
        least = min(least, MIN_BYTES) if self.settings.cuda_graphs else least
        self.require_gain(
            size >= least or value.is_cpu,
            f"{size / 2**20:.1f} MiB is too small to repay the launches (from {least >> 20} MiB)",
        )


# A rule looks at one node. It returns what it did, or None if the node is not its kind, or raises
# `Decline` for a near miss.
Rule = Callable[[Node, Context], str | None]
# A pass looks at the whole graph, and keeps the record itself.
Pass = Callable[[Context], None]
