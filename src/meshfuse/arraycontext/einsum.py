"""`einsum` as a run of two-operand steps, each a matrix product or pointwise work.

grudge contracts a metric term, a reference matrix and a field at once. Taken from the left, that
would build a matrix for every element.
"""

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from meshfuse.arraycontext.tracing import Value, call, current_trace, example

MAX_SHORT = 32  # terms in a sum that is faster as pointwise work than as a batch of products
MAX_MATRIX = 1 << 16  # elements of a constant that is compared with the others
_EXPLICIT = re.compile(r"([a-zA-Z,]*)->([a-zA-Z]*)")


class _Term(NamedTuple):
    letters: str
    value: Value


@functools.lru_cache(maxsize=1024)
def _order(equation: str, shapes: tuple[tuple[int, ...], ...]) -> list[tuple[int, ...]]:
    stand_ins = [np.broadcast_to(0.0, shape) for shape in shapes]
    method = "optimal" if len(shapes) < 6 else "greedy"
    return np.einsum_path(equation, *stand_ins, optimize=(method, 1 << 62))[0][1:]


def _aligned(term: _Term, letters: str) -> Value:
    """With its axes in the order of `letters`, ready to broadcast."""
    value, order = term.value, [term.letters.index(c) for c in letters if c in term.letters]
    if order != sorted(order):
        value = call("permute", value, tuple(order))
    key = tuple(slice(None) if letter in term.letters else None for letter in letters)
    return call(operator.getitem, value, key) if None in key else value


def _contract(terms: list[_Term], needed: str, is_last: bool, sizes: dict[str, int]) -> _Term:
    """The larger operand goes first, so that the elements stay the outermost axis."""
    terms = sorted(terms, key=lambda term: -example(term.value).numel())
    if is_last:
        terms.sort(key=lambda term: needed[:1] not in term.letters)
    letters = "".join(dict.fromkeys("".join(term.letters for term in terms)))
    kept = needed if is_last else "".join(letter for letter in letters if letter in needed)
    summed = "".join(letter for letter in letters if letter not in kept)
    like = example(terms[0].value)
    is_batch = any(all(letter in term.letters for term in terms) for letter in kept)
    is_short = math.prod(sizes[letter] for letter in summed) <= MAX_SHORT
    if summed and not (is_batch and is_short) and (like.is_floating_point() or like.is_complex()):
        equation = f"{','.join(term.letters for term in terms)}->{kept}"
        return _Term(kept, call(torch.einsum, equation, *[term.value for term in terms]))
    factors = [_aligned(term, summed + kept) for term in terms]
    product = functools.reduce(functools.partial(call, operator.mul), factors)
    if summed:
        product = call("sum", product, tuple(range(len(summed))))
    return _Term(
        kept, product if example(product).dtype == like.dtype else call("to", product, like.dtype)
    )


def _without_broadcasts(term: _Term, sizes: dict[str, int]) -> _Term:
    """On affine elements, a metric term has one value for all the nodes."""
    shape = example(term.value).shape
    axes = [at for at, letter in enumerate(term.letters) if shape[at] == sizes[letter]]
    if len(axes) == len(shape):
        return term
    value = call("reshape", term.value, tuple(shape[at] for at in axes))
    return _Term("".join(term.letters[at] for at in axes), value)


def _shared(value: Value) -> Value:
    """Each boundary has its own copy of the reference matrices, and `batch` needs one."""
    trace = current_trace()
    if trace and isinstance(value, torch.Tensor) and value.numel() <= MAX_MATRIX:
        return trace.shared(value)
    return value


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """The operands have one dtype."""
    match = _EXPLICIT.fullmatch(equation := equation.replace(" ", ""))
    inputs = match[1].split(",") if match else []
    if not match or any(len(set(letters)) < len(letters) for letters in inputs):
        return call(torch.einsum, equation, *operands)
    shapes = [tuple(example(operand).shape) for operand in operands]
    if list(map(len, inputs)) != list(map(len, shapes)):
        raise ValueError(f"{equation!r} does not fit arrays of shapes {shapes}")
    sizes: dict[str, int] = {}
    for letter, size in zip("".join(inputs), sum(shapes, ()), strict=True):
        if sizes.setdefault(letter, size) == 1:
            sizes[letter] = size
        elif size not in (1, sizes[letter]):
            raise ValueError(f"in {equation!r}, {letter} has lengths {sizes[letter]} and {size}")
    terms = [
        _without_broadcasts(_Term(*pair), sizes) for pair in zip(inputs, operands, strict=True)
    ]
    terms = [_Term(term.letters, _shared(term.value)) for term in terms]
    equation = f"{','.join(term.letters for term in terms)}->{match[2]}"
    for step in _order(equation, tuple(tuple(example(term.value).shape) for term in terms)):
        taken = [terms.pop(at) for at in sorted(step, reverse=True)]
        needed = match[2] + "".join(term.letters for term in terms)
        terms.append(_contract(taken, needed, not terms, sizes))
    return terms[0].value
