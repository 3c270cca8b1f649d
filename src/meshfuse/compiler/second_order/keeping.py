"""Holding the inputs of a compiled call, in case its backward is asked for `create_graph=True`.

The compiled backward saves only what a first derivative needs. To hold every input as well would
cost memory in programs that never ask. So an input is kept in one of three ways:

- It is *held* if it is small, or if the graph has been asked before.
- If it descends from coordinates, asking is likely. It is then held, unless it is the result of
  another compiled call, which can *compute it again*.
- Otherwise it is referred to *weakly*, which serves while the caller or autograd has it.
"""

import math
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, ClassVar
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from meshfuse import internals
from meshfuse.compiler.second_order.replay import Replay, refusal
from meshfuse.internals import write_count

# Inputs of up to this many bytes together, without the parameters, are always held.
SMALL_BYTES = 256 << 10
# After a graph's first call, at most this many of autograd's nodes are searched for coordinates.
SEARCH_LIMIT = 32
KEPT = "meshfuse_kept"  # the attribute of a compiled backward's node that has its `Kept`

# Of one call: whether its inputs descend from coordinates, if anyone has looked; its `Keeper`; its
# inputs and masks, each kept in its way; how often each input had been written; and the same for
# each result, if the call can be repeated. A named tuple would take much of the time allowed.
Kept = tuple[bool | None, "Keeper", Sequence[Any], list[int], list[int] | None]


class _Recomputed:
    """In the place of a result of an earlier compiled call: its history, without its memory."""

    __slots__ = "position", "source", "tensor"

    def __init__(self, tensor: Tensor, source: Kept, position: int) -> None:
        self.tensor, self.position = internals.history_alone(tensor), position
        self.source: Kept | None = source  # until `tensor` has its values again

    def restore(self) -> None:
        """With a stack of its own, since a model may have hundreds of graphs."""
        pending = [self]
        while pending:
            if (source := (last := pending[-1]).source) is None:
                pending.pop()
            elif earlier := [e for e in source[2] if type(e) is _Recomputed and e.source]:
                pending += earlier
            else:
                last.tensor.data, last.source = source[1].repeat(source)[last.position], None


