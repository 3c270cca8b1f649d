"""elements: the fluxes of a block of elements, and the small matmuls on them, are one kernel.

    sum(flux(q, metric[r]) @ stiffness[r]) - zeros.index_copy(slots, flux(q[own], q[other])) @ lift
        ->   element_blocks(q, metric, stiffness, slot_writers(slots), own, other, lift)

No flux is written to memory. A sum of products becomes one product, and a scatter becomes a gather
through its inverse. Products are summed in float64, in another order than eager's.

Beside such a kernel, launches take most of the time. So the work on smaller sets, such as a
boundary's faces or the curved elements, then becomes one kernel for each set too.
Near miss: a right-hand side that needs a gradient.
"""

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch.fx import Node

from meshfuse import internals, versions
from meshfuse.graph.calls import as_call
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.motion import closure
from meshfuse.graph.values import example, fixed_size, tensor, tensors_in
from meshfuse.kernels.runtime.limits import runs_hopper_kernels, triton_installed, why_no_kernels
from meshfuse.ops.concat_split import join
from meshfuse.ops.elements import element_blocks, slot_writers
from meshfuse.passes import profit
from meshfuse.passes.context import Context
from meshfuse.passes.simplify.elements.assignments import replace_assignments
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
from meshfuse.rows.elements.lazy import MAX_DIRECTIONS
from meshfuse.rows.elements.schedule import Schedule, read_block, schedule
from meshfuse.rows.elements.tiles import MAX_SHARED_BYTES, choose_tile, multiplies
from meshfuse.rows.program import UnsupportedError

_MAX_INDEX_PIECES = 4  # the host joins more than these faster than it passes them on one by one


class _TooSmall(Decline):
    """The region does not pay by itself."""


def _is_solver(region: Region, recording: Recording, plan: Schedule) -> bool:
    """Whether fields are coupled, or single nodes gathered. A network's layers are for `affine`."""
    program = recording.program
    gathers_rows = any(step.gathers_rows for step in region.steps.values())
    if gathers_rows and recording.block.dtype != "float64":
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


def _intermediates(region: Region) -> int:
    """About how many numbers PyTorch writes inside the `einsum`s of more than two operands."""
    operands = ((node, region.steps[node].inline) for node in region.products)
    return sum(max(len(own) - 2, 0) * max(map(size_of, (node, *own))) for node, own in operands)


def _saved_bytes(region: Region) -> int:
    """Each product's operand and result would be written, and then read."""
    dying = dying_with(region.results, region.steps)
    passed = set(region.products).union(*(region.steps[node].inline for node in region.products))
    bases = views_behind(passed)
    spared = [n for n in bases if n in dying and n not in region.results and not is_plain_view(n)]
    count = sum(map(size_of, spared)) + _intermediates(region)
    return 2 * tensor(region.products[0]).itemsize * count


def _require_saving(region: Region, recording: Recording, plan: Schedule, context: Context) -> None:
    like, saved = tensor(region.results[0]), _saved_bytes(region)
    moved = like.itemsize * sum(map(size_of, region.results))
    moved += sum(math.prod(shape) * kind.itemsize for shape, _, kind in recording.operands.values())
    least = max(profit.ELEMENTS_MIN_SAVED, profit.ELEMENTS_MIN_SAVED_SHARE * moved)
    if saved < least and not context.settings.force:
        problem = _TooSmall if saved < profit.ELEMENTS_MIN_SAVED else Decline
        raise problem(
            f"it would save {saved / 2**20:.1f} MiB of traffic (from {least / 2**20:.0f} MiB)"
        )
    work = region.elements * multiplies(plan, choose_tile(plan, region.elements))
    context.require_gain(
        work <= profit.ELEMENTS_MAX_MULTIPLIES_A_BYTE * saved,
        "its matmuls would take longer than the traffic that it saves",
    )


def _require_fit(region: Region, plan: Schedule, context: Context) -> None:
    if not runs_hopper_kernels(tensor(region.results[0]).device):
        raise Decline("its kernel needs a Hopper GPU")
    if triton_installed():  # `explain` may assume an H100 where it is not
        import triton

        if problem := versions.why_untested("triton", triton.__version__):
            raise Decline(f"its launch sets a private field of Triton's. {problem}")
    fitting = MAX_SHARED_BYTES // (8 * max(plan.buffer, 1))
    if not fitting:
        raise Decline("the values of one element would not fit in shared memory")
    longest = max(plan.phases, key=lambda phase: phase.work)
    context.require_gain(
        fitting * longest.width >= profit.ELEMENTS_MIN_LANES,
        f"shared memory would hold only {fitting} elements, too few to keep the GPU busy",
    )
    ours = region.elements * sum(phase.work * phase.width for phase in plan.phases)
    theirs = sum(size_of(node) for node in region.steps if not is_plain_view(node))
    theirs += 2 * MAX_DIRECTIONS * _intermediates(region)  # a multiply-add for each direction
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
        if len(pieces := list(operand.indices.pieces)) > _MAX_INDEX_PIECES:
            pieces = [_emit_operand(operand.indices, anchor, editor)]
        return editor.emit(anchor, slot_writers, pieces, operand.size, operand.wraps)
    if isinstance(operand, Joined):
        pieces = [_emit_operand(piece, anchor, editor) for piece in operand.pieces]
        return editor.emit(anchor, join, pieces, operand.axis) if pieces[1:] else pieces[0]
    return editor.emit(anchor, "detach", operand) if tensor(operand).requires_grad else operand


