"""For each target of a scatter, the last row that names it."""

import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.runtime.launch import ceil_div, launch

BLOCK = 512


@triton.jit(do_not_specialize=["rows", "size"])
def last_writer_kernel(
    index: tl.tensor,
    last: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    CONTEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target = tl.load(index + row, row < rows, other=0)
    tl.device_assert((target >= 0) & (target < size), "meshfuse: index out of range", row < rows)
    if CONTEST:
        tl.atomic_max(last + target, row, row < rows, sem="relaxed")
    else:
        tl.store(last + target, row, row < rows)


def last_writer(index: Tensor, last: Tensor) -> None:
    """Any row first, and then the greatest. Targets that no row names are not written."""
    counts, programs = (len(index), len(last)), ceil_div(len(index), BLOCK)
    for contest in (False, True):
        launch(last_writer_kernel, programs, (index, last), counts, (contest, BLOCK), debug=True)
