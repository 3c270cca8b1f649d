"""One name for a call, however it was written.

`x.relu_()`, `torch.relu_(x)`, `F.relu(x, inplace=True)` and `aten.relu_.default(x)` are all the
in-place "relu".
"""

import functools
import inspect
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.values import example

_OPERATORS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
}
_OPERATORS |= {"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor"}
_METHODS = {"__and__": "bitwise_and", "__or__": "bitwise_or", "__invert__": "bitwise_not"}
_AUGMENTED = frozenset(
    f"i{name}" for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
)
# Functions written in Python may do more than the operator of the same name, so each is listed.
_PYTHON_FUNCTIONS = frozenset(
    [getattr(F, name) for name in "relu silu elu leaky_relu mish sigmoid tanh softmax".split()]
    + [getattr(F, name) for name in "relu6 selu celu hardtanh hardswish hardsigmoid".split()]
    + [F.log_softmax, F.layer_norm, F.rms_norm, F.group_norm, F.dropout, F.pad]
    + [F.embedding, F.embedding_bag, F.normalize, F.glu, F.softsign, F.tanhshrink]
    + [torch.einsum, torch.split, torch.norm]
)


class Call(NamedTuple):
    node: Node
    name: str
    in_place: bool  # writes to its first argument and returns it

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.node.args):
            return self.node.args[position]
        return next((self.node.kwargs[name] for name in names if name in self.node.kwargs), default)

    @property
    def first(self) -> Any:
        return self.argument(0, "input", "self", "tensors")


def target_name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


@functools.cache
def _inplace_position(function: Any) -> int | None:
    parameters = list(inspect.signature(function).parameters)
    return parameters.index("inplace") if "inplace" in parameters else None


def _function_name(target: Any) -> str | None:
    if inspect.isbuiltin(target):
        package = (target.__module__ or "").partition(".")[0]
        return target.__name__ if package == "torch" or target is getattr else None
    if inspect.isfunction(target):
        return target.__name__ if target in _PYTHON_FUNCTIONS else None
    registered = internals.operator_name(target)
    return registered[1] if registered and registered[0] == "aten" else None


def as_call(node: Any) -> Call | None:
    """The call that `node` makes, if it is to PyTorch or to one of Python's operators."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    target = node.target
    name: str | None = target_name(node)
    if node.op == "call_function":
        assert name is not None
        if getattr(operator, name, None) is target:
            if name in _AUGMENTED:
                plain = _OPERATORS.get(name[1:], name[1:])
                return Call(node, plain, isinstance(example(node), torch.Tensor))
            return Call(node, _OPERATORS.get(name, name), False)
        name = _function_name(target)
    if name is None or node.kwargs.get("out") is not None:
        return None
    if name.endswith("_") and not name.endswith("__"):
        return Call(node, name[:-1], True)
    call = Call(node, _METHODS.get(name, name), False)
    if inspect.isfunction(target) and (position := _inplace_position(target)) is not None:
        return Call(node, name, bool(call.argument(position, "inplace")))
    return call


def call_named(node: Any, *names: str) -> Call | None:
    call = as_call(node)
    return call if call and call.name in names else None
