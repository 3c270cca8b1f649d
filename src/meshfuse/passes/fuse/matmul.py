"""matmul: a matmul takes in the permutations, copies and scales on either side of it.

    (q.permute(p) * s @ k.permute(r)).transpose(1, 2).contiguous() / t   ->   contraction(q, k)

Two-operand `einsum` goes the same way. A short contraction becomes a multiply and a sum instead.
Near miss: the two matmuls of attention, which PyTorch turns into one flash kernel.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.editor import Editor, sole_user
from meshfuse.graph.recognise.matmuls import (
    Matmul,
    Scale,
    as_copy,
    as_matmul,
    as_permutation,
    as_scale,
    is_copying_reshape,
)
from meshfuse.graph.values import elements, is_tensor, tensor
from meshfuse.ops.axes import Layout, arrange
from meshfuse.ops.contraction import Form, Scaling, contraction, order_of, way_costs
from meshfuse.passes import profit
from meshfuse.passes.checks import require_kernels
from meshfuse.passes.context import Context
from meshfuse.passes.fuse.matmul_checks import is_attention, kept_inputs
from meshfuse.passes.fuse.short_contraction import shorten
from meshfuse.passes.materialised import comes_from_memory, goes_to_memory


@dataclass
class _Side:
    """An operand or the result, as far from the matmul as the rule can reach."""

    node: Node
    letters: str
    members: list[Node] = field(default_factory=list)  # for the result: the matmul, and the way
    scales: list[Scale] = field(default_factory=list)
    permutations: int = 0
    is_copied: bool = False

    @property
    def layout(self) -> Layout:
        value = tensor(self.node)
        return Layout(
            self.letters,
            internals.size_hints(value.shape),
            internals.size_hints(value.stride()),
        )


def _operand(matmul: Matmul, which: int, editor: Editor) -> _Side:
    effects, side, is_ours = (
        editor.effects,
        _Side(matmul.operands[which], matmul.letters[which]),
        True,
    )
    while True:
        node = side.node
        is_ours = is_ours and len(node.users) == 1 and matmul.operands[0] is not matmul.operands[1]
        permutation, scale = as_permutation(node, effects), as_scale(node, effects)
        # Under autocast the scale may be what brings the operand into half precision's range.
        scale = scale if tensor(node).dtype == tensor(matmul.node).dtype else None
        copied = scale.source if scale else as_copy(node, effects)
        source = permutation[0] if permutation else copied if is_ours else None
        if source is None or not effects.same_mode(node, matmul.node):
            break
        if any(effects.write_between(n, node, matmul.node) for n in (node, *node.all_input_nodes)):
            break
        if permutation:
            places = sorted(zip(permutation[1], side.letters, strict=True))
            side.letters = "".join(letter for _, letter in places)
            side.permutations += 1
        side.is_copied |= not permutation
        side.scales += [scale] if scale else []
        side.node = source
    return side


def _result(matmul: Matmul, editor: Editor) -> tuple[_Side, str]:
    """Walk forward from `matmul`. Returns the result, and its letters in memory order."""
    effects, side = editor.effects, _Side(matmul.node, matmul.result, [matmul.node])
    while (user := sole_user(side.node)) and is_tensor(user) and effects.same_mode(user, side.node):
        permutation, scale = as_permutation(user, effects), as_scale(user, effects)
        if permutation:
            side.letters = "".join(side.letters[axis] for axis in permutation[1])
            side.permutations += 1
        elif scale and scale.source is side.node and scale.by is not side.node:
            side.scales.append(scale)
        elif is_copying_reshape(user, effects):  # which then is a view
            side.is_copied = True
            return side, side.letters
        elif as_copy(user, effects) is None:
            break
        side.is_copied |= not permutation
        side.members.append(user)
        side.node = user
    return side, order_of(tensor(side.node), side.letters)


def _eager_copies(matmul: Matmul, which: int) -> bool:
    """Whether PyTorch has to copy this operand to give cuBLAS one batch of matrices."""
    layouts = [_Side(*pair).layout for pair in zip(matmul.operands, matmul.letters, strict=True)]
    layout, lengths = layouts[which], layouts[0].sizes | layouts[1].sizes
    own, other = matmul.letters[which], matmul.letters[1 - which]
    is_folded = not matmul.is_einsum and min(map(len, matmul.letters)) <= 2
    shared = [c for c in matmul.result if c in own and c in other]
    batch = shared if matmul.is_einsum or is_folded else list(matmul.result[:-2])
    groups = [batch, [c for c in matmul.result if c in own and c not in batch]]
    groups.append([c for c in own if c not in matmul.result])
    steps = []
    for group in groups:
        letters = [letter for letter in group if lengths[letter] > 1]
        for outer, inner in pairwise(letters):
            if layout.stride(outer) != layout.stride(inner) * lengths[inner]:
                return True
        steps.append(layout.stride(letters[-1]) if letters else 1)
    return 1 not in steps[1:]


def _require_saving(
    matmul: Matmul, sides: list[_Side], out: Layout, passes: list[_Side], context: Context
) -> None:
    result, tf32 = tensor(matmul.node), internals.allows_tf32()
    size, (a, b) = result.element_size(), (side.layout for side in sides[:2])
    stored = [
        side
        for side in passes
        if (
            goes_to_memory(side.node)
            if side is sides[2]
            else comes_from_memory(side.node, strided=True)
            and tensor(side.node).dtype == result.dtype
        )
    ]
    context.require_gain(
        bool(stored), "Inductor fuses the copies and scales with other pointwise work"
    )
    matmuls, sizes = [arrange(a, b, out)], a.sizes | b.sizes
    for side, own, other in ((sides[0], a, b), (sides[1], b, a)):
        if result.requires_grad and tensor(side.node).requires_grad:
            order = own.order
            matmuls.append(arrange(out, other, Layout.dense(own.letters, order, sizes)))
    has_factor = any(isinstance(scale.by, Node) for side in sides for scale in side.scales)
    loss = sum(
        min(way_costs(each, size, tf32, has_factor, False).values()) - each.bare_cost(size, tf32)
        for each in matmuls
    )
    saving = sum(2 * size * side.layout.elements for side in stored) * (1 + result.requires_grad)
    context.require_gain(
        saving >= profit.MATMUL_MIN_SAVING,
        f"it would save only {saving / 2**20:.1f} MiB of copying",
    )
    context.require_gain(
        saving >= loss + profit.MATMUL_MIN_SAVING,
        "with these strides, copying for cuBLAS is faster",
    )


def _roots(
    side: _Side, other: _Side, anchor: Node, was_copied: bool, context: Context
) -> list[Node]:
    roots = kept_inputs(side.node, other.node, anchor, context.editor)
    context.require_gain(
        not was_copied or all(tensor(root).requires_grad for root in roots),
        "backward needs the copy of an input that the caller may refill",
    )
    return roots


def fold_into_matmul(node: Node, context: Context) -> str | None:
    editor = context.editor
    if (matmul := as_matmul(node, editor.effects)) is None:
        return None
    if not all(elements(tensor(operand).shape) for operand in matmul.operands):
        return None  # empty, or of a size that depends on the data
    if shortened := shorten(matmul, context):
        return shortened
    a, b = _operand(matmul, 0, editor), _operand(matmul, 1, editor)
    result, order = _result(matmul, editor)
    sides = [a, b, result]
    passes = [
        side
        for at, side in enumerate(sides)
        if side.is_copied or (at < 2 and _eager_copies(matmul, at))
    ]
    is_rearranged = matmul.is_einsum or any(s.permutations and len(s.letters) > 2 for s in sides)
    if not passes and not (is_rearranged and context.settings.force):
        return None
    if is_attention(node):
        raise Decline("it is part of attention, which PyTorch turns into one kernel")
    require_kernels(node)
    out = Layout.dense(result.letters, order, a.layout.sizes | b.layout.sizes)
    _require_saving(matmul, sides, out, passes, context)

    roots = [
        _roots(own, other, node, any(side is own for side in passes), context)
        for own, other in ((a, b), (b, a))
    ]
    scales = [scale for side in sides for scale in side.scales]
    numbers = [s.by ** (-1 if s.divides else 1) for s in scales if not isinstance(s.by, Node)]
    multipliers, divisors = [
        [s.by for s in scales if isinstance(s.by, Node) and s.divides is d] for d in (False, True)
    ]
    anchor = editor.place(result.members, [a.node, b.node, *multipliers, *divisors])
    form = Form(f"{a.letters},{b.letters}->{result.letters}", order, tensor(node).dtype)
    scaling = Scaling(float(math.prod(numbers)), multipliers, divisors)
    arguments = a.node, b.node, *form, *scaling, context.settings.force, *roots
    editor.replace(
        (result.node, editor.emit(anchor, contraction, *arguments, like=tensor(result.node)))
    )
    return (
        f"folded {sum(side.permutations for side in sides)} permutations and {len(scales)} scales"
    )
