"""A tensor with the negative bit, such as `z.conj().imag`, stores the opposite of its values.

Inductor's code reads what is stored, so no such tensor may reach it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from meshfuse import internals
from meshfuse.graph.values import example, is_one, tensors_in


def reader_of_negated_input(module: GraphModule) -> Node | None:
    """Dynamo guards the bit, so the answer holds for every call of the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        if node.users and any(part.is_neg() for part in tensors_in(example(node))):
            reader: Node = next(iter(node.users))
            return reader
    return None


def as_eager_code(module: GraphModule) -> Callable[..., Any]:
    """Without AOTAutograd, which loses the bit where inputs share memory and one is written to.

    Dynamo's checkpoints rely on it to draw the same random numbers again, so they are replaced.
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
    """`compiled`, for gradients with the bit: no guard tells if backward will get one."""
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
