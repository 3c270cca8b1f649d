"""The spellings of attention: `scaled_dot_product_attention`, or two matmuls around a softmax."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from meshfuse.graph.calls import Call, call_named
from meshfuse.graph.decisions import Decline
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.masks import Mask, as_masking
from meshfuse.graph.recognise.matmuls import Matmul, as_matmul, as_scale
from meshfuse.graph.recognise.spellings import as_add, functional, is_float, uncast
from meshfuse.graph.values import guarded_number, is_one, is_tensor, same_shape, tensor

RANK = 4  # batch, head, position, feature. The first two may be missing.


class Operand(NamedTuple):
    node: Node
    order: list[int]  # the permutation that makes it [..., positions, features]


@dataclass(frozen=True)
class Attention:
    """softmax(scale q k^T, under the mask) v"""

    operands: tuple[Operand, Operand, Operand]
    result: Operand
    mask: Mask | None
    scale: float
    members: list[Node]
    # The rest is for attention that is spelled out.
    scores: Node | None = None
    scales: int = 0  # how many calls `scale` stands for
    filler: float = -math.inf  # what a Boolean mask puts in the place of a score
    zeroes_nan: bool = False  # whether weights that are NaN are replaced

    @property
    def inputs(self) -> list[Node]:
        return [operand.node for operand in self.operands] + ([self.mask.node] if self.mask else [])


@dataclass
class _Walk:
    """What has been passed on the way from the softmax."""

    effects: Effects
    members: list[Node] = field(default_factory=list)
    factors: list[float] = field(default_factory=list)
    mask: Mask | None = None
    filler: float = -math.inf
    zeroes_nan: bool = False

    def past_casts(self, node: Node) -> Node:
        while source := uncast(node, self.effects):
            self.members.append(node)
            node = source
        return node

    def past_scales(self, node: Node) -> Node:
        while len(node.users) == 1 and (scale := as_scale(node, self.effects)):
            if isinstance(scale.by, Node) or scale.by < 0:
                break
            self.members.append(node)
            self.factors.append(1 / scale.by if scale.divides else scale.by)
            node = scale.source
        return node

    def matmul(self, node: Node) -> Matmul | None:
        if matmul := as_matmul(node, self.effects):
            self.members.append(node)
        return matmul


def _scores(logits: Node, effects: Effects) -> tuple[Matmul, _Walk] | None:
    """The matmul that the softmax reads, through scales and a mask."""
    start = _Walk(effects)
    logits = start.past_casts(logits)
    terms = as_add(logits, effects)
    for scores, bias in (terms, terms[::-1]) if terms else ():
        walk = _Walk(effects, [*start.members, logits], mask=Mask(bias, "add"))
        if matmul := walk.matmul(walk.past_scales(walk.past_casts(scores))):
            return matmul, walk
    scores = start.past_scales(logits)
    if (masking := as_masking(scores, effects)) and is_float(masking[0]):
        start.members.append(scores)
        scores, start.mask, start.filler = masking
        scores = start.past_scales(start.past_casts(scores))
    matmul = start.matmul(scores)
    return (matmul, start) if matmul else None


def _zeroes_nan(node: Node, weights: Node, effects: Effects) -> list[Node] | None:
    """The calls by which a query that sees no key gets zeros, if `node` is the last of them."""
    call = functional(node, effects, "where", "masked_fill", "nan_to_num")
    if call is None:
        return None
    if call.name == "nan_to_num":
        return [] if call.first is weights and not call.argument(1, "nan") else None
    given: Any = node.args if call.name == "where" else (*node.args[1:], call.first)
    test = functional(given[0], effects, "isnan") if given[1:] == (0, weights) else None
    return [test.node] if test and test.first is weights else None


def _weighted_sum(weights: Node, walk: _Walk) -> tuple[Matmul, int] | None:
    """The matmul that reads the weights, and which of its operands they are."""
    walk.members.append(weights)
    for user in weights.users:
        if (tests := _zeroes_nan(user, weights, walk.effects)) is not None:
            walk.members += tests
            walk.zeroes_nan = True
            return _weighted_sum(user, walk)
        if uncast(user, walk.effects) is weights:
            return _weighted_sum(user, walk)
        matmul = as_matmul(user, walk.effects)
        if matmul and (matmul.is_einsum or matmul.operands[0] is weights):
            walk.members.append(user)
            return matmul, matmul.operands.index(weights)
    return None


def _arranged(node: Node, letters: str, wanted: str) -> Operand | None:
    """With its axes in the order of `wanted`, and then the one axis that `wanted` lacks."""
    rest = [letter for letter in letters if letter not in wanted]
    if len(rest) != 1 or len(letters) != len(wanted) + 1:
        return None
    return Operand(node, [letters.index(letter) for letter in (*wanted, *rest)])


def _spelled_out(softmax: Call, effects: Effects) -> Attention | None:
    rank = tensor(softmax.node).ndim
    if not 2 <= rank <= RANK or softmax.argument(1, "dim") not in (-1, rank - 1):
        return None
    if not (scores := _scores(softmax.first, effects)):
        return None
    first, walk = scores
    if not (weighted := _weighted_sum(softmax.node, walk)) or tensor(first.node).ndim != rank:
        return None
    second, at = weighted
    of_k = int(first.result[-1] in first.letters[1])
    pairs, weights = first.result, second.letters[at]
    q, k = (walk.past_scales(first.operands[each]) for each in (1 - of_k, of_k))
    arranged = (
        _arranged(q, first.letters[1 - of_k], pairs[:-1]),
        _arranged(k, first.letters[of_k], pairs[:-2] + pairs[-1]),
        _arranged(second.operands[1 - at], second.letters[1 - at], weights[:-2] + weights[-1]),
        _arranged(second.node, second.result, weights[:-1]),
    )
    *operands, result = arranged
    if result is None or weights[-1] in second.result:
        return None  # the second matmul sums over something other than the keys
    if None in operands:
        raise Decline("its operands are broadcast over the batch or the heads")
    how = walk.mask, float(math.prod(walk.factors)), walk.members, first.node, len(walk.factors)
    found = Attention(tuple(operands), result, *how, walk.filler, walk.zeroes_nan)  # type: ignore[arg-type]
    members = set(walk.members)
    is_private = all(members.issuperset(member.users) for member in members - {second.node})
    if not members.isdisjoint(found.inputs) or not is_private:
        raise Decline("its scores or weights are read elsewhere too")
    if not same_shape(tensor(softmax.node).shape, tensor(first.node).shape):
        raise Decline("its mask adds to the axes of the scores")
    if any(tensor(m).is_floating_point() and tensor(m).itemsize == 1 for m in members):
        raise Decline("its scores or weights are quantised on the way")
    return found


def varies_by_pair(mask: Node) -> bool:
    """False for a mask that is the same for all queries, as one for padding is, or for all keys."""
    sizes, strides = tensor(mask).shape[-2:], tensor(mask).stride()[-2:]
    is_repeated = any(isinstance(stride, int) and stride == 0 for stride in strides)
    return len(sizes) == 2 and not any(map(is_one, sizes)) and not is_repeated


def _one_call(call: Call) -> Attention | None:
    """Without a mask for each pair, nothing is faster than the call itself."""
    nodes = [call.argument(at, name) for at, name in enumerate(("query", "key", "value"))]
    mask, rank = call.argument(3, "attn_mask"), tensor(call.node).ndim
    if not all(map(is_float, nodes)) or not is_tensor(mask) or not varies_by_pair(mask):
        return None
    if call.argument(5, "is_causal"):
        return None
    if guarded_number(call.argument(4, "dropout_p", default=0)):
        raise Decline("it has dropout on its weights")
    if rank > RANK or any(tensor(node).ndim != rank for node in nodes):
        raise Decline(f"its operands do not have one number of axes, up to {RANK}")
    scale = call.argument(6, "scale")
    scale = int(tensor(nodes[0]).shape[-1]) ** -0.5 if scale is None else guarded_number(scale)
    q, k, v, result = (Operand(node, list(range(rank))) for node in (*nodes, call.node))
    kind: Any = "add" if is_float(mask) else "keep"
    return Attention((q, k, v), result, Mask(mask, kind), scale, [call.node])


def as_attention(node: Node, effects: Effects) -> Attention | None:
    """`node` is the one call, or the softmax. Raises `Decline` for a near miss."""
    if call := functional(node, effects, "softmax", "_softmax"):
        return _spelled_out(call, effects)
    call = call_named(node, "scaled_dot_product_attention")
    return _one_call(call) if call and is_tensor(node) else None
