"""Holding the inputs of a compiled call, in case its backward is asked for `create_graph=True`.

The compiled backward saves only what a first derivative needs. To hold every input as well would
cost memory in programs that never ask. So they are held where asking is likely or holding is
cheap, and otherwise only referred to weakly, which serves while the caller or autograd has them.
"""

import math
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from meshfuse import internals
from meshfuse.compiler.second_order.replay import Replay, refusal

# Inputs of up to this many bytes together, without the parameters, are always held.
SMALL_BYTES = 256 << 10
# After a graph's first call, at most this many of autograd's nodes are searched for coordinates.
SEARCH_LIMIT = 32
KEPT = "meshfuse_kept"  # the attribute of a compiled backward's node that has its `Kept`

# Of one call: its inputs and masks, some perhaps as weak references; how often each input had been
# written; and whether they descend from coordinates, if anyone has looked. Making a named tuple
# would take a tenth of the time that all of this may cost.
Kept = tuple[Sequence[Any], list[int], bool | None]


def _descend_from_coordinates(tensors: Iterable[Tensor], limit: float) -> bool | None:
    """Whether one comes from a leaf that needs a gradient and is no parameter, as positions do.

    None if `limit` nodes do not tell.
    """
    pending: list[Any] = []
    seen = set()
    for tensor in tensors:
        if (node := tensor.grad_fn) is not None:
            pending.append(node)
        elif tensor.requires_grad and not isinstance(tensor, Parameter):
            return True
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if len(seen) > limit:
            return None
        *_, known = getattr(node, KEPT, None) or [None]
        if known:
            return True
        if (leaf := getattr(node, "variable", None)) is not None:
            if not isinstance(leaf, Parameter):
                return True
        elif known is None:
            pending += (source for source, _ in node.next_functions)
    return False


class Keeper:
    """Of one compiled graph. Its methods run around every call, so they do little."""

    # Set once an input was missed. The program's other graphs would each miss theirs in turn.
    holds_always: ClassVar[bool] = False

    def __init__(self, replay: Replay, masks: Sequence[bool]) -> None:
        """`masks` says of each dropout's mask whether the compiled backward saves it."""
        self._replay, self._masks = replay, masks
        self._holds = False  # for every call: the graph was asked, or its inputs are always small
        self._is_first, self._from_coordinates = True, False  # what the first call's search found
        # Positions among the inputs. The first call shows which of these the graph does write to.
        self._written = [at for at in replay.overwritten if at not in replay.tallies]
        self._unwritten: list[int] = []
        self._data = replay.tensors  # of those, all but the parameters
        self._counted: list[int] = []  # and all that count their writes

    def learn(self, given: Sequence[Any], written: Collection[int | None]) -> None:
        """From the first call, after it has run."""
        self._is_first = False
        self._written = [at for at in self._written if at in written]
        changing = {*self._written, *self._replay.tallies}
        self._unwritten = [at for at in self._replay.tensors if at not in changing]
        self._data = [at for at in self._unwritten if not isinstance(given[at], Parameter)]
        self._counted = [at for at in self._unwritten if not given[at].is_inference()]
        self._holds = self._replay.has_fixed_sizes and self._is_small(given)

    def _is_small(self, given: Sequence[Any]) -> bool:
        size = 0
        for at in self._data + self._written:
            if not isinstance(each := given[at], Parameter):
                size += each.numel() * each.itemsize
        return size <= SMALL_BYTES

    def before(self, given: Sequence[Any]) -> tuple[dict[int, Any], bool, bool | None]:
        """Copies of what the call overwrites, whether to hold the rest, and if for coordinates."""
        holds, found = self._holds or self.holds_always or self._is_small(given), None
        if not holds:
            data = [given[at] for at in self._data + self._written]
            found = _descend_from_coordinates(data, math.inf if self._is_first else SEARCH_LIMIT)
            if self._is_first:
                self._from_coordinates = bool(found)
            holds = found = self._from_coordinates if found is None else found
        if not self._written:
            return {}, holds, found
        with torch.enable_grad():
            return {at: given[at].clone() if holds else None for at in self._written}, holds, found

    def after(
        self,
        given: Sequence[Any],
        masks: Sequence[Tensor],
        copies: dict[int, Any],
        holds: bool,
        from_coordinates: bool | None,
    ) -> Kept:
        values = [*given, *masks]
        for at in self._written:
            values[at] = copies[at]
        if not holds:
            for at in self._data:
                values[at] = weakref.ref(values[at])
            for at, is_saved in enumerate(self._masks, len(given)):
                # A hook on saved tensors, as of a checkpoint, is there to free the masks too.
                if not is_saved or internals.saved_tensor_hooks() is not None:
                    values[at] = weakref.ref(values[at])
        counts = [*map(internals.write_count, map(given.__getitem__, self._counted))]
        return values, counts, from_coordinates

    def recall(self, kept: Kept | None, *, as_they_were: bool) -> list[Any]:
        """The inputs and the masks of a call."""
        self._holds = True
        if kept is None:
            raise refusal(
                "an earlier backward has freed it", "Give that backward retain_graph=True."
            )
        held, counts, _ = kept
        values = [internals.revived(each) if type(each) is weakref.ref else each for each in held]
        tensors = [*self._data, *self._written, *range(len(held) - len(self._masks), len(held))]
        if any(values[at] is None for at in tensors):
            Keeper.holds_always = True
            raise refusal(
                "one of its inputs was not kept, since nothing pointed to a second derivative",
                "Inputs are kept from now on, so run the step again. They are kept from the start "
                "if one of the model's arguments has requires_grad=True.",
            )
        if as_they_were and [internals.write_count(values[at]) for at in self._counted] != counts:
            raise refusal(
                "one of its inputs has been modified by an inplace operation since the call",
                "Clone that tensor before you write to it.",
            )
        return values