def _descend_from_coordinates(pending: list[Any], limit: float) -> bool | None:
    """Whether autograd's nodes lead to a leaf that is no parameter, as positions are.

    None if `limit` nodes do not tell.
    """
    seen = set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if len(seen) > limit:
            return None
        known = (getattr(node, KEPT, None) or [None])[0]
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
        self.holds = False  # for every call: the graph was asked, or its inputs are always small
        self._may_be_small = True
        self._is_first, self._from_coordinates = True, False  # what the first call's search found
        # Positions among the inputs. The first call shows which of these the graph does write to.
        self.written = [at for at in replay.overwritten if at not in replay.tallies]
        self._data: list[int] = []  # the unwritten tensors that are no parameters
        self._sized: list[int] = []  # all tensors that are no parameters
        self._flowing: list[int] = []  # those of them that need a gradient
        self._unsaved: list[int] = []  # and of these, those that backward does not keep anyway
        self._before: list[tuple[int, int, Any]] = []  # from `prepare` to `learn`
        self._is_counted: list[bool] = []  # of each input: is it unwritten, and counts its writes
        self._own: list[int] = []  # positions among the results: the large ones that are no views
        self._by_number: dict[int, int] = {}  # their place in that list, by their `output_nr`

    def prepare(self, given: Sequence[Any]) -> None:
        """Before the first call."""
        self._sized = [at for at in self._replay.tensors if not isinstance(given[at], Parameter)]
        self._flowing = [at for at in self._sized if given[at].requires_grad]
        # A leaf's node holds it too, so that is made now and kept until the second count.
        edges = [get_gradient_edge(given[at]) for at in self._flowing]
        users = (internals.memory_users(given[at]) for at in self._flowing)
        self._before = [*zip(self._flowing, users, edges, strict=True)]

    def learn(
        self, given: Sequence[Any], written: Collection[int | None], own: dict[int, Any]
    ) -> None:
        """From the first call, after it has run. `own` are its results, less any views."""
        self._is_first = False
        self.written = [at for at in self.written if at in written]
        changing = {*self.written, *self._replay.tallies}
        unwritten = [at for at in self._replay.tensors if at not in changing]
        self._data = [at for at in unwritten if not isinstance(given[at], Parameter)]
        before, self._before = self._before, []
        self._unsaved = [
            at for at, users, _ in before if internals.memory_users(given[at]) <= users
        ]
        counted = {at for at in unwritten if not given[at].is_inference()}
        self._is_counted = [at in counted for at in range(len(given))]
        if self._replay.has_fixed_sizes:
            own = {at: result for at, result in own.items() if result.nbytes > SMALL_BYTES}
        self._own = [*own]
        self._by_number = {result.output_nr: at for at, result in enumerate(own.values())}
        if self._replay.has_fixed_sizes:
            self.holds, self._may_be_small = self._is_small(given), False

    def _is_small(self, given: Sequence[Any]) -> bool:
        size = 0
        for at in self._sized:
            size += given[at].numel() * given[at].itemsize
        return size <= SMALL_BYTES

    def survey(self, given: Sequence[Any]) -> bool | None:
        """None if the inputs are held in any case, and else whether they come from coordinates."""
        if self.holds or self.holds_always or (self._may_be_small and self._is_small(given)):
            return None
        unknown = []
        for at in self._flowing:
            if (node := given[at].grad_fn) is None:  # a leaf that is no parameter
                break
            if (kept := getattr(node, KEPT, None)) is None or kept[0] is None:
                unknown.append(node)
            elif kept[0]:
                break
        else:
            limit = math.inf if self._is_first else SEARCH_LIMIT
            found = _descend_from_coordinates(unknown, limit) if unknown else False
            if self._is_first:
                self._from_coordinates = bool(found)
            return self._from_coordinates if found is None else found
        self._from_coordinates |= self._is_first
        return True

    def copy_written(self, given: Sequence[Any], from_coordinates: bool | None) -> dict[int, Any]:
        """Before a call, what it will overwrite."""
        with torch.enable_grad():
            return {
                at: None if from_coordinates is False else given[at].clone() for at in self.written
            }

    def keep(
        self, values: Sequence[Any], results: Sequence[Any], from_coordinates: bool | None
    ) -> Kept:
        """After a call. `values` are its inputs as they were, and then its masks."""
        counts = [*map(write_count, compress(values, self._is_counted))]
        if from_coordinates is False:
            values = [*values]
            for at in self._data:
                values[at] = ref(values[at])
            if self._masks:
                # A hook on saved tensors, as of a checkpoint, is there to free the masks too.
                is_hooked = internals.saved_tensor_hooks() is not None
                for at, is_saved in enumerate(self._masks, len(values) - len(self._masks)):
                    values[at] = values[at] if is_saved and not is_hooked else ref(values[at])
            return False, self, values, counts, None
        if from_coordinates:
            values = [*values]
            for at in self._flowing if internals.saved_tensor_hooks() else self._unsaved:
                source = getattr((each := values[at]).grad_fn, KEPT, None)
                if source and (position := source[1].position_of(each, source)) is not None:
                    values[at] = _Recomputed(each, source, position)
        of_results = self._own and [write_count(results[at]) for at in self._own]
        return from_coordinates, self, values, counts, of_results

    def position_of(self, result: Tensor, kept: Kept) -> int | None:
        """Where a result of one of our calls is among them, if `repeat` would give its values."""
        at, counts = self._by_number.get(result.output_nr), kept[4]
        if at is None or counts is None or self._replay.obstacle:
            return None
        return self._own[at] if counts[at] == write_count(result) else None

    def repeat(self, kept: Kept) -> Sequence[Any]:
        """The results of a call."""
        return self._replay.results(self.recall(kept, as_they_were=True))

    def recall(self, kept: Kept | None, *, as_they_were: bool) -> list[Any]:
        """The inputs and the masks of a call."""
        self.holds = True
        if kept is None:
            raise refusal(
                "an earlier backward has freed it", "Give that backward retain_graph=True."
            )
        _, _, held, counts, _ = kept
        values = [*map(_value_of, held)]
        tensors = [*self._data, *self.written, *range(len(held) - len(self._masks), len(held))]
        if any(values[at] is None for at in tensors):
            Keeper.holds_always = True
            raise refusal(
                "one of its inputs was not kept, since nothing pointed to a second derivative",
                "Inputs are kept from now on, so run the step again. They are kept from the start "
                "if one of the model's arguments has requires_grad=True.",
            )
        is_modified = any(
            type(each) is not _Recomputed and write_count(_value_of(each)) != count
            for each, count in zip(compress(held, self._is_counted), counts, strict=True)
        )
        if as_they_were and is_modified:
            raise refusal(
                "one of its inputs has been modified by an inplace operation since the call",
                "Clone that tensor before you write to it.",
            )
        return values


def _value_of(kept: Any) -> Any:
    if type(kept) is _Recomputed:
        kept.restore()
        return kept.tensor
    return internals.revived(kept) if type(kept) is ref else kept
