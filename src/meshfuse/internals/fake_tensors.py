"""Fake tensors, which stand for a graph's values while it is compiled."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from meshfuse.internals.devices import without_autocast
from meshfuse.internals.pytrees import map_tensors


def is_plain_fake(value: Any) -> bool:
    """Whether `value` stands for a dense tensor, and no subclass or functorch wrapper."""
    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def subclass_name(example: Any) -> str | None:
    """The name of the tensor subclass that `example` stands for, if any."""
    is_subclass = isinstance(example, torch.Tensor) and type(example) is not FakeTensor
    return type(example).__name__ if is_subclass else None


def is_wrapper(value: Any) -> bool:
    """Whether it is a tensor such as `DTensor`, of which a compiled graph sees the inner ones."""
    return hasattr(value, "__tensor_flatten__")


def storage_keys(tensor: torch.Tensor) -> set[int]:
    """Numbers that two example tensors share if and only if they share memory."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return {
            key for part in inner if isinstance(part, torch.Tensor) for key in storage_keys(part)
        }
    return {tensor.untyped_storage()._cdata} if torch._C._has_storage(tensor) else {id(tensor)}


def run_on_examples(function: Callable[..., Any], arguments: Sequence[Any], near: Any) -> Any:
    """Call `function` on fake tensors, in the fake mode of the tensor `near`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_hooks

    # The caller's hooks would see what it saves, and those of a `checkpoint` count them.
    with near.fake_mode, enable_python_dispatcher(), without_autocast(), without_hooks():
        # Later writes may have left an example's autograd history unusable.
        leaves = map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad), arguments)
        return function(*leaves)


def view_again(target: Any, args: Any, kwargs: Any, near: Any) -> Any:
    """Take a view of fake tensors as Inductor will: by a copy, if the strides allow no view."""
    aten, shapes = torch.ops.aten, near.fake_mode.shape_env
    if target in (aten.view.default, aten._unsafe_view.default):
        target = aten.reshape.default
    with shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext(), torch.no_grad():
        return run_on_examples(partial(target, **kwargs), args, near)


def example_like(model: Any, shape: Sequence[int]) -> Any:
    """A contiguous fake tensor that is otherwise as `model`."""
    kind: Any = {"dtype": model.dtype, "requires_grad": model.requires_grad}
    if all(type(size) is int for size in shape) and not torch._C._len_torch_dispatch_stack():
        meta = torch.empty(shape, device="meta", **kind)  # in a fifth of the fake mode's time
        return type(model)(model.fake_mode, meta, model.device)
    with model.fake_mode:
        return torch.empty(shape, device=model.device, **kind)


def new_fake_mode() -> Any:
    """A fake mode for a graph that Dynamo did not capture. The caches need its `ShapeEnv`."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def fake_tensor(mode: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    from torch._subclasses.fake_tensor import FakeTensor

    return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), device)
