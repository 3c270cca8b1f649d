"""Recording a function's array operations as an FX graph.

A *value* is a tensor, or a node if it depends on the arguments of the function being traced. Work
on tensors alone runs at once, so the geometry that grudge memoises is real and stays out of the
graph. Values never change, so a call that repeats an earlier one gets the earlier result.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils.weak import WeakIdKeyDictionary

from meshfuse import internals
from meshfuse.graph.rowwise import frozen
from meshfuse.graph.values import tensor

Value = Tensor | Node

# Frames that only pass an operation on. A report names the first line outside them.
_PLUMBING = ("meshfuse.arraycontext", "arraycontext", "meshmode.dof_array", "numpy", "pytools")

_current: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class TracingError(TypeError):
    """A compiled function did something that a graph cannot hold."""


def example(value: Value) -> Tensor:
    """A tensor with the value's shape, dtype and device."""
    return tensor(value) if isinstance(value, Node) else value


def _caller() -> str | None:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        code, module = frame.f_code, frame.f_globals.get("__name__") or "arraycontext"
        if not module.startswith(_PLUMBING) and not code.co_filename.startswith("<"):
            return f'  File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}\n'
        frame = frame.f_back
    return None


def _layout(node: Node) -> Hashable:
    value = tensor(node)
    return value.shape, value.stride(), value.dtype, value.device


class Trace:
    """A graph that is being built. Its inputs are the arguments, and then the `constants`."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.constants: dict[Node, Tensor] = {}
        self._fake_mode = internals.new_fake_mode()
        self._last_input: Node | None = None
        self._nodes: dict[Hashable, Node] = {}
        self._results: dict[Hashable, Tensor] = {}  # examples of the calls that give new tensors
        # Tensors that were computed alike share a name, which does not keep them alive.
        self._names = WeakIdKeyDictionary()
        self._named: dict[Hashable, object] = {}
        self._alive: WeakValueDictionary[object, Tensor] = WeakValueDictionary()
        self._by_content: dict[Hashable, list[Tensor]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def blank(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """A contiguous example."""
        return internals.fake_tensor(self._fake_mode, shape, like.dtype, like.device)

    def add_input(self, like: Tensor) -> Node:
        last = self._last_input
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            self._last_input = node = self.graph.placeholder("given")
        node.target = node.name  # which the graph has made unique
        node.meta["example_value"] = self.blank(like.shape, like)
        return node

    def add_call(self, target: Any, arguments: Any, result: Tensor | None = None) -> Node:
        """A new node, even if there is an equal one. `result` is its example, if that is known."""
        arguments = map_aggregate(arguments, self.as_node)
        kind = "call_method" if isinstance(target, str) else "call_function"
        if result is None:
            result = self._infer(target, arguments)
        node = self.graph.create_node(kind, target, arguments)
        node.meta.update(example_value=result, stack_trace=_caller())
        return node

    def as_node(self, value: Any) -> Any:
        """A tensor becomes an input of the graph."""
        if isinstance(value, Node) and value.graph is not self.graph:
            raise _escaped()
        if not isinstance(value, Tensor):
            return value
        if (node := self._nodes.get(name := self._name(value))) is None:
            node = self._nodes[name] = self.add_input(value)
            self.constants[node] = value
        return node

    def prune(self) -> None:
        """Erase what the output does not need, but for the arguments."""
        output, wait = self.graph.output_node(), internals.collective_operator("wait_tensor")
        for node in reversed(self.graph.nodes):
            if node.target is wait and not node.users:  # other ranks need the exchange all the same
                results: Any = output.args
                output.args = ((*results[0], node),)
            if node.users or (node.op in ("placeholder", "output") and node not in self.constants):
                continue
            if node in self.constants:
                del self._nodes[self._name(self.constants.pop(node))]
            self.graph.erase_node(node)
        self._last_input = max(self.graph.find_nodes(op="placeholder"), default=None)

    def shared(self, value: Tensor) -> Tensor:
        """The first tensor with these contents that was shown here."""
        bits = value.new_empty(value.numel()).copy_(value.flatten()).view(torch.uint8)
        checksum = int(bits.sum()), int(bits[: len(bits) // 2].sum())
        alike = self._by_content.setdefault((value.shape, value.dtype, checksum), [])
        if (earlier := next((other for other in alike if torch.equal(other, value)), None)) is None:
            alike.append(earlier := value)
        return earlier

    def _name(self, value: Tensor) -> object:
        return self._names.setdefault(value, object())

    def _infer(self, target: Any, arguments: Any) -> Tensor:
        """Fake tensors are slow, and most calls look like an earlier one."""
        key = target, frozen(arguments, _layout)
        if (known := self._results.get(key)) is not None:
            return self.blank(known.shape, known)
        examples = map_arg(arguments, tensor)
        with self._fake_mode:
            result: Tensor = run(target, examples)
        own = internals.storage_keys(result)
        sources = (each for each in internals.tree_leaves(examples) if torch.is_tensor(each))
        if result.is_contiguous() and all(own != internals.storage_keys(s) for s in sources):
            self._results[key] = result
        return result

    def call(self, target: Any, arguments: tuple[Any, ...]) -> Value:
        is_traced = False

        def identify(operand: Any) -> Any:
            nonlocal is_traced
            is_traced = is_traced or isinstance(operand, Node)
            return self._name(operand) if isinstance(operand, Tensor) else operand

        key = target, frozen(map_aggregate(arguments, identify))
        if is_traced:
            if key not in self._nodes:
                self._nodes[key] = self.add_call(target, arguments)
            return self._nodes[key]
        name = self._named.setdefault(key, object())
        if (result := self._alive.get(name)) is None:
            result = self._alive[name] = run(target, arguments)
            self._names.setdefault(result, name)
        return result


def _escaped() -> TracingError:
    return TracingError(
        "this array was computed inside a compiled function and has no data; return it from the "
        "function, in nothing but array containers, tuples, lists and plain dictionaries"
    )


def run(target: Any, arguments: Sequence[Any]) -> Any:
    if isinstance(target, str):
        return getattr(arguments[0], target)(*arguments[1:])
    return target(*arguments)


def current_trace() -> Trace | None:
    return _current.get()


def _has_nodes(arguments: Sequence[Any]) -> bool:
    return any(
        isinstance(each, Node) or (isinstance(each, list | tuple) and _has_nodes(each))
        for each in arguments
    )


def call(target: Callable[..., Any] | str, *arguments: Any) -> Value:
    """Run or record a pure PyTorch function, or with a name a method, that gives one tensor."""
    if trace := _current.get():
        return trace.call(target, arguments)
    if _has_nodes(arguments):
        raise _escaped()
    return run(target, arguments)


def concrete(value: Value, purpose: str) -> Tensor:
    """The data of a value, which a traced one does not have."""
    if isinstance(value, Tensor):
        return value
    if (trace := _current.get()) is None or value.graph is not trace.graph:
        raise _escaped()
    raise TracingError(
        f"{purpose} needs the data of an array that depends on a compiled function's arguments; "
        "use actx.np, such as actx.np.where for a branch, or move this out of the function"
    )
