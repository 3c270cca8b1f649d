"""The index that the offsets of consecutive segments stand for: [0, 2, 2, 3] is [0, 0, 2]."""

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.ops.registration import kernel_operator


@kernel_operator(
    "(Tensor offsets, SymInt rows, bool covers, bool waits) -> Tensor",
    lambda offsets, rows, covers, waits: offsets.new_empty(rows, dtype=torch.int64),
    only_launches=False,
)
def segment_index(index: Tensor, offsets: Tensor, rows: int, covers: bool, waits: bool) -> None:
    """The segment of each row, after a check of the offsets.

    With `covers`, the segments have to hold every row, and only their lengths count. Without, a row
    outside them gets the number after the last segment's. With `waits`, bad offsets raise on the
    host instead of failing an assertion on the device.
    """
    offsets = offsets - offsets[0] if covers else offsets.contiguous()
    first, last = offsets[0], offsets[-1]
    fits = last == rows if covers else (first >= 0) & (last <= rows)
    is_valid = fits & (offsets.diff() >= 0).all()
    internals.assert_on_device(
        is_valid.cpu() if waits else is_valid,
        f"meshfuse: a segment has a negative length, or the segments do not fit {rows} rows",
    )
    positions = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    torch.searchsorted(offsets[1:], positions, right=True, out=index)
    if not covers:
        index.masked_fill_(positions < first, len(offsets) - 1)
