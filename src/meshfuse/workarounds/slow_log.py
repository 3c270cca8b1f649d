"""Inductor takes exponential time to print a call that follows a chain of opaque calls.

    for _ in range(30):
        x = x @ x
    return custom_operator(x)        never finishes compiling

For its log and its errors, Inductor prints a call's arguments, their arguments, and so on. A result
with two readers is printed twice. PyTorch 2.11 does this for each operator that is new to it, such
as ours, even with the log off. So only the operator's name is printed.
"""

from contextlib import AbstractContextManager
from typing import Any

from meshfuse import internals


def operators_named_briefly() -> AbstractContextManager[Any]:
    """For the time in which Inductor compiles a graph."""
    return internals.printing_operators_as(lambda target, _args, _kwargs: f"  target: {target}")
