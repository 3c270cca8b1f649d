"""An `einsum` of three or more operands, in an order that keeps its small matrices shared.

PyTorch goes from left to right. For "rde,rnm,fen->dfem" it first multiplies the metric by the
derivative matrices, which gives each element a matrix of its own.
"""

import re

import torch
from torch import Tensor

_EXPLICIT = re.compile(r"([a-zA-Z]*(?:,[a-zA-Z]*){2,})->([a-zA-Z]*)")


def matrices_first(longest_side: int, equation: str, *operands: Tensor) -> Tensor:
    """The fields come first, then the matrices, and last the factors that only scale the result."""
    is_plain = isinstance(equation, str) and all(isinstance(each, Tensor) for each in operands)
    if not (match := is_plain and _EXPLICIT.fullmatch(equation.replace(" ", ""))):
        return torch.einsum(equation, *operands)
    terms, output = match[1].split(","), match[2]
    axes = (zip(term, each.shape, strict=True) for term, each in zip(terms, operands, strict=True))
    sizes = dict(sorted(pair for own in axes for pair in own))  # the largest, if some broadcast
    long = [at for at, each in enumerate(operands) if max(each.shape, default=0) > longest_side]
    small = [at for at in range(len(terms)) if at not in long]
    shared = {letter for at in small for letter in terms[at]}
    summed = {letter for at in long for letter in terms[at]} - set(output)
    if not summed & shared:
        return torch.einsum(equation, *operands)
    # The nodes are the longest axis that a matrix sums over.
    candidates = (letter for at in long for letter in terms[at][::-1] if letter in summed & shared)
    nodes = max(candidates, key=sizes.__getitem__)
    fields = [at for at in long if nodes in terms[at]]
    inner = (summed - shared) & {letter for at in fields for letter in terms[at]}
    before = [at for at in long if at not in fields and inner & set(terms[at])]
    first, *rest = dict.fromkeys([*fields, *before, *small, *long])
    result, letters = operands[first], terms[first]
    for done, at in enumerate(rest, 1):
        wanted = output + "".join(terms[later] for later in rest[done:])
        kept = "".join(each for each in dict.fromkeys(wanted) if each in letters + terms[at])
        result, letters = torch.einsum(f"{letters},{terms[at]}->{kept}", result, operands[at]), kept
    return result
