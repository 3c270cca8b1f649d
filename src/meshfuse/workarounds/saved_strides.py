"""A compiled backward fails if a hook on saved tensors hands back a copy with other strides.

    with save_on_cpu(pin_memory=True):
        y = torch.compile(torch.sin)(x.T)
    y.sum().backward()        an assertion on strides fails

Our operators may save a view where the program had a whole tensor, so they would meet this where
stock `torch.compile` does not. The hooks are wrapped in a pair that puts the strides back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.graph.values import has_backward


def _pack(pack: Callable[[Tensor], Any], tensor: Tensor) -> tuple[Any, tuple[int, ...]]:
    return pack(tensor), tensor.stride()


@internals.never_compiled_alone  # backward may be called from a compiled function
def _unpack(unpack: Callable[[Any], Tensor], packed: tuple[Any, tuple[int, ...]]) -> Tensor:
    tensor, strides = unpack(packed[0]), packed[1]
    if tensor.stride() == strides:
        return tensor
    restored = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)  # of an expanded tensor
    restored[distinct].copy_(tensor.detach()[distinct])
    return restored


def keep_saved_strides(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `compiled` so that backward gets the strides that forward saved.

    Always wrap: Dynamo does not guard on saved-tensor hooks.
    """

    def call(*given: Any) -> Any:
        if (hooks := internals.saved_tensor_hooks()) is None:
            return compiled(*given)
        with saved_tensors_hooks(partial(_pack, hooks[0]), partial(_unpack, hooks[1])):
            return compiled(*given)

    internals.store_as(call, compiled)
    return call if has_backward(module.graph) else compiled
