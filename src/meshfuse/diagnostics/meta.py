"""`explain` without memory or a GPU: `meta` tensors are traced as if they were on an H100."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.estimates import likely_size
from meshfuse.graph.values import example, tensors_in
from meshfuse.kernels.runtime.limits import Assumed


@contextmanager
def as_on_an_h100() -> Iterator[None]:
    """Autocast may be on for either device. Without a GPU, only the CPU's can be switched on."""
    with ExitStack() as stack:
        stack.callback(setattr, Assumed, "h100", Assumed.h100)
        Assumed.h100 = True
        stack.enter_context(internals.meta_traced_on_cpu())
        if torch.is_autocast_enabled("cuda"):
            stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
        try:
            yield
        except RuntimeError as error:
            if re.search("meta tensor|Meta' backend|device meta", str(error), re.IGNORECASE):
                error.add_note(
                    "meshfuse.explain was given meta tensors, which have no values: code that "
                    "branches on one, or reads one between graphs, needs real tensors."
                )
            raise


def move_to_meta(module: GraphModule) -> None:
    """The graph was traced for a CPU. The rules take examples that are on `meta` for a GPU's."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            for value in tensors_in(example(node)):
                internals.move_example_to_meta(value)


def without_computing(module: GraphModule) -> Callable[..., Any]:
    """Stands in for a graph: returns `meta` tensors with the shapes and dtypes of its results."""
    inputs = [example(node) for node in module.graph.find_nodes(op="placeholder")]

    def run(*arguments: Any) -> Any:
        given = [pair for pair in zip(inputs, arguments, strict=True) if type(pair[1]) is int]

        def result(node: Node) -> Any:
            if not isinstance(value := example(node), torch.Tensor):
                return likely_size(value, node, given)
            shape, strides = (
                [likely_size(size, node, given) for size in sizes]
                for sizes in (value.shape, value.stride())
            )
            empty = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
            with torch.enable_grad():  # a copy is no leaf, so the program may write to it
                return empty.requires_grad_().clone() if value.requires_grad else empty

        return map_arg(module.graph.output_node().args[0], result)

    return run
