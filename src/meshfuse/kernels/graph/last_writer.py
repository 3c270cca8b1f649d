"""For each target of a scatter, the last row that names it."""

import itertools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch

BLOCK = 512


@triton.jit(do_not_specialize=["rows", "size"])
def last_writer_kernel(
    indices: tl.tuple,
    last: tl.tensor,
    starts: tl.tuple,
    rows: tl.tensor,
    size: tl.tensor,
    STEP: tl.constexpr,
    WRAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if STEP == "clear":
        tl.store(last + row, -1, row < size)
    else:
        index = indices[0] + row
        for piece in tl.static_range(1, len(indices)):
            index = tl.where(row < starts[piece], index, indices[piece] + (row - starts[piece]))
        target = tl.load(index, row < rows, other=0)
        if WRAPS:
            target = tl.where(target < 0, target + size, target)
        is_inside = (target >= 0) & (target < size)
        tl.device_assert(is_inside, "meshfuse: index out of range", row < rows)
        if STEP == "any":
            tl.store(last + target, row, is_inside & (row < rows))
        else:  # a maximum of integers is the same in any order
            own = row.to(last.dtype.element_ty)
            tl.atomic_max(last + target, own, is_inside & (row < rows), sem="relaxed")


def last_writer(
    indices: Sequence[Tensor], last: Tensor, *, clear: bool = False, wraps: bool = False
) -> None:
    """Rows are counted through all `indices`. A first launch gives the maximum its start.

    With `clear`, targets that no row names get -1. Otherwise they are not written, which is faster
    where there are few rows. With `wraps`, a negative index counts from the end.
    """
    *starts, rows = 0, *itertools.accumulate(map(len, indices))
    tensors, counts = (tuple(indices), last), (tuple(starts), rows, len(last))
    for step in ("clear" if clear else "any", "greatest"):
        programs = ceil_div(len(last) if step == "clear" else rows, BLOCK)
        launch(last_writer_kernel, programs, tensors, counts, (step, wraps, BLOCK), debug=True)
