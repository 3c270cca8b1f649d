"""`meshfuse.explain`: what the rules would do, without generating code."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.compiler.options import read_options
from meshfuse.compiler.pipeline import rewrite
from meshfuse.diagnostics.breaks import breaks_of
from meshfuse.diagnostics.calling import caller, check_call, owner_of, tensors_of, undisturbed
from meshfuse.diagnostics.leftovers import leftovers, opaque_operators
from meshfuse.diagnostics.meta import as_on_an_h100, move_to_meta, without_computing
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

    With `meta` tensors nothing is computed, and the report is that of an H100.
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
    owner = owner_of(function)
    held = [*tensors_of((args, kwargs)), *(owner.parameters() if owner is not None else ())]
    is_meta = any(tensor.is_meta for tensor in held)

    def backend(module: GraphModule, _inputs: Sequence[Any]) -> Any:
        if is_meta:
            move_to_meta(module)
        rewrite(rewritten := _copy_graphs(module), settings, record)
        graphs.append((module, rewritten))
        return without_computing(module) if is_meta else module.forward

    torch.compiler.reset()
    try:
        with (
            undisturbed(function, args, kwargs),
            as_on_an_h100() if is_meta else nullcontext(),
            internals.logged_breaks() as breaks,
        ):
            caller(args, kwargs or {})(torch.compile(function, backend=backend))
        rewritten = [after for _, after in graphs]
        left = leftovers(rewritten), opaque_operators(rewritten)
    finally:
        torch.compiler.reset()
    return Report(record, breaks_of(breaks), *left), graphs
