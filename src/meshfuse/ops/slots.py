"""What a row program's forward hands to its backward.

A program numbers its tensors by *slots*: the operands, then the results' gradients, then what its
stages write.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from meshfuse.ops.plan import Plan


def save_slots(
    ctx: Any,
    operands: Sequence[Tensor],
    plans: Sequence[Tensor],
    slots: dict[int, Tensor],
    read: set[int],
) -> None:
    """Save the plans, the slots that backward will `read`, and each operand's shape and dtype."""
    ctx.saved_slots = sorted(read & slots.keys())
    ctx.operands = [(operand.shape, operand.dtype) for operand in operands]
    ctx.save_for_backward(*plans, *(slots[slot] for slot in ctx.saved_slots))


def restore_slots(ctx: Any, grads: Sequence[Tensor]) -> tuple[list[Plan], dict[int, Tensor]]:
    """The plans, and the saved slots with the results' gradients."""
    saved = ctx.saved_tensors
    count = len(saved) - len(ctx.saved_slots)
    slots = dict(zip(ctx.saved_slots, saved[count:], strict=True))
    return Plan.each(saved[:count]), slots | dict(enumerate(grads, len(ctx.operands)))
