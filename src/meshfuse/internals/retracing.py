"""Tracing a captured graph again, down to the ATen operators of its gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import traceback
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from meshfuse.internals.dispatch import DispatchMode

_PLACE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class TracedCall(NamedTuple):
    """What autograd saw of one operator, which the traced graph does not say."""

    grad_enabled: bool
    result: Any
    source_history: Any  # for a `detach`, the `history` that its argument had then


def place_in(meta: dict[str, Any]) -> dict[str, Any]:
    """What a node's `meta` says of where its call was made."""
    return {key: meta[key] for key in _PLACE if key in meta}


def history(tensor: Tensor) -> tuple[Any, int] | None:
    """The result of autograd's node that `tensor` is, if any."""
    try:
        return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else None
    except RuntimeError:  # a view from `no_grad` whose base was written, which autograd refuses
        return None


def is_python_function(backward: Any) -> bool:
    """Whether this node of autograd's is that of an `autograd.Function`."""
    return isinstance(backward, torch.autograd.function.BackwardCFunction)


class _Watcher(DispatchMode):
    """Notes a `TracedCall` for each node that `make_fx` adds, and gives it the user's line."""

    def __init__(self, calls: dict[fx.Node, TracedCall]) -> None:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        super().__init__()
        self._graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        self._calls = calls
        self._places: dict[int, dict[str, Any]] = {}  # by the number of autograd's node

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        place, backward = place_in(traceback.get_current_meta()), torch._C._current_autograd_node()
        if backward is not None:  # a derivative gets the line of the call that it derives
            place = self._places.get(backward._sequence_nr(), place)
        self._places.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        source = history(args[0]) if operator is torch.ops.aten.detach.default else None
        node = self._graph._root.prev
        result = operator(*args, **(kwargs or {}))
        while (node := node.next).op != "root":
            node.meta.update(place)
            own = result if node.target is operator else None
            self._calls[node] = TracedCall(torch.is_grad_enabled(), own, source)
        return result


def is_retracing() -> bool:
    """Whether `trace_to_aten` is at work, which cannot keep an `autograd.Function`."""
    return any(isinstance(mode, _Watcher) for mode in _get_current_dispatch_mode_stack())


@contextmanager
def on_examples(near: Any) -> Iterator[None]:
    """Run graphs in the fake mode of the tensor `near`, and undo their switches of mode."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_hooks

    with (
        near.fake_mode,
        enable_python_dispatcher(),
        without_hooks(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        torch.autograd.set_multithreading_enabled(False),  # or a GPU's thread runs backward
    ):
        yield


class _Computed(torch.autograd.Function):
    """The same memory as a tensor that is no leaf and no view, and so may be written."""

    @staticmethod
    def forward(_context: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(_context: Any, *gradients: Any) -> Any:
        return gradients


def without_history(example: Any) -> Any:
    """An input's example anew, in the same memory. Dynamo's own has been through a backward."""
    if not isinstance(example, Tensor) or getattr(example, "item_memo", None) is not None:
        return example  # or it stands for a float, and only this very example knows its symbol
    leaf = example.detach().requires_grad_(example.requires_grad)
    with torch.enable_grad():
        return leaf if example.is_leaf else _Computed.apply(leaf)


def trace_to_aten(
    run: Callable[..., Any], examples: Sequence[Any]
) -> tuple[fx.GraphModule, dict[fx.Node, TracedCall]]:
    """The operators that `run(*examples)` calls. Call this inside `on_examples`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    calls: dict[fx.Node, TracedCall] = {}

    def watched(*given: Any) -> Any:
        with _Watcher(calls):
            return run(*given)

    with traceback.preserve_node_meta():
        return make_fx(watched)(*examples), calls


def add_grad_switch(graph: fx.Graph, enabled: bool) -> fx.Node:
    return graph.call_function(torch._C._set_grad_enabled, (enabled,))


def switch_autocast_off(graph: fx.Graph, device_type: str) -> None:
    """From the graph's first call to its last."""
    from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

    with graph.inserting_after(max(graph.find_nodes(op="placeholder"))):
        entry = graph.call_function(_enter_autocast, (device_type, None, False, None))
    with graph.inserting_before(graph.output_node()):
        graph.call_function(_exit_autocast, (entry,))
