"""`element_blocks`: pointwise work, gathers and small matmuls on a mesh's elements, as one kernel.

It has no gradient. The rule declines where one is needed.
"""

import torch
from torch import Tensor

from meshfuse.ops.registration import kernel_operator
from meshfuse.rows.elements.schedule import read_block
from meshfuse.rows.program import Shape


def _allocate(operands: list[Tensor], program: str) -> tuple[Tensor, ...]:
    block = read_block(program)
    dtype = getattr(torch, block.dtype)
    return tuple(operands[0].new_empty_strided(*layout, dtype=dtype) for layout in block.results)


def _with_strides(operand: Tensor, strides: Shape) -> Tensor:
    """The kernel has its operands' strides compiled in. Inductor is free to choose others."""
    axes = list(zip(operand.shape, operand.stride(), strides, strict=True))
    if all(size == 1 or actual == wanted for size, actual, wanted in axes):
        return operand
    distinct = operand[tuple(slice(None if wanted else 1) for wanted in strides)]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)


@kernel_operator("(Tensor[] operands, str program) -> Tensor[]", _allocate)
def element_blocks(results: tuple[Tensor, ...], operands: list[Tensor], program: str) -> None:
    from meshfuse.kernels.graph.elements import run_blocks

    run_blocks(program, [*map(_with_strides, operands, read_block(program).strides)], results)


@kernel_operator(
    "(Tensor[] indices, SymInt size, bool wraps) -> Tensor",
    lambda indices, size, wraps: indices[0].new_empty(size, dtype=torch.int32),
)
def slot_writers(writers: Tensor, indices: list[Tensor], size: int, wraps: bool) -> None:
    """The inverse of a chain of scatters: the row that each slot ends up with, or -1."""
    from meshfuse.kernels.graph.last_writer import last_writer

    last_writer([index.contiguous() for index in indices], writers, clear=True, wraps=wraps)
