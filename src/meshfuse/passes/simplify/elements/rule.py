"""elements: the fluxes of a block of elements, and the small matmuls on them, are one kernel.

    sum(flux(q, metric[r]) @ stiffness[r]) - zeros.index_copy(slots, flux(q[own], q[other])) @ lift
        ->   element_blocks(q, metric, stiffness, slot_writers(slots), own, other, lift)

No flux is written to memory. A sum of products becomes one product, and a scatter becomes a gather
through its inverse. Products are summed in float64, in another order than eager's.
Near miss: a right-hand side that needs a gradient.
"""

import math
from collections import Counter

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.calls import as_call
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.motion import closure
from meshfuse.graph.values import example, fixed_size, tensor, tensors_in
from meshfuse.kernels.runtime.limits import (
    compiles_float64_matmul,
    has_float64_tensor_cores,
    why_no_kernels,
)
from meshfuse.ops.concat_split import join
from meshfuse.ops.elements import element_blocks, slot_writers
from meshfuse.passes import profit
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.elements.calls import Joined, Writers, is_plain_view, is_product
from meshfuse.passes.simplify.elements.record import Operand, Recording, record
from meshfuse.passes.simplify.elements.regions import (
    Finder,
    Region,
    calls_of,
    dying_with,
    size_of,
    views_behind,
)
from meshfuse.rows.elements.schedule import Schedule, schedule
from meshfuse.rows.elements.tiles import choose_tile, multiplies
from meshfuse.rows.program import UnsupportedError


def _is_solver(region: Region, recording: Recording, plan: Schedule) -> bool:
    """Whether fields are coupled, or single nodes gathered. A network's layers are for `affine`."""
    program = recording.program
    gathers_rows = any(step.gathers_rows for step in region.steps.values())
    if not recording.operands or (gathers_rows and recording.block.dtype != "float64"):
        return False
    for phase in plan.phases:
        readers: Counter[int] = Counter()
        for value in {store.value for store in phase.stores}:
            cone = program.cone([value])
            readers.update(at for at in cone if program.variables[at] == {"element", "column"})
        for at, count in readers.items():
            if program[at].op == "checked" or (count > 1 and program[at].op in ("load", "product")):
                return True
    return False


def _nodes_of(operand: Operand) -> tuple[Node, ...]:
    operand = operand.indices if isinstance(operand, Writers) else operand
    return operand.pieces if isinstance(operand, Joined) else (operand,)


def _require_safe(region: Region, recording: Recording) -> None:
    if any(tensor(result).requires_grad for result in region.results):
        raise Decline("it needs a gradient, and the kernel has no backward")
    inputs = [node for operand in recording.operands for node in _nodes_of(operand)]
    for node in (*region.steps, *inputs):
        sizes = [s for part in tensors_in(example(node)) for s in (*part.shape, *part.stride())]
        sizes += [n for n in map(example, node.all_input_nodes) if isinstance(n, torch.SymInt)]
        if any(fixed_size(size) is None for size in sizes):
            raise Decline("its sizes are compiled in, and these vary; compile with dynamic=False")
    for node in calls_of(region.steps):
        if (call := as_call(node)) and call.in_place and call.first in inputs:
            raise Decline("it writes to a tensor that the kernel would read")


def _saved_bytes(region: Region) -> int:
    """Each product's operand and result would be written, and then read."""
    dying = dying_with(region.results, region.steps)
    passed = set(region.products).union(*(region.steps[node].inline for node in region.products))
    bases = views_behind(passed)
    spared = [n for n in bases if n in dying and n not in region.results and not is_plain_view(n)]
    return 2 * tensor(region.products[0]).itemsize * sum(map(size_of, spared))


