"""Activations that are spelled out, in any order of their factors.

    x * sigmoid(x)        x/2 * (1 + erf(x / √2))        x/2 * (1 + tanh(√(2/π) (x + 0.044715 x³)))

Arithmetic on x and numbers is multiplied out, into a polynomial in x and one gate.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.calls import Call
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import as_activation, functional, is_float
from meshfuse.graph.values import example, tensor, traced_number

Polynomial = dict[tuple[int, int], float]  # by the powers of x and of the gate

_X, _GATE, _GATED, _CUBE = (1, 0), (0, 1), (1, 1), (3, 0)
_SLOPE = math.sqrt(2 / math.pi)
# For each gate: the activation, the gate's argument, and the result.
_FORMS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "sigmoid": ("silu", {_X: 1}, {_GATED: 1}),
    "erf": ("gelu", {_X: math.sqrt(0.5)}, {_X: 0.5, _GATED: 0.5}),
    "tanh": ("gelu_tanh", {_X: _SLOPE, _CUBE: _SLOPE * 0.044715}, {_X: 0.5, _GATED: 0.5}),
}
_MAX_CALLS = 12


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            product[i + k, j + m] += left * right
    return product


def _is_close(found: Polynomial, wanted: Polynomial, dtype: torch.dtype) -> bool:
    """Constants may have been rounded to the dtype, or to float32 in a file."""
    tolerance = torch.finfo(dtype).eps
    return found.keys() == wanted.keys() and all(
        math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted
    )


def _arithmetic(call: Call, known: dict[Node, Polynomial]) -> Polynomial | None:
    def read(operand: Any) -> Polynomial | None:
        if (number := traced_number(operand)) is not None:
            return {(0, 0): number}
        return known.get(operand) if isinstance(operand, Node) else None

    other = call.argument(1, "other", "exponent")
    a, b = read(call.first), read(other)
    if a is None or b is None or len(call.node.args) != 2 or call.node.kwargs:
        return None
    if call.name == "add":
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
    if call.name == "mul":
        return _times(a, b)
    if call.name == "pow":
        return _times(a, _times(a, a)) if other == 3 else None
    divisor = traced_number(other)
    return _times(a, {(0, 0): 1 / divisor}) if divisor else None


def _pin_numbers(calls: list[Node]) -> None:
    """Guard the variables among the constants, such as `math.pi` under `dynamic=True`."""
    for call in calls:
        for operand in call.all_input_nodes:
            if isinstance(number := example(operand), torch.SymFloat):
                float(number)


def activation_of(x: Node, effects: Effects) -> tuple[str, list[Node]] | None:
    """If an activation is all that reads `x`: its name and its calls, with the result last."""
    if len(x.users) == 1 and (name := as_activation(user := next(iter(x.users)), effects)):
        return name, [user]
    known: dict[Node, Polynomial] = {x: {_X: 1}}
    pending, form, dtype = set(x.users), None, tensor(x).dtype
    while pending and len(known) <= _MAX_CALLS:
        pending.remove(node := min(pending))
        call = functional(node, effects, "add", "mul", "div", "pow", *_FORMS)
        if call is None or not is_float(node) or tensor(node).dtype != dtype:
            return None
        if call.name not in _FORMS:
            value = _arithmetic(call, known)
        elif form is None and _is_close(known[call.first], _FORMS[call.name][1], dtype):
            form, value = _FORMS[call.name], {_GATE: 1}
        else:
            return None
        if value is None:
            return None
        known[node] = value
        if form and not pending and _is_close(value, form[2], dtype):
            _pin_numbers(calls := list(known)[1:])
            return form[0], calls
        pending.update(node.users)
    return None
