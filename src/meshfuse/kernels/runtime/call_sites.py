"""One call of an operator in Inductor's code, where no size is symbolic.

Only its pointers change from run to run. So a call site keeps its tape (see `replay`), and reads no
shape or stride. It also takes Inductor's buffers as they are, and not the views of them that the
operator is written for, since making a view takes as long as allocating a tensor.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, or_
from typing import Any

from torch import Tensor

from meshfuse import internals
from meshfuse.kernels.runtime.replay import Replayed, Tape

_address = Tensor.data_ptr


class CallSite:
    """Each tensor among the arguments is a view of a buffer. `names` tell which are the same.

    Generated code tries `play(*buffers)`. If that gives None, it calls `run(buffers, *arguments)`.
    """

    def __init__(
        self, operator: Callable[..., Any], replayed: Replayed | None, names: Sequence[str]
    ) -> None:
        self._operator, self._replayed, self._names = operator, replayed, names
        self._known: tuple[Tape, list[int], int] | None = None  # with the views' offsets, and a GPU

    def play(self, *buffers: Tensor) -> Any:
        if self._known is None:
            return None
        tape, offsets, device = self._known
        addresses = [*map(_address, buffers)]
        if reduce(or_, addresses) & 15 or device != internals.current_gpu():
            return None
        return tape.play([None, *map(add, addresses, offsets)], device)

    def run(self, buffers: Sequence[Tensor], *arguments: Any) -> Any:
        result = self._operator(*arguments)
        if self._replayed is None or self._known is not None:
            return result
        device, addresses = buffers[0].get_device(), [*map(_address, buffers)]
        tape, (_, *pointers) = self._replayed.tape_for(device, arguments)
        offsets = [view - whole for view, whole in zip(pointers, addresses, strict=True)]
        # A tape must not rely on what holds only for this run: that two buffers share their memory,
        # or that a buffer is misaligned. An empty view has no address at all.
        is_general = len(set(pointers)) == len(set(zip(self._names, offsets, strict=True)))
        if tape and is_general and all(pointers) and not reduce(or_, addresses) & 15:
            self._known = tape, offsets, device
        return result
