"""Registration of the two kinds of operator.

A *kernel operator* is opaque to autograd and Inductor and launches kernels. A *fused operator* is
what the rules put in the graph: a differentiable function, written from kernel operators and plain
PyTorch, that AOTAutograd traces through. It costs nothing at run time, and because it is registered
the graph that holds it can be cached.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeAlias

import torch

from meshfuse import internals
from meshfuse.kernels.runtime.call_sites import CallSite
from meshfuse.kernels.runtime.limits import interpreting
from meshfuse.kernels.runtime.replay import Replayed

Operator: TypeAlias = Callable[..., Any]

# Each kernel operator, and the Python function that the dispatcher would end up calling.
KERNEL_OPERATORS: dict[Operator, Operator] = {}
# Those that only allocate and launch, and the function that does so without a replay.
LAUNCHERS: dict[Operator, Operator] = {}
# For the same operators, what makes a call site from the names of its buffers.
CALL_SITES: dict[Operator, Callable[[Sequence[str]], CallSite]] = {}
_library = torch.library.Library("meshfuse", "DEF")


def _define(name: str, schema: str, *tags: torch.Tag) -> Operator:
    _library.define(name + schema, tags=(torch.Tag.needs_fixed_stride_order, *tags))
    operator: Operator = getattr(torch.ops.meshfuse, name).default
    return operator


def _define_opaque(
    name: str, schema: str, run: Operator, fake: Operator, *tags: torch.Tag
) -> Operator:
    operator = _define(name, schema, *tags)
    KERNEL_OPERATORS[operator] = run
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"meshfuse::{name}", fake, lib=_library)
    return operator


def kernel_operator(
    schema: str,
    allocate: Callable[..., Any],
    *,
    only_launches: bool | Callable[..., bool] = True,
    waits: bool = False,
) -> Callable[[Operator], Operator]:
    """Register `fill(outputs, *arguments)`, where `outputs = allocate(*arguments)`.

    `allocate` is also the operator's fake implementation, so the two cannot disagree. If `fill`
    writes its outputs by our kernels alone, its calls are replayed (see `kernels.runtime.replay`).
    Where that holds only for some calls, `only_launches` is a test of the arguments.
    If it `waits` for a value to choose its kernels by, Inductor keeps it out of CUDA graphs.
    """
    tags = [torch.Tag.cudagraph_unsafe] * waits
    test = only_launches if callable(only_launches) else None

    def register(fill: Operator) -> Operator:
        def as_written(*arguments: Any) -> Any:
            outputs = allocate(*arguments)
            fill(outputs, *arguments)
            return outputs

        replayed = Replayed(as_written) if only_launches and not interpreting() else None

        def run(*arguments: Any) -> Any:
            first = arguments[0]
            first = first[0] if type(first) is list else first
            device = first.get_device() if first.is_cuda else -1
            if device >= 0 and device != internals.current_gpu():
                with torch.cuda.device(device):  # Triton launches on the current device
                    return run(*arguments)
            if replayed and device >= 0 and (test is None or test(*arguments)):
                return replayed(device, arguments)
            return as_written(*arguments)

        operator = _define_opaque(fill.__name__, schema, run, allocate, *tags)
        if only_launches is True:
            LAUNCHERS[operator] = as_written
            CALL_SITES[operator] = functools.partial(CallSite, run, replayed)
        return operator

    return register


def opaque_operator(schema: str) -> Callable[[Operator], Operator]:
    """Register a function of PyTorch's own kernels, which Inductor is then to call as it is."""
    return lambda function: _define_opaque(function.__name__, schema, function, function)


def writing_operator(schema: str) -> Callable[[Operator], Operator]:
    """Register a function that writes to its arguments, with any strides, and returns nothing."""

    def register(function: Operator) -> Operator:
        name = function.__name__
        _library.define(name + schema, tags=(torch.Tag.flexible_layout,))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"meshfuse::{name}", lambda *_: None, lib=_library)
        operator: Operator = getattr(torch.ops.meshfuse, name).default
        return operator

    return register


def fused_operator(schema: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        operator = _define(function.__name__, schema)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return operator

    return register


def in_groups(arguments: Sequence[Any], *groups: Any) -> list[Any]:
    """Divide an operator's arguments into named tuples. A schema itself cannot nest them."""
    remaining = iter(arguments)
    return [group._make(islice(remaining, len(group._fields))) for group in groups]


def without_autocast(method: Operator) -> Operator:
    """For a `forward` or `backward` whose dtypes were settled when the graph was captured."""

    @functools.wraps(method)
    def run(*arguments: Any) -> Any:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return method(*arguments)

    return run
