"""The arguments of a call to a registered operator, by the names in the operator's schema."""

from typing import Any

from torch.fx import Node

from meshfuse import internals


def arguments_of(call: Node) -> dict[str, Any]:
    """The arguments that the call gives. Those that it leaves at their defaults are absent."""
    names = internals.argument_names(call.target)
    return {**dict(zip(names, call.args, strict=False)), **call.kwargs}


def argument(call: Node, name: str) -> Any:
    return arguments_of(call)[name]


def set_argument(call: Node, name: str, value: Any) -> None:
    """For an argument that the call gives by position, as all calls of our operators do."""
    call.update_arg(internals.argument_names(call.target).index(name), value)


def item_position(item: Node) -> Any:
    """Which result a `getitem` takes from a call that has several."""
    _, position = item.args
    return position
