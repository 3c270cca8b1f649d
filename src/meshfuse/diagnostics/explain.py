"""`meshfuse.explain`: what the rules would do, without generating code."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from meshfuse.compiler.options import read_options
from meshfuse.compiler.pipeline import rewrite
from meshfuse.diagnostics.calling import caller, check_call, undisturbed
from meshfuse.diagnostics.report import Report
from meshfuse.graph.decisions import Record


def _copy_graphs(module: GraphModule) -> GraphModule:
    """A copy with graphs of its own, and the same tensors."""
    duplicate = GraphModule(module, copy.deepcopy(module.graph))
    for name, child in duplicate.named_children():
        if isinstance(child, GraphModule):
            setattr(duplicate, name, _copy_graphs(child))
    return duplicate


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Report what the backend does to `fn(*args, **kwargs)`, given these `torch.compile` options.

    `fn` runs once, eagerly, under the caller's gradient mode and autocast. Tensor arguments, a
    module's buffers and the random state are left as they were. Dynamo's in-memory caches are
    cleared, so other compiled functions trace again at their next call.
    """
    return explain_with_graphs(fn, args, kwargs, options)[0]


def explain_with_graphs(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None,
) -> tuple[Report, list[tuple[GraphModule, GraphModule]]]:
    """`explain`'s report, and each graph as it was captured and as it was rewritten."""
    function = check_call(fn, args, kwargs)
    settings, _ = read_options(None, options)
    record, graphs = Record(), []

    def backend(module: GraphModule, _inputs: Sequence[Any]) -> Any:
        rewrite(rewritten := _copy_graphs(module), settings, record)
        graphs.append((module, rewritten))
        return module.forward

    torch.compiler.reset()
    try:
        with undisturbed(function, args, kwargs):
            caller(args, kwargs or {})(torch.compile(function, backend=backend))
    finally:
        torch.compiler.reset()
    return Report(record), graphs
