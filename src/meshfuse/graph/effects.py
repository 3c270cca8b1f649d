"""What each node does besides returning a value: writes, random draws and mode switches.

Purity is opt-in. A call that is not known to be pure is never merged, moved or erased, and one that
is not known at all is taken to write to every tensor it is given. Aliases are read from the
examples' storages; any two inputs of a graph may also alias, since Dynamo does not guard on that.

A write is *private* when its target is a new tensor that nothing else reads, as in
`zeros(...).index_add_(...)`. No one can tell it from the out-of-place form.
"""

import functools
import inspect
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.calls import Call, as_call, call_named, target_name
from meshfuse.graph.transforms import is_bookkeeping, transformed_calls
from meshfuse.graph.values import (
    STALE_EXAMPLE,
    example,
    guarded_number,
    storages,
    tensors_in,
    traced_number,
)
from meshfuse.internals import is_checkpoint

_ANY_INPUT = -1  # stands for the storages of all graph inputs
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
# Functions, tensor methods and attributes with no operator of the same name. The last two read the
# cached offsets of PyTorch Geometric's `EdgeIndex`.
_PURE = frozenset(
    """
    getitem getattr tensor size float double half bfloat16 long int bool type cpu normalize
    get_csr get_csc softsign tanhshrink
    """.split()
)
_CHECKS = re.compile(r"_check|_assert|sym_constrain_range|_log_api_usage")
# These update running statistics without saying so in their schemas.
_HIDDEN_WRITES = re.compile(r"batch_norm|instance_norm|fake_quant")
# Written in Python, so they have no schema to say that they only read.
_READ_ONLY = frozenset(
    getattr(F, name)
    for name in """
        binary_cross_entropy binary_cross_entropy_with_logits cross_entropy huber_loss kl_div
        l1_loss mse_loss nll_loss smooth_l1_loss interpolate max_pool1d max_pool2d max_pool3d
        multi_head_attention_forward
    """.split()
)
# After these, the examples no longer tell how tensors alias or what their gradients are.
_BEYOND_ANALYSIS = {
    re.compile(r"^(set_|resize_|resize_as_|_set_data|swap_tensors)$"): "swaps a tensor's memory",
    re.compile(r"^(register_hook|retain_grad)$"): "hooks the gradient of a tensor",
}
_GRADIENTS = {re.compile(r"^(grad|backward)$"): "takes a gradient inside the graph"}


class Kind(Enum):
    PURE = auto()
    KEPT = auto()  # writes to no tensor, but must run as it stands: a random draw, a check
    WRITES_FIRST = auto()
    WRITES_ANY = auto()


@functools.cache
def _operator_kind(namespace: str, name: str) -> Kind:
    overloads = internals.overloads(namespace, name)
    writes = any(map(internals.writes_a_tensor, overloads))
    if not overloads or writes or _HIDDEN_WRITES.search(name):
        return Kind.WRITES_ANY
    random = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    if random or "empty" in name or namespace not in ("aten", "meshfuse"):
        return Kind.KEPT
    return Kind.PURE


@functools.cache
def reshapes_in_place(name: str) -> bool:
    overloads = internals.overloads("aten", f"{name}_")
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def subgraphs(node: Node) -> Iterator[GraphModule]:
    """The bodies that a higher-order call runs."""
    owner = node.graph.owning_module
    for source in node.all_input_nodes:
        if source.op == "get_attr" and owner is not None:
            body = getattr(owner, str(source.target), None)
            if isinstance(body, GraphModule):
                yield body


def why_beyond_analysis(
    module: GraphModule, *, gradients_are_safe: bool = False
) -> tuple[Node, str] | None:
    """The first call, if any, that makes it unsafe to rewrite anything in `module`."""
    obstacles = _BEYOND_ANALYSIS if gradients_are_safe else _BEYOND_ANALYSIS | _GRADIENTS
    for node in module.graph.nodes:
        if node.op in ("call_function", "call_method"):
            for pattern, reason in obstacles.items():
                if pattern.search(target_name(node).partition(".")[0]):
                    return node, reason
    return None


def _has_hidden_write(call: Call) -> bool:
    """With a largest norm, an embedding rescales its table in place."""
    if call.node.target in (F.embedding, F.embedding_bag):
        return call.argument(3, "max_norm") is not None
    return call.node.target is F.normalize and call.argument(4, "out") is not None


def is_uninitialised(node: Node) -> bool:
    return call_named(node, "empty", "new_empty", "empty_like") is not None


