"""casts: autocast's copies of the weights, and of their gradients, share launches.

    mm(x, w.to(half));  mm(h, v.to(half));  ...   ->   ... = cast_each([w, v, ...], half)

Inductor starts a kernel for each, which takes the host longer than the GPU. Weights are converted
where the first of them is needed, and gradients once the last exists. No value changes.
Near miss: a cast beside pointwise work, into which Inductor fuses it for nothing.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.traced import CAST, emit, maker
from meshfuse.graph.values import fixed_size, tensor
from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.casts import cast_each
from meshfuse.ops.registration import KERNEL_OPERATORS
from meshfuse.passes import profit
from meshfuse.passes.context import TracedContext

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def _is_opaque(node: Node) -> bool:
    """Whether Inductor fuses nothing with `node`."""
    return node.op == "output" or node.target in _MATMULS or node.target in KERNEL_OPERATORS


def _is_only_read_opaquely(node: Node) -> bool:
    return all(
        _is_only_read_opaquely(user)
        if user.target is operator.getitem or internals.returns_a_view(user.target)
        else _is_opaque(user)
        for user in node.users
    )


def _kind(cast: Node) -> Hashable | None:
    """A key that is equal for casts which can share a launch; None if Inductor keeps this one."""
    source = cast.all_input_nodes[0]
    given, result = tensor(source), tensor(cast)
    size = fixed_size(given.numel())
    if not (size and size <= profit.CASTS_MAX_ELEMENTS and given.is_contiguous()) or cast.meta.get(
        "custom"
    ):
        return None
    if given.stride() != result.stride() or given.dtype == result.dtype:
        return None
    if any(why_no_kernels(value.device, value.dtype) for value in (given, result)):
        return None
    if source.op == "placeholder":  # which no other node reads, and so none writes
        is_unshared = all(user is cast or user.op == "output" for user in source.users)
        is_alone = is_unshared and _is_only_read_opaquely(cast)
    else:
        is_alone = _is_opaque(maker(source)) and all(user.op == "output" for user in cast.users)
    return (source.op, given.device, given.dtype, result.dtype) if is_alone else None


def _runs(casts: list[Node]) -> Iterator[list[Node]]:
    run: list[Node] = []
    elements = 0
    for cast in casts:
        size = int(tensor(cast).numel())
        if elements + size > profit.CASTS_MAX_ELEMENTS_TOGETHER:
            yield run
            run, elements = [], 0
        run.append(cast)
        elements += size
    yield run


def _merge(casts: list[Node]) -> None:
    sources = [cast.all_input_nodes[0] for cast in casts]
    anchor = casts[0] if sources[0].op == "placeholder" else casts[-1]
    copies = emit(anchor, cast_each, sources, tensor(anchor).dtype)
    for position, cast in enumerate(casts):
        cast.replace_all_uses_with(emit(anchor, operator.getitem, copies, position))
    for cast in casts:
        cast.graph.erase_node(cast)


def merge_casts(context: TracedContext) -> None:
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for cast in context.module.graph.find_nodes(op="call_function", target=CAST):
        if kind := _kind(cast):
            alike[kind].append(cast)
    runs = [
        run
        for casts in alike.values()
        for run in _runs(casts)
        if len(run) >= profit.CASTS_MIN_COUNT
    ]
    for run in runs:
        _merge(run)
        context.note(run[0], f"converts {len(run)} tensors in one launch")
