"""What is known of a node's value while compiling: its example, sizes and memory."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from meshfuse import internals

Size = int | torch.SymInt

# Set on nodes whose tensor later changes shape in place, which also changes their example.
STALE_EXAMPLE = "meshfuse_stale_example"
# Set on the calls of a graph whose gradients have been written out.
RETRACED = "meshfuse_retraced"


def example(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def is_tensor(value: Any) -> bool:
    """Whether `value` is a node for a plain, dense tensor whose example can be trusted."""
    return (
        isinstance(value, Node)
        and internals.is_plain_fake(example(value))
        and STALE_EXAMPLE not in value.meta
    )


def tensor(node: Node) -> Tensor:
    """The example of a node that passed `is_tensor`."""
    value: Tensor = example(node)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def has_backward(graph: Graph) -> bool:
    results = (example(node) for node in graph.nodes if node.op.startswith("call"))
    return any(part.requires_grad for result in results for part in tensors_in(result))


def is_integer(node: Node) -> bool:
    """Whether its value holds no floating-point tensor."""
    return not any(part.is_floating_point() for part in tensors_in(example(node)))


def storages(node: Node) -> set[int]:
    return storages_in(example(node))


def storages_in(value: Any) -> set[int]:
    if isinstance(value, Tensor):
        return internals.storage_keys(value)
    return {key for part in tensors_in(value) for key in internals.storage_keys(part)}


def is_view(node: Node) -> bool:
    own = storages(node)
    if node.target is operator.getitem and isinstance(whole := node.args[0], Node):
        items, position = example(whole), node.args[1]
        if isinstance(items, tuple | list) and isinstance(position, int):  # of perhaps thousands
            return bool(own & storages_in(items[position]))
    return any(own & storages(source) for source in node.all_input_nodes)


def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal. If they are equal only in this call, a guard keeps them so."""
    if internals.known_true(a == b):
        return True
    hint = internals.size_hint(a)
    return hint is not None and hint == internals.size_hint(b) and bool(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def fixed_size(size: Size) -> int | None:
    """The size, if it is the same in every call."""
    hint = internals.size_hint(size)
    return hint if hint is not None and internals.known_true(size == hint) else None


def traced_number(value: Any) -> float | None:
    """A number, or what a float that `dynamic=True` made a variable was in the traced call."""
    number = example(value) if isinstance(value, Node) else value
    if isinstance(number, torch.SymFloat):
        return internals.size_hint(number)  # type: ignore[arg-type]
    return number if isinstance(number, int | float) else None


def guarded_number(value: Any) -> float:
    """The same, but the graph then holds only for calls with that number."""
    return float(example(value) if isinstance(value, Node) else value)


def is_one(size: Size) -> bool:
    return internals.known_true(size == 1)


def elements(shape: Sequence[Size]) -> int | None:
    """The number of elements in the call that was traced; None if it depends on data."""
    hints = [internals.size_hint(size) for size in shape]
    return None if None in hints else math.prod(hint or 0 for hint in hints)


def is_row_major(value: Tensor) -> bool:
    """Whether the strides are those of a new tensor, without a guard."""
    expected: Size = 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        hint = internals.size_hint
        if not is_one(size) and hint(stride) != hint(expected) and hint(size) != 0:
            return False
        expected = expected * (1 if hint(size) == 0 else size)
    return True


def row_width(node: Node) -> int:
    """The length of its last axis, or 0 if that depends on the data."""
    return elements(tensor(node).shape[-1:]) or 0