def _is_certain_attention(call: Call) -> bool:
    """The operator counts as random, but only its dropout is."""
    is_attention = call.name == "scaled_dot_product_attention"
    return is_attention and guarded_number(call.argument(4, "dropout_p", default=0)) == 0


def draws_at_random(node: Node) -> bool:
    """Whether a second run of this call may give another result, by its name and its settings."""
    if node.op not in ("call_function", "call_method"):
        return False
    name = target_name(node).partition(".")[0].removesuffix("_")
    call = Call(node, name, False)
    if "dropout" in name:
        is_training = call.argument(2, "training", "train", default=True)
        return is_training is not False and traced_number(call.argument(1, "p", default=0.5)) != 0
    if name == "scaled_dot_product_attention":
        return traced_number(call.argument(4, "dropout_p", default=0)) != 0
    if name == "multi_head_attention_forward":
        is_training = call.argument(13, "training", default=True)
        return is_training is not False and traced_number(call.argument(10, "dropout_p")) != 0
    if name == "rrelu":
        return call.argument(3, "training", default=False) is not False
    namespace = (internals.operator_name(node.target) or ["aten"])[0]
    overloads = (*internals.overloads(namespace, name), *internals.overloads(namespace, f"{name}_"))
    is_seeded = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return is_seeded or name == "gumbel_softmax" or name.startswith("fractional_max_pool")


def _kind(node: Node, call: Call | None) -> Kind:
    if _CHECKS.match(target_name(node)) or node.target in _READ_ONLY:
        return Kind.KEPT
    if call and _has_hidden_write(call):
        return Kind.WRITES_ANY
    if node.target is torch.Size:  # a slice of a symbolic shape
        return Kind.PURE
    if call and (call.in_place or call.name == "setitem"):
        return Kind.WRITES_FIRST if isinstance(call.first, Node) else Kind.WRITES_ANY
    if internals.is_higher_order(node.target):
        bodies = [Effects(body) for body in subgraphs(node)]
        harmless = bodies and not any(body.writes_to_inputs for body in bodies)
        return Kind.KEPT if harmless else Kind.WRITES_ANY
    has_tensors = any(any(True for _ in tensors_in(example(n))) for n in node.all_input_nodes)
    if isinstance(example(node), _NUMBERS) and not has_tensors:
        arithmetic = (
            call or target_name(node).startswith("sym_") or inspect.getmodule(node.target) is math
        )
        return Kind.PURE if arithmetic else Kind.KEPT
    if call:
        kind = (
            Kind.PURE
            if call.name in _PURE or _is_certain_attention(call)
            else _operator_kind("aten", call.name)
        )
    elif (registered := internals.operator_name(node.target)) and "out" not in node.kwargs:
        kind = _operator_kind(*registered)
    else:
        return Kind.WRITES_ANY
    if kind is Kind.PURE and (example(node) is None or node.meta.get("unbacked_bindings")):
        return Kind.KEPT
    return kind


