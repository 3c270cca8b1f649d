"""A function of arrays and numbers, traced for one set of shapes and compiled."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from meshfuse.arraycontext.array import TorchArray, TracedNumber, kind_of
from meshfuse.arraycontext.elementwise import common_dtype, filled
from meshfuse.arraycontext.exchange import Communicator
from meshfuse.arraycontext.gathers import fold_gathers
from meshfuse.arraycontext.tracing import Trace, TracingError, concrete
from meshfuse.diagnostics.report import Report
from meshfuse.graph.decisions import Record, sketch
from meshfuse.graph.editor import Editor
from meshfuse.graph.values import tensor
from meshfuse.internals import is_collective
from meshfuse.passes.context import Context, Settings
from meshfuse.passes.simplify.batch.join import batch_whole_subgraphs

logger = logging.getLogger("meshfuse")

# From a finished trace to a function of the inputs that its graph has by then.
Backend = Callable[[Trace], Callable[..., Sequence[Tensor]]]


def as_module(trace: Trace) -> GraphModule:
    trace.prune()
    return GraphModule(torch.nn.Module(), trace.graph)


def examples_of(module: GraphModule) -> list[Tensor]:
    return [tensor(node) for node in module.graph.find_nodes(op="placeholder")]


def shrink(trace: Trace) -> GraphModule:
    """Share the arithmetic of all neighbours and boundaries, and then their gathers."""
    record = Record()
    sketch(trace.graph, record.before)
    batch_whole_subgraphs(Context(Editor(as_module(trace), checkpointed=False), Settings(), record))
    fold_gathers(trace)
    module = as_module(trace)
    sketch(trace.graph, record.after)
    logger.info("traced a function\n%s", Report(record))
    return module


def compile_trace(trace: Trace) -> Callable[..., Sequence[Tensor]]:
    from meshfuse.compiler.backend import compile_graph  # loads Inductor, which takes seconds

    module = shrink(trace)
    return compile_graph(module, examples_of(module), options={"meshfuse.disable": ["batch"]})


def signature(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """Equal for the arguments that one program can take."""
    return tuple(
        (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, TorchArray) else type(leaf)
        for leaf in map(_plain, leaves)
    )


def _plain(leaf: Any) -> Any:
    return leaf[()] if isinstance(leaf, np.ndarray) else leaf


class Program:
    """`function` takes and returns lists of arrays and numbers. Numbers are inputs of the graph,
    so another time or step size compiles nothing."""

    @torch.no_grad()
    def __init__(
        self,
        function: Callable[[list[TorchArray]], Sequence[Any]],
        leaves: Sequence[Any],
        device: torch.device,
        backend: Backend = compile_trace,
        comm: Communicator | None = None,
        is_local: bool = False,
    ) -> None:
        """`is_local` if `function` is known to communicate on no rank, as the attribute tells."""
        self._device = device
        trace = Trace()
        inputs = [trace.add_input(value) for value in self._tensors(leaves)]
        stand_ins = [
            TorchArray(node) if isinstance(leaf, TorchArray) else TracedNumber(node, kind_of(leaf))
            for node, leaf in zip(inputs, leaves, strict=True)
        ]
        with trace.recording(), comm.recording(trace, is_local) if comm else nullcontext():
            results = list(function(stand_ins))
        self.is_local = not any(is_collective(node.target) for node in trace.graph.nodes)
        if any(array.value is not node for array, node in zip(stand_ins, inputs, strict=True)):
            raise TracingError(
                "a compiled function changed an argument; write x = x + y for x += y"
            )
        outputs: dict[Node, int] = {}
        # For each result: its place among the graph's outputs and its type if it is a number, or
        # else the result itself.
        self._results: list[tuple[int | None, Any]] = []
        for result in results:
            if isinstance(result, TorchArray) and isinstance(result.value, Node):
                position = outputs.setdefault(trace.as_node(result.value), len(outputs))
                self._results.append((position, _number_type(result)))
            else:
                self._results.append((None, _fresh(result)))
        output = trace.graph.output(tuple(outputs))
        trace.prune()
        self._run = backend(trace) if output.all_input_nodes else lambda *_: ()
        self._constants = [value.contiguous() for value in trace.constants.values()]

    def _tensors(self, leaves: Sequence[Any]) -> list[Tensor]:
        values = []
        for leaf in map(_plain, leaves):
            if not isinstance(leaf, TorchArray):
                leaf = TorchArray(filled((), leaf, common_dtype([kind_of(leaf)]), self._device))
            if leaf.device != self._device:
                raise ValueError(f"an argument is on {leaf.device}, not on {self._device}: thaw it")
            values.append(concrete(leaf.value, "a call").contiguous())
        return values

    @torch.no_grad()
    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        outputs = self._run(*self._tensors(leaves), *self._constants)
        return [
            _fresh(result) if position is None else _computed(outputs[position], result)
            for position, result in self._results
        ]


def _number_type(result: TorchArray) -> type | None:
    if not isinstance(result, TracedNumber):
        return None
    return result.kind if isinstance(result.kind, type) else result.kind.type


def _computed(value: Tensor, number_type: type | None) -> Any:
    """The next time comes back as a number, and so needs no second program."""
    return number_type(value.item()) if number_type else TorchArray(value)


def _fresh(result: Any) -> Any:
    return result.copy() if isinstance(result, TorchArray | np.ndarray) else result
