"""norm: LayerNorm or RMSNorm takes in the adds on either side, and the segment sum that follows.

    y = a + b;  m = norm(y);  e2 = e + m;  s = segment_sum(m)   ->   y, e2, s = norm(a, b, e, plan)

Any of the three may be absent, and the sum may be of m or of e + m, with or without a cast to
float32. The later add is taken in only if nothing but it and the sum reads m, and m then never
reaches memory; the sum sees it before rounding.
Near miss: a norm beside other pointwise work, which Inductor fuses with it and the kernel cannot.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor
from meshfuse.graph.recognise.norms import Norm, as_norm, widens
from meshfuse.graph.recognise.spellings import SegmentReduction, as_add, as_segment_sum, uncast
from meshfuse.graph.values import elements, is_tensor, same_shape, tensor
from meshfuse.kernels.runtime.limits import MAX_NORM_WIDTH, MAX_SUMMED_WIDTH
from meshfuse.ops import norm as operators
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels, require_regular
from meshfuse.passes.context import Context
from meshfuse.passes.lower.plans import PlanRequest
from meshfuse.passes.materialised import comes_from_memory, goes_to_memory


@dataclass(frozen=True)
class _Match:
    norm: Norm
    terms: tuple[Node, Node] | None  # of the add that is the norm's input
    out: Node  # the norm itself, or the add after it
    residual: Node | None
    total: SegmentReduction | None


def _width(norm: Norm) -> int:
    return elements(tensor(norm.x).shape[-norm.axes :]) or 0


def _sum_of(values: Node, norm: Norm, context: Context) -> SegmentReduction | None:
    if (
        "segment_sum" in context.settings.disabled
        or norm.axes > 1
        or _width(norm) > MAX_SUMMED_WIDTH
    ):
        return None
    effects = context.editor.effects
    casts = [user for user in values.users if uncast(user, effects) and widens(user, values)]
    for rows in (values, *(cast for cast in casts if not effects.is_overwritten(cast))):
        for user in rows.users:
            with suppress(Decline):  # `segment_sum` will meet it and say why
                total = as_segment_sum(user, effects)
                is_plain = total and total.values is rows and total.base is None
                if total and is_plain and (rows is values or effects.same_mode(rows, user)):
                    return replace(total, values=values)
    return None


def _scaffolding(total: SegmentReduction | None, editor: Editor) -> set[Node]:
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


def _private_members(found: Norm) -> set[Node]:
    """The calls that only spell the norm. Its weight may be computed after some of them."""
    nodes = {found.node}
    for member in sorted(found.members, reverse=True):
        if nodes.issuperset(member.users):
            nodes.add(member)
    return nodes


def _terms(add: Node, context: Context) -> tuple[Node, Node] | None:
    """The two terms of `add`, if it is a sum of two tensors of its own shape."""
    terms = as_add(add, context.editor.effects)
    if terms is None or terms[0] is terms[1]:
        return None
    return terms if all(same_shape(tensor(n).shape, tensor(add).shape) for n in terms) else None


def _endings(found: Norm, context: Context) -> list[_Match]:
    """What the norm could take in after it, most first."""
    node = found.node
    own_sum = _sum_of(node, found, context)
    matches = []
    for add in node.users:
        if (terms := _terms(add, context)) is None:
            continue
        for total in dict.fromkeys((own_sum or _sum_of(add, found, context), None)):
            if {add, *_scaffolding(total, context.editor)}.issuperset(node.users):
                matches.append(_Match(found, None, add, terms[terms[0] is node], total))
    if own_sum:
        position = sum(match.total is not None for match in matches)
        matches.insert(position, _Match(found, None, node, None, own_sum))
    return [*matches, _Match(found, None, node, None, None)]


def _matches(readings: list[Norm], context: Context) -> Iterator[_Match]:
    x = readings[0].x
    terms = _terms(x, context)
    if terms and torch.promote_types(*(tensor(term).dtype for term in terms)) != tensor(x).dtype:
        terms = None  # added in place, into the narrower one
    for found in readings:
        for match in _endings(found, context):
            yield from [replace(match, terms=terms), match] if terms else [match]


def _require_gain(match: _Match, context: Context) -> None:
    found, has_backward = match.norm, tensor(match.out).requires_grad
    rows = elements(tensor(found.x).shape[found.member_axes : -found.axes]) or 0
    context.require_gain(
        not found.member_axes or rows >= profit.MEMBER_MIN_ROWS,
        "too few rows share each of its weights",
    )
    if match.total:
        context.require_large(found.node, profit.MIN_BYTES_WITH_PLAN)
        return
    # A term with other readers, such as a residual stream, is written out for them.
    stored = (len(term.users) > 1 or comes_from_memory(term) for term in match.terms or ())
    starts_alone = all(stored) if match.terms else comes_from_memory(found.x)
    context.require_gain(
        starts_alone and (match.residual is not None or goes_to_memory(found.node)),
        "it has no segment sum to take in, and Inductor can fuse it with its neighbours",
    )
    if not has_backward:  # our backward takes fewer launches than Inductor's, so pays at any size
        context.require_large(found.node, profit.MIN_BYTES)


def norm(node: Node, context: Context) -> str | None:
    if not (readings := as_norm(node, context.editor.effects)):
        return None
    found = readings[-1]
    require_kernels(found.x, node)
    if not 0 < _width(found) <= MAX_NORM_WIDTH:
        raise Decline(f"its rows have {_width(found):,} elements, not 1 to {MAX_NORM_WIDTH:,}")
    reasons = []
    for match in _matches(readings, context):
        try:
            _require_gain(match, context)
            return _fuse(match, context)
        except Decline as reason:
            reasons.append(reason)
    raise reasons[0]


def _check_spelling(found: Norm, editor: Editor) -> None:
    """Decline unless all that spells the norm can be done at its last node."""
    values = [found.x, *found.members, *filter(None, (found.weight, found.bias))]
    for member in found.members:
        require_kernels(*filter(is_tensor, [member]))
        editor.check_movable(member, found.node, values)
    is_kept = found.members and tensor(found.node).requires_grad
    if is_kept and any(editor.effects.write_between(value, found.node) for value in values):
        raise Decline("backward would keep an input that is written later")


def _fuse(match: _Match, context: Context) -> str:
    editor, found, total = context.editor, match.norm, match.total
    _check_spelling(found, editor)
    if found.member_axes and _width(found) > MAX_SUMMED_WIDTH:
        raise Decline(f"with a weight for each member, rows may have {MAX_SUMMED_WIDTH:,} elements")
    results = [*([found.x] if match.terms else []), match.out, *([total.node] if total else [])]
    x, addend = match.terms or (found.x, None)
    tensors = [n for n in (x, addend, found.weight, found.bias, match.residual) if n is not None]
    require_kernels(*results, *tensors)
    require_regular(*results)
    if total and tensor(total.node).requires_grad != tensor(match.out).requires_grad:
        raise Decline("only one of its results needs a gradient")
    plan = total and PlanRequest.of(editor, total.index, total.node, total.dim, total.wrap)
    inputs = tensors + ([found.eps] if isinstance(found.eps, Node) else [])
    inputs += plan.inputs if plan else []
    erased = _scaffolding(total, editor) | _private_members(found)
    anchor = editor.place({found.node, *results}, inputs, ignoring=erased)

    for size in tensor(found.x).shape[-found.axes :]:
        int(size)  # guards on the width, which the kernel has compiled in
    given = operators.Normalised(
        x, addend, found.axes, found.weight, found.bias, found.eps, found.centre, found.member_axes
    )
    ending = operators.Result(match.residual, tensor(match.out).dtype)
    summed = operators.Summed(plan=[], sums_shape=[])
    if total and plan:
        summed = operators.Summed(
            plan=plan.emit(editor, anchor),
            sums_shape=editor.emit_sizes(anchor, plan.shape),
            sums_dtype=tensor(total.node).dtype,
            sum_residual=bool(match.residual and total.values is match.out),
            mean=bool(total.mean),
        )
    values = [tensor(result) for result in results]
    fused = editor.emit(anchor, operators.norm, *given, *ending, *summed, like=values)
    items = editor.emit_items(anchor, fused)
    editor.replace(*reversed(list(zip(results, items, strict=True))))
    if total:
        context.record.apply("segment_sum", total.node, "taken into the norm before it")
    taken = {"the add before it": match.terms, "the residual": match.residual, "the sum": total}
    return "took in " + (" and ".join(filter(taken.get, taken)) or "nothing else")