class Effects:
    """The effects in one graph. Stays true while rules replace pure nodes with pure nodes."""

    def __init__(self, module: GraphModule, grad_enabled: bool | None = None) -> None:
        """`grad_enabled` is the gradient mode in which the graph starts, where that is known."""
        nodes = list(module.graph.nodes)
        self.transformed = transformed_calls(module.graph)
        self._removable: set[Node] = set()
        self._private: set[Node] = set()
        self._modes: dict[Node, Hashable] = {}
        self._writes: dict[int, list[Node]] = defaultdict(list)
        self._overwritten: set[int] = set()
        self._inputs = {
            key
            for node in nodes
            if node.op in ("placeholder", "get_attr")
            for key in storages(node)
        }
        self._outputs = {key for node in nodes[-1].all_input_nodes for key in storages(node)}
        self._region: Any = None  # the last switch, other than of gradients, that is in force
        self._grad_enabled: Any = grad_enabled
        reshaped: set[int] = set()
        for node in nodes:
            if node.op.startswith("call"):
                call = as_call(node)
                self._visit(node, call)
                if call and call.in_place and reshapes_in_place(call.name):
                    reshaped |= storages(node)
        if reshaped:
            for node in nodes:
                if storages(node) & reshaped:
                    node.meta[STALE_EXAMPLE] = True

    def _visit(self, node: Node, call: Call | None) -> None:
        # "custom" holds Dynamo's annotations, such as the CUDA stream.
        annotations, transform = repr(node.meta.get("custom")), self.transformed.get(node)
        self._modes[node] = (self._region, self._grad_enabled, annotations, transform)
        if is_bookkeeping(node):
            return
        kind = _kind(node, call)
        if kind is Kind.PURE:
            if transform is None:
                self._removable.add(node)
        elif kind is Kind.WRITES_FIRST:
            assert call is not None
            self._overwritten |= storages(call.first)
            if self._is_private(call):
                self._private.add(node)
                if _operator_kind("aten", call.name) is Kind.PURE:
                    self._removable.add(node)
            else:
                self._record_write(node, call.first)
        else:
            if kind is Kind.WRITES_ANY:
                for source in node.all_input_nodes:
                    self._overwritten |= storages(source)
                    self._record_write(node, source)
            elif internals.is_higher_order(node.target) and not is_checkpoint(node.target):
                # `cond`, `scan` and their kin refuse operands that alias: none may be merged.
                self._overwritten.update(*map(storages, node.all_input_nodes))
            if not storages(node) and not isinstance(example(node), _NUMBERS):
                self._switch_mode(node)

    def _switch_mode(self, node: Node) -> None:
        """A call that returns nothing and is not a mere check is there to change some state."""
        switch = internals.mode_switch(node.target)
        if switch == "grad":
            self._grad_enabled = node.args[0]
        elif switch == "exit" and node.args[0] is self._region:
            self._region = self._modes[self._region][0]  # type: ignore[index]
        elif not _CHECKS.match(target_name(node)):
            self._region = node

    def _is_private(self, write: Call) -> bool:
        target = write.first
        if not write.in_place or reshapes_in_place(write.name) or len(target.users) > 1:
            return False
        if target not in self._modes or not self.same_mode(target, write.node):
            return False
        own = storages(target)
        is_new = (target in self._removable or is_uninitialised(target)) and not any(
            own & storages(source) for source in target.all_input_nodes
        )
        # One element of a returned tuple could share its memory with another, so none is new.
        return bool(own) and (is_new or target in self._private)

    def _aliases(self, node: Node) -> set[int]:
        keys = storages(node)
        return keys | {_ANY_INPUT} if keys & self._inputs else keys

    def _record_write(self, writer: Node, target: Node) -> None:
        for key in self._aliases(target):
            self._writes[key].append(writer)

    def add_pure(self, node: Node, beside: Node) -> None:
        """Record that `node` is new and pure, and runs in the same mode as `beside`."""
        self._removable.add(node)
        self._modes[node] = self._modes[beside]

    def forget(self, node: Node) -> None:
        """Record that `node` is erased, so that no spelling matches it any more."""
        self._removable.discard(node)

    def forget_write(self, writer: Node, target: Node) -> None:
        """Record that `writer`, which wrote to `target` alone, is erased."""
        for key in self._aliases(target):
            self._writes[key].remove(writer)
            if not self._writes[key]:
                del self._writes[key]

    @property
    def has_writes(self) -> bool:
        """Whether the graph writes to any tensor, not counting private writes."""
        return bool(self._writes)

    @property
    def writes_to_inputs(self) -> bool:
        return _ANY_INPUT in self._writes

    def is_removable(self, node: Node) -> bool:
        """Whether `node` does nothing but compute its value."""
        return node in self._removable

    def is_overwritten(self, node: Node) -> bool:
        """Whether anything in the graph, even privately, may write to the memory of `node`."""
        return bool(self._overwritten and storages(node) & self._overwritten)

    def never_written(self, *nodes: Node) -> bool:
        """Whether these keep their values for the whole graph, even if its inputs alias."""
        return not self.writes_to_inputs and not any(map(self.is_overwritten, nodes))

    def escapes(self, node: Node) -> bool:
        """Whether the caller gets the memory of `node` from the graph, and may write to it."""
        return bool(storages(node) & self._outputs - self._inputs) or any(
            user.op == "output" for user in node.users
        )

    def is_callers(self, node: Node) -> bool:
        """Whether the caller holds the memory of `node` after the graph: an input or an output."""
        return bool(storages(node) & self._inputs or storages(node) & self._outputs)

    def same_mode(self, a: Node, b: Node) -> bool:
        return self._modes[a] == self._modes[b]

    def mode(self, node: Node) -> Hashable:
        return self._modes[node]

    def write_between(self, value: Node, after: Node, before: Node | None = None) -> Node | None:
        """A node that may change `value` between two others (by default, until the graph ends)."""
        for key in self._aliases(value) if self._writes else ():
            for writer in self._writes.get(key, ()):
                if after < writer and (before is None or writer < before):
                    return writer
        return None
