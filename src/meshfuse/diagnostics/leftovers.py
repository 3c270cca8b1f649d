"""What the rules left: the tensors that still go to memory, and operators that nothing sees into.

This reads the rewritten graphs, before autograd. Inductor computes pointwise work, gathers and
reductions inside their readers' kernels. So a tensor counts if a call with a kernel of its own,
such as a matmul, writes or reads it, if a scatter writes it, or if it leaves its graph.
"""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from meshfuse import internals
from meshfuse.graph.arguments import argument
from meshfuse.graph.calls import as_call, call_named
from meshfuse.graph.decisions import source_line
from meshfuse.graph.effects import subgraphs
from meshfuse.graph.estimates import likely_size
from meshfuse.graph.values import example, storages, storages_in, tensors_in
from meshfuse.ops.contraction import contraction
from meshfuse.ops.masked_attention import masked_attention
from meshfuse.passes.fuse.messages.steps import reads_only_shape

# PyTorch's calls that Inductor hands to a library.
_OWN_KERNEL = re.compile(
    r"(bi)?linear|matmul|(add|b|badd|addb)?mm|(add)?mv|einsum|tensordot|conv.*|.*attention.*"
    r"|fft_.*|linalg_(?!vector_norm|norm|cross).*|(arg)?sort|topk|unique.*|nonzero|masked_select"
    r"|cdist|segment_reduce|embedding_bag|grid_sample.*|lstm|gru"
)
_SCATTERS = re.compile(r"scatter.*|index_(add|put|reduce|copy)|setitem")
# Our operators that are plain PyTorch inside, which Inductor fuses as usual.
_TRANSPARENT = (
    "planned_gather",
    "short_contraction",
    "sum_terms",
    "columns",
    "gathered_rows",
    "thin_linear",
)
_PYTORCHS = ("aten", "prims", "inductor", "_c10d_functional", "_c10d_functional_autograd")


class Leftover(NamedTuple):
    """The tensors of one shape that one line sends to memory."""

    bytes: int  # of all of them
    count: int  # type: ignore[assignment]
    shape: tuple[int, ...]
    dtype: torch.dtype
    line: str
    written_by: str
    read_by: str  # the call at which fusion stops, or "the caller"


class Opaque(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    line: str  # of the first call


def _name(node: Node) -> str:
    if call := as_call(node):
        return "index" if call.name == "getitem" else call.name
    if registered := internals.operator_name(node.target):
        return "::".join(registered)
    if internals.is_checkpoint(node.target):
        return "checkpoint"
    return internals.triton_kernel_name(node) or getattr(node.target, "__name__", str(node.target))


def _is_foreign(node: Node) -> bool:
    namespace, _ = internals.operator_name(node.target) or ("aten", "")
    return namespace not in (*_PYTORCHS, "meshfuse") or bool(internals.triton_kernel_name(node))


def _has_own_kernel(node: Node) -> bool:
    namespace, name = internals.operator_name(node.target) or ("", "")
    if namespace == "meshfuse":
        return name not in _TRANSPARENT
    is_region = internals.is_higher_order(node.target)
    return is_region or _is_foreign(node) or bool(_OWN_KERNEL.fullmatch(_name(node)))


def _is_band(source: Node, reader: Node) -> bool:
    """Whether `source` holds keys or values that attention reads from their table instead."""
    has_tables = reader.target is masked_attention and argument(reader, "tables")
    return bool(has_tables) and source in (argument(reader, "k"), argument(reader, "v"))


def _graphs(modules: Iterable[GraphModule]) -> Iterator[GraphModule]:
    """With their checkpointed regions, once for each call of one."""
    for module in modules:
        yield module
        for node in module.graph.nodes:
            if internals.is_higher_order(node.target):
                yield from _graphs(subgraphs(node))


def _stored(module: GraphModule) -> Iterator[Leftover]:
    makers: dict[int, tuple[Node, torch.Tensor]] = {}
    writers: dict[int, Node] = {}  # the last call that writes it, in place or not
    readers: dict[int, list[Node]] = defaultdict(list)
    for node in module.graph.nodes:
        own, call = storages(node), as_call(node)
        for source in node.all_input_nodes:
            is_item = node.target is operator.getitem and isinstance(example(source), tuple | list)
            if is_item or reads_only_shape(node, source) or _is_band(source, node):
                continue
            for key in storages(source):
                if key not in own or node.op == "output" or internals.is_higher_order(node.target):
                    readers[key].append(node)
                elif call and call.in_place:
                    writers[key] = node
        for value in tensors_in(example(node)):
            for key in storages_in(value):
                makers.setdefault(key, (node, value))

    for key, (maker, value) in makers.items():
        if not maker.op.startswith("call") or any(subgraphs(maker)) or not readers[key]:
            continue  # an input, a region's result, which counts inside it, or unused
        if (
            reshape := call_named(maker, "reshape", "flatten")
        ) and reshape.first.target is contraction:
            continue  # `matmul` has made it a view, which its example does not show
        writer = writers.get(key, maker)
        stops = [r for r in readers[key] if r.op == "output" or _has_own_kernel(r)]
        if not (stops or _has_own_kernel(maker) or _SCATTERS.fullmatch(_name(writer))):
            continue
        reader = (stops or readers[key])[0]
        shape = tuple(likely_size(size, maker) for size in value.shape)
        size = torch.Size(shape).numel() * value.itemsize
        read_by = "the caller" if reader.op == "output" else _name(reader)
        yield Leftover(size, 1, shape, value.dtype, source_line(writer), _name(writer), read_by)


def leftovers(modules: Iterable[GraphModule]) -> list[Leftover]:
    """The largest first."""
    counts = Counter(each for module in _graphs(modules) for each in _stored(module))
    found = (each._replace(bytes=each.bytes * n, count=n) for each, n in counts.items())
    return sorted(found, key=lambda each: -each.bytes)


def opaque_operators(modules: Iterable[GraphModule]) -> list[Opaque]:
    """Other libraries' operators and Triton kernels."""
    lines = defaultdict(list)
    for node in (node for module in _graphs(modules) for node in module.graph.nodes):
        if _is_foreign(node):
            lines[_name(node)].append(source_line(node))
    return [Opaque(name, len(each), each[0]) for name, each in lines.items()]
