"""Two leaves can get the same memory as their `.grad`.

    linear(x + y, w)        with batch axes, backward returns two views of one tensor

Autograd makes a dense gradient that nothing else refers to a leaf's `.grad`, without a copy. It
counts references to the tensor and not to its memory, and Inductor makes a new tensor for each view
that it returns. Two leaves would share a `.grad`, and accumulating or clipping would hit it twice.
So equal views become one tensor, and a view that overlaps another in any other way is copied.
A wrapper such as `DTensor` is made anew for each gradient, so with those, equal ones are copied.
Near miss: the pieces of a concatenation's gradient, which lie side by side.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from meshfuse.graph.traced import emit, memory, replay, viewed
from meshfuse.graph.values import is_tensor, tensor
from meshfuse.internals import known_true, remove_no_ops, size_hints, storage_keys
from meshfuse.ops.views import one_tensor
from meshfuse.passes.context import TracedContext


def _is_gradient(node: Any) -> bool:
    """Whether this output is a gradient.

    The offsets of a jagged tensor are returned too. PyTorch knows them by identity, so they must
    not be replaced.
    """
    if not (is_tensor(node) and is_tensor(viewed(node))):
        return False
    return tensor(node).is_floating_point() or tensor(node).is_complex()


def _is_dense(value: Tensor) -> bool:
    """Whether its elements fill a stretch of memory. Autograd copies any other gradient."""
    filled = 1
    for stride, size in sorted(zip(*map(size_hints, (value.stride(), value.shape)), strict=True)):
        if size > 1:
            if stride != filled:
                return False
            filled *= size
    return not known_true(value.numel() == 0)


def _is_same(a: Tensor, b: Tensor) -> bool:
    kinds = [(storage_keys(t), t.dtype, t.ndim, t.is_conj(), t.is_neg()) for t in (a, b)]
    if kinds[0] != kinds[1]:
        return False
    layouts = ((t.storage_offset(), *t.shape, *t.stride()) for t in (a, b))
    return all(known_true(mine == theirs) for mine, theirs in zip(*layouts, strict=True))


def _start(value: Tensor) -> Any:
    return value.storage_offset() * value.itemsize


def _ends_before(a: Tensor, b: Tensor) -> bool:
    return known_true(_start(a) + a.numel() * a.itemsize <= _start(b))


def _separate(
    gradients: list[Any], values: dict[int, Tensor], output: Node, has_wrappers: bool
) -> None:
    """Edit `gradients` at the positions of `values`, which are all those in one memory."""
    equals: list[list[int]] = []  # each group lies after the one before
    for at in sorted(values, key=lambda at: size_hints([_start(values[at])])):
        value, last = values[at], values[equals[-1][0]] if equals else None
        may_be_held = has_wrappers and viewed(gradients[at]).op == "placeholder"
        if not may_be_held and (last is None or _ends_before(last, value)):
            equals.append([at])
        elif last is not None and not has_wrappers and _is_same(last, value):
            equals[-1].append(at)
        else:
            gradients[at] = emit(output, torch.ops.aten.clone.default, gradients[at])
    for group in equals:
        view = gradients[group[0]]
        if _is_same(values[group[0]], tensor(whole := viewed(view))):
            view = whole  # also if it is alone: the caller may still hold an incoming gradient
        elif len(group) > 1:
            view = emit(output, one_tensor, view)
        for at in group:
            gradients[at] = view


def separate_gradients(context: TracedContext) -> None:
    if context.kind != "backward":
        return
    module = context.module
    remove_no_ops(module)  # which would pass for memory of their own
    output: Any = module.graph.output_node()
    gradients = list(output.args[0])
    sharing: dict[object, dict[int, Tensor]] = defaultdict(dict)
    known: dict[Node, Any] = {}
    for at, node in enumerate(gradients):
        if _is_gradient(node) and _is_dense(value := replay(node, known)):
            sharing[memory(node)][at] = value
    for values in sharing.values():
        _separate(gradients, values, output, context.has_wrappers)
    for old, new in zip(output.args[0], gradients, strict=True):
        if new is not old:
            context.note(old, "keeps a gradient from sharing its elements with another")
    output.args = (tuple(gradients),)
