"""Autograd and `torch.func`, and what AOTAutograd knows of the graph being compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx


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
