"""The spellings of a matmul of two tensors, and of the permutations and scales around one."""

import math
import re
import string
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from meshfuse.graph.calls import Call
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import functional, is_float
from meshfuse.graph.values import is_one, is_view, same_shape, storages, tensor

MAX_RANK = 8
# Scales are applied once, to a float32 sum, which a larger one could make overflow or vanish.
MAX_SCALE = 1e8

_SWAPS = ("transpose", "swapaxes", "swapdims")
_EQUATION = re.compile(
    r"([a-zA-Z]*\.?[a-zA-Z]*),([a-zA-Z]*\.?[a-zA-Z]*)(?:->([a-zA-Z]*\.?[a-zA-Z]*))?"
)


@dataclass(frozen=True)
class Matmul:
    """A matmul in `einsum`'s notation. An axis that is broadcast has a letter of its own."""

    node: Node
    operands: tuple[Node, Node]
    letters: tuple[str, str]
    result: str
    is_einsum: bool


@dataclass(frozen=True)
class Scale:
    """source * by, or source / by. `by` is a number, or a node for one element."""

    source: Node
    by: Any
    divides: bool


def _matmul_equation(a: int, b: int) -> str:
    """For operands of these ranks; a dot stands for the batch axes."""
    left, right = ".mk" if a > 1 else "k", ".kn" if b > 1 else "k"
    return f"{left},{right}->.{'m' * (a > 1)}{'n' * (b > 1)}"


def _spell_out(equation: str, operands: list[Node]) -> list[str] | None:
    if not (match := _EQUATION.fullmatch(equation.replace(" ", "").replace("...", "."))):
        return None
    *terms, result = match.groups()
    if result is None:
        named = "".join(terms).replace(".", "")
        result = "." + "".join(sorted(letter for letter in named if named.count(letter) == 1))
    unused = [letter for letter in string.ascii_letters if letter not in equation]
    spans = [
        tensor(operand).ndim - len(term) + 1 if "." in term else 0
        for operand, term in zip(operands, terms, strict=True)
    ]
    batch = "".join(unused.pop() for _ in range(max(spans)))
    terms = [t.replace(".", batch[len(batch) - n :]) for t, n in zip(terms, spans, strict=True)]
    result = result.replace(".", batch)
    if any(len(set(term)) < len(term) for term in terms):
        return None  # a diagonal
    for own, other in ((0, 1), (1, 0)):
        lengths = dict(zip(terms[other], tensor(operands[other]).shape, strict=True))
        for letter, size in zip(terms[own], tensor(operands[own]).shape, strict=True):
            if is_one(size) and not is_one(lengths.get(letter, 1)):
                terms[own] = terms[own].replace(letter, unused.pop())
    for own, other in ((0, 1), (1, 0)):
        for letter, size in zip(terms[own], tensor(operands[own]).shape, strict=True):
            if letter not in terms[other] + result and not is_one(size):
                return None  # a sum over one operand alone
    is_contracted = any(letter in terms[1] and letter not in result for letter in terms[0])
    return [*terms, result] if is_contracted else None


def as_matmul(node: Node, effects: Effects) -> Matmul | None:
    call = functional(node, effects, "matmul", "mm", "bmm", "einsum")
    if call is None or call.in_place or not is_float(node):
        return None
    if is_einsum := call.name == "einsum":
        equation, *operands = node.args or [None]
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = list(operands[0])
    elif len(node.args) <= 2 and "out_dtype" not in node.kwargs:
        equation, operands = "", [call.first, call.argument(1, "other", "mat2")]
    else:
        return None
    nodes = [operand for operand in operands if isinstance(operand, Node) and is_float(operand)]
    if not isinstance(equation, str) or not len(operands) == len(nodes) == 2:
        return None
    ranks = [tensor(operand).ndim for operand in nodes]
    if max(ranks) > MAX_RANK:
        return None
    letters = _spell_out(equation if is_einsum else _matmul_equation(*ranks), nodes)
    if letters is None:
        return None
    return Matmul(node, (nodes[0], nodes[1]), (letters[0], letters[1]), letters[2], is_einsum)


def _new_order(call: Call, rank: int) -> list[Any] | None:
    order: list[Any] = list(range(rank))
    if call.name == "permute":
        given = call.argument(1, "dims")
        return list(given) if isinstance(given, list | tuple) else list(call.node.args[1:])
    if call.name == "t" or (call.name == "getattr" and call.argument(1) in ("T", "H")):
        return order[::-1]
    if call.name == "getattr" and call.argument(1) not in ("mT", "mH"):
        return None
    first = call.argument(1, "dim0", "axis0", "source") if call.name != "getattr" else -1
    second = call.argument(2, "dim1", "axis1", "destination") if call.name != "getattr" else -2
    if not (rank and isinstance(first, int) and isinstance(second, int)):
        return None
    if call.name.startswith("move"):
        order.insert(second % rank, order.pop(first))
    else:
        order[first], order[second] = order[second], order[first]
    return order


def as_permutation(node: Node, effects: Effects) -> tuple[Node, list[int]] | None:
    """The source, and for each axis of `node` the source's axis that it is."""
    call = functional(node, effects, "permute", "t", "getattr", "movedim", "moveaxis", *_SWAPS)
    if call is None or call.in_place or not is_float(call.first):
        return None
    rank = tensor(call.first).ndim
    order = _new_order(call, rank)
    if order is None or len(order) != rank or not all(isinstance(axis, int) for axis in order):
        return None
    return call.first, [axis % rank for axis in order]


def as_copy(node: Node, effects: Effects) -> Node | None:
    """What `node` is a copy of, in whatever layout."""
    call = functional(node, effects, "contiguous", "clone")
    return call.first if call and is_float(call.first) else None


def rearranged(node: Node, effects: Effects) -> Node | None:
    """What `node` is a view, a copy or a reshape of, in the same dtype."""
    names = "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "getitem"
    call = functional(node, effects, *names)
    if call is None:
        permutation = as_permutation(node, effects)
        return permutation[0] if permutation else as_copy(node, effects)
    if not is_float(call.first) or tensor(call.first).dtype != tensor(node).dtype:
        return None
    return call.first if call.name != "getitem" or is_view(node) else None


def is_copying_reshape(node: Node, effects: Effects) -> bool:
    call = functional(node, effects, "reshape", "flatten")
    return call is not None and is_float(call.first) and storages(node) != storages(call.first)


def as_scale(node: Node, effects: Effects) -> Scale | None:
    """`node` as a scaling, if it keeps the shape and dtype and its factor needs no gradient."""
    call = functional(node, effects, "mul", "multiply", "div", "divide", "true_divide", "neg")
    if call is None or len(node.args) > 2 or node.kwargs.get("rounding_mode") is not None:
        return None
    pair: tuple[Any, Any] = call.first, -1 if call.name == "neg" else call.argument(1, "other")
    divides, result = "div" in call.name, tensor(node)
    for source, by in [pair] if divides or call.in_place else [pair, pair[::-1]]:
        if not is_float(source) or tensor(source).dtype != result.dtype:
            continue
        if isinstance(by, int | float):
            fits = math.isfinite(by) and 1 / MAX_SCALE <= abs(by) <= MAX_SCALE
        else:
            fits = is_float(by) and is_one(tensor(by).numel()) and not tensor(by).requires_grad
            fits = fits and tensor(by).device == result.device
        if fits and same_shape(tensor(source).shape, result.shape):
            return Scale(source, by, divides)
    return None
