"""A tensor with the negative bit, such as `z.conj().imag`, stores the opposite of its values.

Inductor's code reads what is stored, so no such tensor may reach it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from meshfuse import torch_internals
from meshfuse.graph.values import example, fixed_size, is_tensor, tensor, tensors_in


def reader_of_negated_input(module: GraphModule) -> Node | None:
    """Dynamo guards the bit, so the answer holds for every call of the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        if node.users and any(part.is_neg() for part in tensors_in(example(node))):
            reader: Node = next(iter(node.users))
            return reader
    return None


def _resolved(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else each.resolve_neg() for each in gradients)


def _is_trained_number(result: Any) -> bool:
    if not is_tensor(result) or not tensor(result).requires_grad:
        return False
    return all(fixed_size(size) == 1 for size in tensor(result).shape)


def resolve_gradients(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, for gradients with the bit: no guard tells if backward will get one.

    Those of several elements have gaps between them, so AOTAutograd's own copy resolves them.
    """
    results = torch_internals.tree_leaves(module.graph.output_node().args)
    numbers = [at for at, result in enumerate(results) if _is_trained_number(result)]
    # Backward may be called from a compiled function. A decorator would load Dynamo on import.
    hook = torch_internals.never_compiled_alone(_resolved)

    def call(*given: Any) -> Any:
        outputs = compiled(*given)
        for at in numbers:
            if (backward := outputs[at].grad_fn) is not None:
                backward.register_prehook(hook)
        return outputs

    vars(call)["serialize"] = getattr(compiled, "serialize", None)  # for `aot_compile`
    return call if numbers else compiled
