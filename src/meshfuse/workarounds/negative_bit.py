"""Inductor's code ignores the negative bit, which says that a tensor stores minus its values.

    torch.compile(lambda x: x + 1)(z.conj().imag)        gives z.imag + 1

So no such tensor may reach it. A graph with such an input runs eagerly, and such a gradient is
resolved before backward reads it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from meshfuse import internals
from meshfuse.graph.values import example, is_one, tensors_in


def reader_of_negated_input(module: GraphModule) -> Node | None:
    """A call that reads an input with the bit. Dynamo guards the bit, so later calls agree."""
    for node in module.graph.find_nodes(op="placeholder"):
        if node.users and any(part.is_neg() for part in tensors_in(example(node))):
            reader: Node = next(iter(node.users))
            return reader
    return None


def as_eager_code(module: GraphModule) -> Callable[..., Any]:
    """Run the graph without AOTAutograd, which loses the bit if aliased inputs are written to.

    Dynamo's checkpoints need AOTAutograd to repeat their random draws, so they become eager ones.
    """
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if internals.is_checkpoint(node.target):
                    node.target, node.kwargs = checkpoint, {"use_reentrant": False}
            part.recompile()
    return module.forward


def _resolved(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else each.resolve_neg() for each in gradients)


def _is_exposed(node: Any) -> bool:
    """Whether its gradient may reach backward with the bit.

    AOTAutograd copies a gradient to its tensor's strides, which resolves it, unless it has them
    already. Imaginary parts are never next to each other, so a tensor with such an axis is safe.
    """
    value: Any = example(node) if isinstance(node, Node) else None
    if not internals.is_plain_fake(value) or not value.requires_grad:
        return False
    if node.op == "placeholder" and value.is_leaf:
        return False
    axes = zip(value.shape, value.stride(), strict=True)
    return not any(is_one(step) and internals.known_true(size > 1) for size, step in axes)


def resolve_gradients(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `compiled` so that its backward gets gradients without the bit.

    Always wrap if a gradient could have it: Dynamo does not guard on gradients.
    """
    results, inputs = (
        [at for at, node in enumerate(nodes) if _is_exposed(node)]
        for nodes in (
            internals.tree_leaves(module.graph.output_node().args),
            module.graph.find_nodes(op="placeholder"),  # one that is written to is a result too
        )
    )
    # Backward may be called from a compiled function. A decorator would load Dynamo on import.
    hook = internals.never_compiled_alone(_resolved)

    def call(*given: Any) -> Any:
        outputs = compiled(*given)
        for exposed in (*(outputs[at] for at in results), *(given[at] for at in inputs)):
            if (backward := exposed.grad_fn) is not None and __name__ not in backward.metadata:
                backward.metadata[__name__] = True  # an input's node may outlive many calls
                backward.register_prehook(hook)
        return outputs

    internals.store_as(call, compiled)
    return call if results or inputs else compiled
