"""Calling a user's function on their behalf, without leaving a trace on their state."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from meshfuse import internals


def check_call(fn: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    """Check the arguments of `explain` or `compare`; return `fn` without its `torch.compile`."""
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, as in (x,), got {type(args).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dictionary, got {type(kwargs).__name__}")
    leaves = internals.tree_leaves((args, kwargs))
    if any(_is_instance(leaf, "transformers.cache_utils", "Cache") for leaf in leaves):
        raise TypeError("a Cache among the arguments would be changed: have fn make or copy it")
    return internals.uncompiled(fn)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the program does not use."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_graph(value: Any) -> bool:
    """Whether it is a `Data`, a `HeteroData` or a `Batch` of PyTorch Geometric."""
    return _is_instance(value, "torch_geometric.data.data", "BaseData")


def tensors_of(value: Any) -> list[Tensor]:
    tensors = []
    for leaf in internals.tree_leaves(value):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif _is_graph(leaf):
            tensors += tensors_of([store.to_dict() for store in leaf.stores])
    return tensors


def copied(value: Any, function: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """`value` in containers of its own, which a call may assign to, with `function` applied."""

    def convert(leaf: Any) -> Any:
        if _is_graph(leaf):
            leaf = copy.copy(leaf)
            for store in leaf.stores:
                store.update(copied(store.to_dict(), function))
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    leaves, structure = internals.flatten(value)
    return internals.unflatten([*map(convert, leaves)], structure)


def caller(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[Callable[..., Any]], Any]:
    """Calls a function on these. Models assign to a graph's features, so each call gets its own."""
    if not any(map(_is_graph, internals.tree_leaves((args, kwargs)))):
        return lambda function: function(*args, **kwargs)
    return lambda function: function(*copied(args), **copied(kwargs))


def owner_of(fn: Any) -> nn.Module | None:
    """The module that `fn` is, or is a method of."""
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, nn.Module) else None


@contextmanager
def undisturbed(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Iterator[Callable[[], None]]:
    """Put the tensor arguments, the buffers and the random state back at the end, or on request."""
    module = owner_of(fn)
    tensors = tensors_of((args, kwargs)) + (list(module.buffers()) if module is not None else [])
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError(
            "the module has lazy buffers, which cannot be put back: call it once first"
        )
    dense = [t for t in tensors if t.layout == torch.strided and not t.is_meta]
    copies = [(tensor, tensor.detach().clone()) for tensor in dense]
    cpu_state = torch.get_rng_state()
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        for tensor, before in copies:
            if not ((tensor == before) | (tensor.isnan() & before.isnan())).all():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(before)
        torch.set_rng_state(cpu_state)
        torch.cuda.set_rng_state_all(cuda_states)

    try:
        yield restore
    finally:
        restore()
