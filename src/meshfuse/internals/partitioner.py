"""AOTAutograd's partitioner, which cuts the joint graph into a forward and a backward graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from meshfuse.internals.patching import replaced


class Joint(NamedTuple):
    graph: fx.Graph
    forward: set[fx.Node]  # the calls that forward's results need
    tangents: set[fx.Node]  # the gradients of those results, and all that depends on them
    saved: list[fx.Node]  # what backward is given when there is no budget


@contextmanager
def choosing_saved_values(choose: Callable[[Joint, float], list[fx.Node]]) -> Iterator[None]:
    """Have `choose` say what is saved for backward when `activation_memory_budget` is below 1."""
    from torch._functorch import partitioners

    original = partitioners.choose_saved_values_set

    def chosen(joint: fx.Graph, facts: Any, memory_budget: float = 1) -> Any:
        if not 0 <= memory_budget < 1:
            return original(joint, facts, memory_budget)
        parts = set(facts.required_fw_nodes), set(facts.tangents_closure)
        return choose(Joint(joint, *parts, original(joint, facts, 1)), memory_budget)

    with replaced(partitioners, "choose_saved_values_set", chosen):
        yield


@contextmanager
def memory_budget(share: float) -> Iterator[None]:
    from torch._functorch import config

    with config.patch(activation_memory_budget=share):
        yield


@contextmanager
def recomputing_distant_values() -> Iterator[None]:
    """Let backward compute cheap values again even if forward reads them far apart."""
    from torch._functorch import config

    with config.patch(ban_recompute_used_far_apart=False, ban_recompute_long_fusible_chains=False):
        yield


def must_be_saved(node: fx.Node) -> bool:
    """As a collective's result must, and what a selective checkpoint's policy names."""
    return node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE


def fusible_calls(graph: fx.Graph) -> set[fx.Node]:
    """The pointwise calls, reductions and views, which Inductor can compute inside one kernel."""
    from torch._functorch.partitioners import get_default_op_list

    return set(filter(get_default_op_list().is_fusible, graph.nodes))
