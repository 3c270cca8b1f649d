"""Dynamo: backends, compiled functions, and the graphs that it captures."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import fx

from meshfuse.internals.operators import is_higher_order
from meshfuse.internals.shapes import size_hints


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo import register_backend as register

    register(backend, name=name)


def never_compiled_alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from compiling `function` as a frame of its own.

    Unlike with `torch.compiler.disable`, a compiled caller may still inline it.
    """
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def without_dynamo_switch(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled graph without the wrapper that switches Dynamo off while it runs.

    Dynamo puts another around whatever a backend returns, and drops only one that is outermost.
    """
    from torch._dynamo.eval_frame import innermost_fn

    return innermost_fn(compiled)


def mark_varying(tensor: torch.Tensor, axis: int) -> None:
    """Have a graph that takes `tensor` compiled for any length of `axis`, from the first call."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, axis)


def copy_captured(module: fx.GraphModule) -> fx.GraphModule:
    """Copy a captured graph, so that its inputs can change. Dynamo reads the original again."""
    graph = fx.Graph()
    copies: dict[Any, Any] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node, copy in copies.items():
        if hasattr(node, "_dynamo_source"):
            copy._dynamo_source = node._dynamo_source
    twin = fx.GraphModule(module, graph)
    twin.meta.update(module.meta)
    vars(twin).update(vars(module) | vars(twin))  # what Dynamo has added
    return twin


def adopt_input(placeholder: fx.Node, example: Any) -> Any:
    """Make a new input of a fixed size pass for Dynamo's, and return what to compile it with."""
    from torch._dynamo.source import ConstantSource

    placeholder.meta["example_value"] = example
    placeholder._dynamo_source = ConstantSource(placeholder.name)
    context = torch._guards.TracingContext.try_get()
    with (context and context.fake_mode) or example.fake_mode:
        return torch.empty(size_hints(example.shape), dtype=example.dtype, device=example.device)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def mode_switch(target: Any) -> str | None:
    """Which of the switches that come in pairs `target` is: "grad", "enter" or "exit"."""
    from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

    switches = ((torch._C._set_grad_enabled, "grad"), (_enter_autocast, "enter"))
    return next(
        (kind for known, kind in (*switches, (_exit_autocast, "exit")) if target is known), None
    )


def uncompiled(fn: Any) -> Any:
    """What `fn` calls, if it was made by `torch.compile` or had its `compile` method called."""
    from torch._dynamo.eval_frame import innermost_fn

    fn = getattr(fn, "_orig_mod", fn)
    return fn._call_impl if getattr(fn, "_compiled_call_impl", None) else innermost_fn(fn)


def is_custom_function(target: Any) -> bool:
    """Whether `target` is how Dynamo calls a user's `autograd.Function`."""
    return is_higher_order(target) and target.name() == "autograd_function_apply"


def holds_a_float(node: fx.Node) -> bool:
    """Whether `node` is an input in which Dynamo passes a Python float, as a tensor."""
    argument: Any = node.meta.get("grapharg") if node.op == "placeholder" else None
    is_wrapped = getattr(argument, "pass_arg_as_tensor", False)
    return (
        bool(is_wrapped)
        and type(argument.source).__name__ != "NumpyTensorSource"
        and all(user.target == "item" for user in node.users)
    )


def skip_frame(reason: str) -> NoReturn:
    """From a backend, have Dynamo run the function that it captured eagerly."""
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame(reason)
