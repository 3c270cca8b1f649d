"""What a rule works with, and the checks that the rules share."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from meshfuse.graph.decisions import Decline, Record
from meshfuse.graph.editor import Editor
from meshfuse.graph.values import elements, is_row_major, tensor
from meshfuse.kernels.limits import MAX_ROWS, why_no_kernels

# Below this the library's kernels are as fast as ours, and launches are most of the time.
MIN_BYTES = 8 << 20
# Projections and index plans add launches, so the GPU needs more to do while the host makes them;
# more still where the plan is all that is gained. In a CUDA graph the host makes none.
MIN_BYTES_WITH_PLAN = 32 << 20
MIN_BYTES_FOR_PLAN_ALONE = 128 << 20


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


def require_regular(*results: Node) -> None:
    """Decline unless the results have known sizes and the layout that new tensors have."""
    for node in results:
        if elements(tensor(node).shape) is None:
            raise Decline("a size depends on the data")
        if not is_row_major(tensor(node)):
            raise Decline("the result is not contiguous, and its strides have to stay")


def require_kernels(*operands: Node) -> None:
    """Decline unless the kernels can take these tensors."""
    for node in operands:
        value = tensor(node)
        if reason := why_no_kernels(value.device, value.dtype):
            raise Decline(reason)
        if (rows := elements(value.shape[:-1])) is None or elements(value.shape) is None:
            raise Decline("a size depends on the data")
        if rows > MAX_ROWS:
            raise Decline(f"{rows:,} rows are more than the kernels' {MAX_ROWS:,}")
        if elements(value.shape[-1:]) == 0:
            raise Decline("the rows are empty")
