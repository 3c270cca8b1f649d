"""A compiled backward that is called with gradients on hands its work to a `Replay`.

That is so under `create_graph=True`. Autograd's node stays AOTAutograd's own, so an ordinary
backward passes through no further node.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from meshfuse import internals
from meshfuse.compiler.second_order.keeping import KEPT, Keeper
from meshfuse.compiler.second_order.replay import KEEP_OUT, Product, Replay, refusal
from meshfuse.internals import Slot
from meshfuse.ops.axes import memory_order
from meshfuse.passes.lower.prologue import Prologue


class _Final(torch.autograd.Function):
    """First derivatives of a graph that cannot be replayed. To differentiate them is an error.

    It takes all that they depend on, so that no backward can pass it by and drop a term.
    """

    @staticmethod
    def forward(context: Any, reason: str, gradients: Sequence[Any], *_sources: Any) -> Any:
        context.reason = reason
        return tuple(None if each is None else each.detach() for each in gradients)

    @staticmethod
    def backward(context: Any, *_gradients: Any) -> Any:
        raise refusal(context.reason, KEEP_OUT)


class _Diversion:
    """Of one compiled graph."""

    def __init__(self, replay: Replay, prologue: Prologue, masks: Sequence[bool]) -> None:
        self.replay, self.prologue, self.masks = replay, prologue, masks
        self.keeper = Keeper(replay, masks)
        self.kind: type | None = None  # of autograd's node, once the first call has shown it
        self.result: int | None = None  # the position of a result whose `grad_fn` is that node
        self.is_plain = False  # whether it has such a result, no masks, and overwrites no input
        self.orders: dict[int, list[int]] = {}  # in memory, of the axes of each result's base

    def _positions(self, count: int) -> Sequence[int | None]:
        """Where each argument of the compiled code is among the graph's `count` inputs."""
        kept, joins, _ = self.prologue
        return [*kept, *[None] * len(joins)] if joins else range(count)

    def _learn(self, node: Any, given: Sequence[Any], results: Sequence[Any]) -> None:
        """From the first call that has a backward."""
        self.kind = type(node)
        nodes = [getattr(each, "grad_fn", None) for each in results]
        self.result = nodes.index(node) if node in nodes else None
        # Backward may be called from a compiled function, whose Dynamo would trace this.
        internals.divert_backward(node, torch.compiler.disable(self.differentiate), KEPT)
        for slot in internals.gradient_slots(node):
            if slot is not None and slot.kind == "base of result":
                base = internals.view_base(results[slot.position])
                if base is None or base.grad_fn is not node:
                    self.replay.obstacle = "it returns several views of a tensor that is a view"
                else:
                    self.orders[slot.position] = memory_order(base)
        writes, positions = internals.inputs_written(node), self._positions(len(given))
        own = {at: results[at] for at, each in enumerate(nodes) if each is node}
        own = {at: each for at, each in own.items() if type(each) is torch.Tensor}
        if len(writes) == len(positions):
            self.keeper.learn(given, set(compress(positions, writes)), own)
        else:  # AOTAutograd has merged them
            self.replay.obstacle = "it writes to inputs that share memory"
            self.keeper.learn(given, set(self.replay.overwritten), own)
        self.is_plain = self.result is not None and not self.masks and not self.keeper.written

    def call(self, compiled: Callable[..., Any], given: Sequence[Any]) -> Any:
        if self.kind is None:
            self.keeper.prepare(given)
        from_coordinates = self.keeper.survey(given)
        copies = self.keeper.copy_written(given, from_coordinates)
        first = internals.next_node_number()
        results = compiled(*given)
        node = None if self.result is None else results[self.result].grad_fn
        if node is None or type(node) is not self.kind:
            written = [given[at] for at in self.replay.overwritten]
            node = internals.compiled_backward([*results, *written], first)
            if node is not None and type(node) is not self.kind:
                self._learn(node, given, results)
        count = len(results) - len(self.masks)
        if node is not None:
            values = [*given, *results[count:]]
            for at in self.keeper.written:
                values[at] = copies[at]
            setattr(node, KEPT, self.keeper.keep(values, results, from_coordinates))
        return results[:count]

    def differentiate(self, node: Any, gradients: Sequence[Any], run: Any) -> tuple[Any, ...]:
        """What the compiled backward would return, but with a history."""
        kept = getattr(node, KEPT, None)
        inputs = self.keeper.recall(kept, as_they_were=not self.replay.obstacle)
        if self.replay.obstacle:
            with torch.no_grad():
                plain = run(node, gradients)
            final: tuple[Any, ...] = _Final.apply(self.replay.obstacle, plain, *inputs, *gradients)
            return final
        positions: Any = self._positions(len(inputs) - len(self.masks))
        slots: dict[Slot, Any] = {}
        for slot, gradient in zip(internals.gradient_slots(node), gradients, strict=True):
            if slot is None or gradient is None:
                continue
            if slot.kind == "written input":
                slots[slot._replace(position=positions[slot.position])] = gradient
            elif slot.kind == "base of result":
                slots[slot] = gradient.permute(self.orders[slot.position]).reshape(-1)
            else:
                slots[slot] = gradient
        is_wanted = internals.gradients_wanted(node)
        wanted = tuple(at for at, is_read in zip(positions, is_wanted, strict=True) if is_read)
        found = {}
        if wanted and slots:
            values = self.replay.gradients(Product(tuple(slots), wanted), inputs, [*slots.values()])
            found = dict(zip(wanted, values, strict=True))
        return tuple(map(found.get, positions))


def twice_differentiable(
    compiled: Callable[..., Any], replay: Replay, prologue: Prologue, masks: Sequence[bool]
) -> Callable[..., Any]:
    """Wrap `compiled`, whose last results are the `masks` that `with_masks` describes."""
    diversion = _Diversion(replay, prologue, masks)
    keeper = diversion.keeper

    def call(*given: Any) -> Any:
        if not diversion.is_plain:
            return diversion.call(compiled, given)
        results = compiled(*given)  # the same as there, in fewer steps
        if type(node := results[diversion.result].grad_fn) is diversion.kind:
            setattr(
                node,
                KEPT,
                keeper.keep(given, results, None if keeper.holds else keeper.survey(given)),
            )
        return results

    internals.store_as(call, compiled)
    return call
