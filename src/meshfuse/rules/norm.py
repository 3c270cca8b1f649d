"""norm: LayerNorm or RMSNorm takes in the residual add and the segment sum that follow it.

    m = norm(y);  e2 = e + m;  a = segment_sum(m)   ->   e2, a = norm(y, e, plan)

The sum may be of m or of e + m, and either part may be absent. The add is taken in only if nothing
but it and the sum reads m, and m then never reaches memory; the sum sees it before rounding.
A cast to float32 before the sum is taken in too.
Near miss: a norm with neither, which Inductor fuses with the pointwise work beside it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.spellings import Norm, SegmentSum, as_add, as_norm, as_segment_sum, is_widening
from meshfuse.graph.values import elements, same_shape, tensor
from meshfuse.kernels.limits import MAX_NORM_WIDTH
from meshfuse.ops import norm as operators
from meshfuse.ops.projection import project
from meshfuse.rules.affine import is_product
from meshfuse.rules.context import (
    MIN_BYTES,
    MIN_BYTES_WITH_PLAN,
    Context,
    require_kernels,
    require_regular,
)
from meshfuse.rules.plans import PlanRequest


@dataclass(frozen=True)
class _Match:
    norm: Norm
    out: Node  # the norm itself, or the add
    residual: Node | None
    total: SegmentSum | None


def _sum_of(values: Node, context: Context) -> SegmentSum | None:
    if "segment_sum" in context.settings.disabled:
        return None
    effects = context.editor.effects
    casts = [user for user in values.users if is_widening(user, values, effects)]
    for rows in (values, *(cast for cast in casts if not effects.is_overwritten(cast))):
        for user in rows.users:
            with suppress(Decline):  # `segment_sum` will meet it and say why
                total = as_segment_sum(user, effects)
                is_plain = total and total.values is rows and total.base is None
                if total and is_plain and (rows is values or effects.same_mode(rows, user)):
                    return replace(total, values=values)
    return None


def _scaffolding(total: SegmentSum | None, editor: Editor) -> set[Node]:
    """The sum and what serves only to spell it, such as `m.new_zeros(...)` and `expand_as(m)`."""
    if total is None:
        return set()
    nodes, pending = {total.node}, list(total.node.all_input_nodes)
    while pending:
        node = pending.pop()
        is_operand = node in (total.values, total.index)
        if not is_operand and editor.effects.is_removable(node) and nodes.issuperset(node.users):
            nodes.add(node)
            pending += node.all_input_nodes
    return nodes


def _matches(found: Norm, context: Context) -> list[_Match]:
    """What the norm could take in, most first."""
    editor, node = context.editor, found.node
    own_sum = _sum_of(node, context)
    matches = []
    for add in node.users:
        operands = as_add(add, editor.effects)
        if operands is None or operands[0] is operands[1]:
            continue
        residual = operands[operands[0] is node]
        if not all(same_shape(tensor(n).shape, tensor(node).shape) for n in (residual, add)):
            continue
        for total in dict.fromkeys((own_sum or _sum_of(add, context), None)):
            if {add, *_scaffolding(total, editor)}.issuperset(node.users):
                matches.append(_Match(found, add, residual, total))
    if own_sum:
        matches.insert(
            sum(match.total is not None for match in matches), _Match(found, node, None, own_sum)
        )
    return [*matches, _Match(found, node, None, None)]


def _feeds_product(node: Node, context: Context) -> bool:
    """Whether `node` has to be in memory, because a product reads it or a view of it."""
    return any(
        _feeds_product(user, context)
        if call_named(user, "expand", "view", "reshape", "flatten")
        else is_product(user, context) or user.target is project
        for user in node.users
    )


def norm(node: Node, context: Context) -> str | None:
    if (found := as_norm(node, context.editor.effects)) is None:
        return None
    require_kernels(found.x, node)
    if found.axes != 1:
        raise Decline(f"it normalises over {found.axes} axes")
    if (width := elements(tensor(node).shape[-1:]) or 0) > MAX_NORM_WIDTH:
        raise Decline(f"rows of {width} are wider than the kernel's {MAX_NORM_WIDTH}")
    after_product = is_product(found.x, context)
    before_product = _feeds_product(node, context)
    reasons = []
    for match in _matches(found, context):
        try:
            # Inductor fuses a norm with the pointwise work on either side, and the kernel cannot.
            stands_alone = after_product and (match.residual is not None or before_product)
            context.require_gain(
                match.total is not None or stands_alone,
                "it has no segment sum to take in, and Inductor can fuse it with its neighbours",
            )
            context.require_large(node, MIN_BYTES_WITH_PLAN if match.total else MIN_BYTES)
            return _fuse(match, context)
        except Decline as reason:
            reasons.append(reason)
    raise reasons[0]


def _fuse(match: _Match, context: Context) -> str:
    editor, found, total = context.editor, match.norm, match.total
    results = [match.out, *([total.node] if total else [])]
    optional = (found.weight, found.bias, found.eps, match.residual)
    inputs = [found.x, *(value for value in optional if isinstance(value, Node))]
    require_kernels(*results, *(n for n in (found.weight, found.bias, match.residual) if n))
    require_regular(*results)
    if total and tensor(total.node).requires_grad != tensor(match.out).requires_grad:
        raise Decline("only one of its results needs a gradient")
    plan = total and PlanRequest.of(editor, total.index, total.node, total.dim, total.wrap)
    inputs += plan.inputs if plan else []
    anchor = editor.place({found.node, *results}, inputs, ignoring=_scaffolding(total, editor))

    int(tensor(found.x).shape[-1])  # guards on the width, which the kernel has compiled in
    fused = editor.emit(
        anchor,
        operators.norm,
        found.x,
        found.weight,
        found.bias,
        found.eps,
        found.centre,
        match.residual,
        tensor(match.out).dtype,
        plan.emit(editor, anchor) if plan else [],
        editor.emit_sizes(anchor, plan.shape) if plan else [],
        tensor(total.node).dtype if total else None,
        bool(total and match.residual and total.values is match.out),
        bool(total and total.mean),
        like=[tensor(result) for result in results],
    )
    editor.replace(*reversed(list(zip(results, editor.emit_items(anchor, fused), strict=True))))
    if total:
        context.record.apply("segment_sum", total.node, "taken into the norm before it")
    parts = ["the residual"] * (match.residual is not None) + ["the sum"] * (total is not None)
    return "took in " + (" and ".join(parts) or "nothing else")
