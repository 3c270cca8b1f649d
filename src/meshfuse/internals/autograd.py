"""Autograd and `torch.func`, and what AOTAutograd knows of the graph being compiled."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from meshfuse.internals.dynamo import never_compiled_alone


def result_positions(forward: fx.GraphModule) -> Sequence[int]:
    """Which outputs of a forward graph the program gets. Backward gets the others."""
    positions: Sequence[int] = forward.graph.output_node().meta.get("user_visible_output_idxs", ())
    return positions


def _autograd_metadata() -> Any:
    """What AOTAutograd knows of the graph that is being compiled."""
    return torch._guards.TracingContext.get().fw_metadata


def results_alias_inputs() -> dict[int, bool]:
    """Map the position of each result of a forward graph to whether it views an input in eager.

    AOTAutograd makes those results anew, from the input.
    """
    known = _autograd_metadata()
    first = len(known.tokens) + known.num_mutated_inp_runtime_indices
    kinds = enumerate((info.output_type.name for info in known.output_info), first)
    return {at: kind in ("alias_of_input", "is_input") for at, kind in kinds}


def donated_buffers() -> list[int] | None:
    """AOTAutograd's own list of the saved tensors whose memory backward may reuse."""
    donated: list[int] | None = _autograd_metadata().bw_donated_idxs
    return donated


def saved_tensor_hooks() -> Any:
    """The innermost pair of functions to pack and unpack, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    from torch.autograd import forward_ad

    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for a batch, as the gradients of a vectorised Jacobian do."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


# The number that autograd's next node on this thread will get.
next_node_number: Any = torch._C._autograd._get_sequence_nr
# How often a tensor has been written. One from inference mode keeps no count.
write_count = operator.attrgetter("_version")


def compiled_backward(tensors: Iterable[Any], first: int) -> Any:
    """The node that AOTAutograd made for the call that gave or wrote these tensors, or None.

    `first` was the `next_node_number` before that call. Views and copies may lie on the way.
    """
    pending = [each.grad_fn for each in tensors if isinstance(each, torch.Tensor)]
    while pending:
        node = pending.pop()
        if node is not None and node._sequence_nr() >= first:
            if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
                return node
            pending += (source for source, _ in node.next_functions)
    return None


def divert_backward(node: Any, divert: Callable[..., Any], attribute: str) -> None:
    """Have each backward of this compiled graph that runs with gradients on call `divert` instead.

    That gets the node, the gradients, and the compiled backward as a function of those two. The
    node's `attribute` is freed when its saved tensors are.
    """
    function = node._forward_cls
    original, is_boxed = function.backward, getattr(function, "boxed_grads_call", False)
    is_grad_enabled = torch.is_grad_enabled
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph

    def run(context: Any, gradients: Sequence[Any]) -> Any:
        return original(context, list(gradients)) if is_boxed else original(context, *gradients)

    def backward(context: Any, *gradients: Any) -> Any:
        found = None
        if is_grad_enabled():
            found = divert(context, gradients[0] if is_boxed else gradients, run)
        if not keeps_graph():
            setattr(context, attribute, None)
        return original(context, *gradients) if found is None else found

    function.backward = staticmethod(never_compiled_alone(backward))


class Slot(NamedTuple):
    """What one of the gradients that a compiled backward is given belongs to."""

    kind: Literal["written input", "result", "base of result"]
    position: int


def gradient_slots(node: Any) -> list[Slot | None]:
    """One for each gradient that `node` is given; None where it ignores that gradient."""
    known = node._forward_cls.metadata
    slots: list[Slot | None] = [
        Slot("written input", at) if known.input_info[at].mutates_data else None
        for at in known.mutated_inp_runtime_indices
    ]
    bases: dict[int, Slot] = {}
    for at, result in enumerate(known.output_info):
        kind = result.output_type.name
        is_own = kind in ("non_alias", "unsafe_view_alias", "custom_function_view")
        slots.append(Slot("result", at) if is_own and result.requires_grad else None)
        if kind == "alias_of_intermediate_save_as_output":
            bases[result.base_idx] = Slot("base of result", at)
    return slots + [bases[at] for at in range(known.num_intermediate_bases)]


def inputs_written(node: Any) -> list[bool]:
    """For each argument of the compiled call, whether it writes to it."""
    return [each.mutates_data for each in node._forward_cls.metadata.input_info]


def gradients_wanted(node: Any) -> list[bool]:
    """For each argument of the compiled call, whether the running backward reads its gradient."""

    def is_read(source: Any) -> bool:
        try:
            return bool(torch._C._will_engine_execute_node(source))
        except RuntimeError as error:  # it refuses just the leaves that `autograd.grad` asks for
            if "leaf node" not in str(error):
                raise
            return True

    sources = (source for source, _ in node.next_functions if source is not None)
    return [needs and is_read(next(sources)) for needs in node.needs_input_grad]


def view_base(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


# Unlike other views, it does not keep the tensor alive.
_unlinked_view: Any = torch.ops.aten._unsafe_view.default._op
_NOTHING = torch.empty(0, device="cpu")


def history_alone(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose gradient flows to `tensor`, and that has no values until its `data` is set."""
    twin: torch.Tensor = _unlinked_view(tensor, tensor.shape)
    twin.data = _NOTHING
    return twin


def memory_users(tensor: torch.Tensor) -> int:
    """A count that grows when autograd saves the tensor, or a view of it."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    views = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) if is_plain else 0
    return int(views + tensor._use_count())  # type: ignore[attr-defined]


def revived(reference: "weakref.ref[torch.Tensor]") -> torch.Tensor | None:
    """The tensor, if Python or only autograd still holds it."""
    if (tensor := reference()) is not None:
        tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor
