"""The spellings of an attention mask."""

import math
from typing import Any, Literal, NamedTuple

from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.matmuls import rearranged
from meshfuse.graph.recognise.spellings import filling, functional, is_float, uncast
from meshfuse.graph.values import is_tensor, is_view, tensor

_SCALARS = {"tensor": 0, "scalar_tensor": 0, "new_tensor": 1}  # where each has its number


class Mask(NamedTuple):
    """A tensor that is true where a query sees a key, or where it does not, or that is added."""

    node: Node
    kind: Literal["keep", "drop", "add"]


def _number(value: Any, reader: Node, effects: Effects) -> float | None:
    """The number that `value` is, or that fills it."""
    if not isinstance(value, Node):
        return value if isinstance(value, int | float) else None
    if (call := call_named(value, *_SCALARS)) and not effects.is_overwritten(value):
        return _number(call.argument(_SCALARS[call.name]), reader, effects)
    return filling(value, reader, effects)


def as_masking(node: Node, effects: Effects) -> tuple[Any, Mask, float] | None:
    """`node` as one value with a number in some places: that value, the places and the number."""
    call = functional(node, effects, "masked_fill", "where")
    if call is None or not is_float(node):
        return None
    if call.name == "masked_fill":
        test, chosen, other = call.argument(1, "mask"), call.argument(2, "value"), call.first
    else:
        test, chosen = call.argument(0, "condition"), call.argument(1, "input", "self")
        if node.op == "call_method":
            test, chosen = call.argument(1, "condition"), call.first
        other = call.argument(2, "other")
    choices: list[tuple[Any, Any, Literal["keep", "drop"]]]
    choices = [(other, chosen, "drop"), (chosen, other, "keep")]
    for value, filler, kind in choices:
        number = _number(filler, node, effects)
        if number is not None and number < 0 and is_tensor(test):
            return value, Mask(test, kind), number
    return None


def as_flags(bias: Node, effects: Effects) -> tuple[Mask, list[Node]] | None:
    """The Boolean mask from which the graph makes a bias of 0 and -inf, and the calls that lead
    from there to `bias`: first the one that makes it, then any views and casts."""
    if masking := as_masking(bias, effects):
        value, mask, number = masking
        is_binary = number == -math.inf and _number(value, bias, effects) == 0
        return (mask, [bias]) if is_binary else None
    if source := uncast(bias, effects) or rearranged(bias, effects):
        found = as_flags(source, effects)
        return found and (found[0], [*found[1], bias])
    return None


def origin(mask: Node, effects: Effects) -> Node:
    """What `mask` is a view or a cast of, or the Boolean mask that it is made from."""
    if flags := as_flags(mask, effects):
        return origin(flags[0].node, effects)
    sources = [node for node in mask.all_input_nodes if is_tensor(node)]
    is_same = sources and (uncast(mask, effects) or is_view(mask))
    is_same = is_same and tensor(sources[0]).is_floating_point() == tensor(mask).is_floating_point()
    return origin(sources[0], effects) if is_same and not effects.is_overwritten(mask) else mask
