"""What PyTorch's disk caches have to know, so that they never hand back stale code."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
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


def _keeps_a_float_variable(reader: Node) -> bool:
    """Whether PyTorch is sure to compute it on a tensor that holds the float."""
    if torch_internals.operator_name(reader.target):  # the overloads for scalars stay as they are
        return False
    is_arithmetic = call_named(reader, "add", "sub", "mul", "div") is not None
    return is_arithmetic and len(reader.args) == 2 and not reader.kwargs


def _may_fix_a_float(module: GraphModule) -> bool:
    """Whether tracing may compile in the value of a float that Dynamo made a variable.

    AOTAutograd's cache keeps neither that value nor the guard on it.
    """
    floats = (node for node in module.graph.nodes if isinstance(example(node), torch.SymFloat))
    return not all(_keeps_a_float_variable(reader) for node in floats for reader in node.users)


@contextmanager
def sound_caches(module: GraphModule) -> Iterator[None]:
    """For the time of compiling `module`. Inductor's cache, which sees the values, stays on."""
    bypass = torch_internals.without_autograd_cache if _may_fix_a_float(module) else nullcontext
    with torch_internals.tagged_caches(f"meshfuse-{_source_hash()}"), bypass():
        yield