def _fuse(region: Region, context: Context, is_beside: bool) -> str | None:
    """`is_beside` if the graph has a kernel already, so that this one need only save launches."""
    editor, anchor = context.editor, region.results[-1]
    is_judged = not is_beside and not context.settings.force
    # Most regions are far too small, and need not be recorded to see that.
    if is_judged and _saved_bytes(region) < profit.ELEMENTS_MIN_SAVED / 8:
        raise _TooSmall
    try:
        recording = record(region)
    except UnsupportedError as reason:
        raise Decline(str(reason)) from None
    plan = schedule(recording.block)
    if not recording.operands or (region.products and not _is_solver(region, recording, plan)):
        return None
    _require_safe(region, recording)
    _require_fit(region, plan, context)
    if not is_beside:
        _require_saving(region, recording, plan, context)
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
    products = f", with {len(region.products)} products," * bool(region.products)
    return f"fused {len(region.steps)} calls{products} in one kernel"


def _attempt(region: Region, context: Context, is_beside: bool) -> _TooSmall | None:
    last = (region.products or region.results)[-1]
    try:
        if (what := _fuse(region, context, is_beside)) is not None:
            context.record.apply(context.name, last, what)
    except _TooSmall as reason:
        return reason
    except Decline as reason:
        context.record.decline(context.name, last, str(reason))
    return None


def _products(editor: Editor) -> list[Node]:
    products = [node for node in editor.nodes() if is_product(node, editor.effects)]
    return [n for n in products if not why_no_kernels(tensor(n).device, torch.float32)]


def _regions(editor: Editor, products: list[Node]) -> Iterator[Region]:
    finder = Finder(editor, products)
    for count, group in finder.groups():
        region = finder.region(count, group)
        if region.results and not internals.is_erased(region.products[-1]):
            yield region


def _kernels(editor: Editor) -> list[Node]:
    return [node for node in editor.nodes() if node.target is element_blocks]


def _prepare(products: list[Node], context: Context) -> None:
    """A graph that the rule is sure to decline keeps its assignments."""
    editor, inferred = context.editor, [n for n in products if not tensor(n).requires_grad]
    if any(runs_hopper_kernels(tensor(node).device) for node in inferred):
        for node in editor.nodes():
            if replace_assignments(node, editor):
                context.note(node, "built a tensor in one call instead of by assignments")


def fuse_elements(context: Context) -> None:
    editor = context.editor
    if not (products := _products(editor)):
        return
    _prepare(products, context)
    small: dict[Node, _TooSmall] = {}
    for region in _regions(editor, products):
        if reason := _attempt(region, context, is_beside=False):
            small[region.products[-1]] = reason
    if 0 < len(small) <= profit.ELEMENTS_MAX_SMALL_SETS and _kernels(editor):
        for region in _regions(editor, _products(editor)):
            if not small.keys().isdisjoint(region.products):
                _attempt(region, context, is_beside=True)
        return
    for last, reason in small.items():
        if str(reason):
            context.record.decline(context.name, last, str(reason))


def fuse_boundaries(context: Context, most: int = profit.ELEMENTS_MAX_UNJOINED_SETS) -> None:
    """Pointwise work and gathers that a kernel reads the results of, if on at `most` other sets."""
    editor = context.editor
    pending = _kernels(editor)
    while pending:
        finder, known = Finder(editor, _products(editor)), set(_kernels(editor))
        elements = read_block(str((kernel := pending.pop()).args[1])).elements
        for count, group in finder.feeding(kernel, elements, most):
            region = finder.region(count, group)
            calls = sum(
                not is_plain_view(node) for node in dying_with(region.results, region.steps)
            )
            if region.results and calls >= profit.ELEMENTS_MIN_BOUNDARY_CALLS:
                _attempt(region, context, is_beside=True)
                finder = Finder(editor, _products(editor))  # its formulas name the replaced calls
        pending += [node for node in _kernels(editor) if node not in known]


def fuse_joined_boundaries(context: Context) -> None:
    fuse_boundaries(context, profit.ELEMENTS_MAX_SMALL_SETS)
