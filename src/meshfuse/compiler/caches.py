"""What PyTorch's disk caches have to know, so that they never hand back stale code."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from meshfuse import torch_internals
from meshfuse.graph.calls import call_named
from meshfuse.graph.values import example


@functools.cache
def _source_hash() -> str:
    """The caches know our operators by name only, and would keep an old backward."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _is_arithmetic(node: Node) -> bool:
    """What PyTorch can compute on a tensor that holds the float. Scalar overloads it cannot."""
    if torch_internals.operator_name(node.target) or len(node.args) != 2 or node.kwargs:
        return False
    return call_named(node, "add", "sub", "mul", "div") is not None


def _may_fix_a_float(module: GraphModule) -> bool:
    """Whether tracing may compile in the value of a float that Dynamo made a variable.

    AOTAutograd's cache keeps neither that value nor the guard on it.
    """
    variables: set[Node] = set()
    for node in module.graph.nodes:
        operands, is_float = node.all_input_nodes, isinstance(example(node), torch.SymFloat)
        if variables.isdisjoint(operands):
            if is_float and all(isinstance(example(source), Tensor) for source in operands):
                variables.add(node)  # an input; what follows from sizes is guarded with them
        elif not _is_arithmetic(node) or (is_float and not variables.issuperset(operands)):
            return True
        elif is_float:
            variables.add(node)
    return False


@contextmanager
def sound_caches(module: GraphModule) -> Iterator[None]:
    """For the time of compiling `module`. Inductor's cache, which sees the values, stays on."""
    bypass = torch_internals.without_autograd_cache if _may_fix_a_float(module) else nullcontext
    with torch_internals.tagged_caches(f"meshfuse-{_source_hash()}"), bypass():
        yield
