"""Conditions that several rules share. Each raises `Decline` with its reason."""

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.values import elements, is_row_major, tensor
from meshfuse.kernels.runtime.limits import MAX_ROWS, why_no_kernels


def require_known_sizes(*nodes: Node) -> None:
    if any(elements(tensor(node).shape) is None for node in nodes):
        raise Decline("a size depends on the data")


def _require_known_width(node: Node) -> None:
    """The number of rows may depend on the data, as that of a radius graph's edges does."""
    if elements(tensor(node).shape[-1:]) is None:
        raise Decline("the width of a row depends on the data")


def require_regular(*results: Node) -> None:
    """Decline unless the results have a known width and the layout that new tensors have."""
    for node in results:
        _require_known_width(node)
        if not is_row_major(tensor(node)):
            raise Decline("the result is not contiguous, and its strides have to stay")


def require_kernels(*operands: Node) -> None:
    """Decline unless the kernels can take these tensors."""
    for node in operands:
        value = tensor(node)
        if reason := why_no_kernels(value.device, value.dtype):
            raise Decline(reason)
        if value.ndim > 1:  # a vector may have a number for each edge
            _require_known_width(node)
        if (rows := elements(value.shape[:-1]) or 0) > MAX_ROWS:
            raise Decline(f"{rows:,} rows are more than the kernels' {MAX_ROWS:,}")
        if elements(value.shape[-1:]) == 0:
            raise Decline("the rows are empty")
