"""Symbolic sizes, read without adding a guard."""

from collections.abc import Sequence
from typing import Any

import torch


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size in the call that was traced, without a guard; None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def size_hints(sizes: Sequence[int | torch.SymInt]) -> tuple[int, ...]:
    """`size_hint` of each size or stride, with 0 for one that depends on data."""
    return tuple(size_hint(size) or 0 for size in sizes)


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
