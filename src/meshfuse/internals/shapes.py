"""Symbolic sizes, read without adding a guard."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size in the call that was traced, without a guard; None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def size_hints(sizes: Sequence[int | torch.SymInt]) -> tuple[int, ...]:
    """`size_hint` of each size or stride, with 0 for one that depends on data."""
    return tuple(size_hint(size) or 0 for size in sizes)


def new_sizes(node: torch.fx.Node) -> Collection[Any]:
    """The symbols of the sizes that `node` finds from its data."""
    return node.meta.get("unbacked_bindings") or ()


def identify_sizes(node: torch.fx.Node, other: torch.fx.Node) -> None:
    """Have the sizes that `node` finds be those of the equal call `other`, wherever they occur."""
    lengths = node.meta["example_value"].shape
    shapes = next(size for size in lengths if isinstance(size, torch.SymInt)).node.shape_env
    for own, theirs in zip(new_sizes(node), new_sizes(other), strict=True):
        shapes._set_replacement(own, theirs, "meshfuse_dedupe")


def size_with(
    size: int | torch.SymInt, guess: Callable[[Any], int], given: Sequence[tuple[Any, int]] = ()
) -> int:
    """`size_hint`, with `guess(symbol)` for each symbol that depends on data.

    `given` pairs symbolic sizes with their values in another call than the traced one.
    """
    if isinstance(size, int):
        return size
    known = dict(size.node.shape_env.backed_var_to_val)
    known |= {each.node.expr: value for each, value in given if isinstance(each, torch.SymInt)}
    formula = size.node.expr
    values = {each: known[each] if each in known else guess(each) for each in formula.free_symbols}
    return int(formula.subs(values))


def known_true(condition: Any) -> bool:
    """Whether a symbolic condition holds at every size, without a guard."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_float_variable(number: Any) -> bool:
    """Whether it comes from Python floats that `dynamic=True` made variables, and from no size."""
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    return all(symbol_is_type(symbol, SymT.FLOAT) for symbol in number.node.expr.free_symbols)