def _require_gain(region: Region, recording: Recording, plan: Schedule, context: Context) -> None:
    like, saved = tensor(region.results[0]), _saved_bytes(region)
    if not compiles_float64_matmul(like.device):
        raise Decline("Triton cannot compile a float64 matmul for this GPU")
    context.require_gain(
        has_float64_tensor_cores(like.device), "its matmuls need the float64 rate of a Hopper GPU"
    )
    moved = like.itemsize * sum(map(size_of, region.results))
    moved += sum(math.prod(shape) * kind.itemsize for shape, _, kind in recording.operands.values())
    least = max(profit.ELEMENTS_MIN_SAVED, profit.ELEMENTS_MIN_SAVED_SHARE * moved)
    context.require_gain(
        saved >= least,
        f"it would save {saved / 2**20:.1f} MiB of traffic (from {least / 2**20:.0f} MiB)",
    )
    tile = choose_tile(plan)
    context.require_gain(
        tile.elements >= profit.ELEMENTS_MIN_BLOCK,
        "the values of a block would not stay in the cache",
    )
    context.require_gain(
        region.elements * multiplies(plan, tile) <= profit.ELEMENTS_MAX_MULTIPLIES_A_BYTE * saved,
        "its matmuls would take longer than the traffic that it saves",
    )
    ours = region.elements * sum(phase.work * phase.width for phase in plan.phases)
    theirs = sum(size_of(node) for node in region.steps if not is_plain_view(node))
    context.require_gain(
        ours <= profit.ELEMENTS_MAX_REPEATS * theirs, "it would compute values many times over"
    )


def _early_readers(region: Region, inputs: list[Node], editor: Editor) -> list[Node]:
    """What reads a result before the last one is ready, and so has to move behind the kernel."""
    anchor, dying = region.results[-1], dying_with(region.results, region.steps)
    readers = [user for result in region.results for user in result.users]
    early = closure(readers, lambda node: node.users, lambda n: n < anchor and n not in dying)
    if not set(inputs).isdisjoint([*early, *region.results]):
        raise Decline("it needs something that is computed from one of its own results")
    if not all(map(editor.effects.is_removable, early)):
        raise Decline("a call that has to keep its place reads one result before the last")
    for node in (*calls_of(region.steps), *early):
        editor.check_movable(node, anchor, [node, *node.all_input_nodes] if node < anchor else [])
    return early


def _emit_operand(operand: Operand, anchor: Node, editor: Editor) -> Node:
    if isinstance(operand, Writers):
        index = _emit_operand(operand.indices, anchor, editor)
        return editor.emit(anchor, slot_writers, index, operand.size)
    if isinstance(operand, Joined):
        pieces = [_emit_operand(piece, anchor, editor) for piece in operand.pieces]
        return editor.emit(anchor, join, pieces, operand.axis) if pieces[1:] else pieces[0]
    return editor.emit(anchor, "detach", operand) if tensor(operand).requires_grad else operand


def _fuse(region: Region, context: Context) -> str | None:
    editor, anchor = context.editor, region.results[-1]
    # Most regions are far too small, and need not be recorded to see that.
    if not context.settings.force and _saved_bytes(region) < profit.ELEMENTS_MIN_SAVED / 8:
        return None
    try:
        recording = record(region)
    except UnsupportedError as reason:
        raise Decline(str(reason)) from None
    plan = schedule(recording.block)
    if not _is_solver(region, recording, plan):
        return None
    _require_safe(region, recording)
    _require_gain(region, recording, plan, context)
    inputs = [node for operand in recording.operands for node in _nodes_of(operand)]
    early = _early_readers(region, inputs, editor)
    operands = [_emit_operand(operand, anchor, editor) for operand in recording.operands]
    likes = [tensor(result) for result in region.results]
    fused = editor.emit(anchor, element_blocks, operands, recording.block.as_text(), like=likes)
    results = editor.emit_items(anchor, fused)
    for node in reversed(early):
        anchor.append(node)
    editor.replace(*zip(region.results, results, strict=True))
    editor.erase_unused(region.steps)
    return f"fused {len(region.steps)} calls, with {len(region.products)} products, in one kernel"


def fuse_elements(context: Context) -> None:
    editor = context.editor
    products = [node for node in editor.nodes() if is_product(node, editor.effects)]
    products = [n for n in products if not why_no_kernels(tensor(n).device, torch.float32)]
    if not products:
        return
    finder = Finder(editor, products)
    for count, group in finder.groups():
        region = finder.region(count, group)
        if not region.results or internals.is_erased(last := region.products[-1]):
            continue
        try:
            if (what := _fuse(region, context)) is not None:
                context.record.apply(context.name, last, what)
        except Decline as reason:
            context.record.decline(context.name, last, str(reason))
