"""Conditions that several rules share. Each raises `Decline` with its reason."""

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.values import elements, is_row_major, tensor
from meshfuse.kernels.runtime.limits import MAX_ROWS, why_no_kernels


def require_regular(*results: Node) -> None:
    """Decline unless the results have known sizes and the layout that new tensors have."""
    for node in results:
        if elements(tensor(node).shape) is None:
            raise Decline("a size depends on the data")
        if not is_row_major(tensor(node)):
            raise Decline("the result is not contiguous, and its strides have to stay")


def require_kernels(*operands: Node) -> None:
    """Decline unless the kernels can take these tensors."""
    for node in operands:
        value = tensor(node)
        if reason := why_no_kernels(value.device, value.dtype):
            raise Decline(reason)
        if (rows := elements(value.shape[:-1])) is None or elements(value.shape) is None:
            raise Decline("a size depends on the data")
        if rows > MAX_ROWS:
            raise Decline(f"{rows:,} rows are more than the kernels' {MAX_ROWS:,}")
        if elements(value.shape[-1:]) == 0:
            raise Decline("the rows are empty")
