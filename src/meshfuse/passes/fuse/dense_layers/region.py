"""Finding the calls around a dense layer that one row program replaces.

A region grows forward from its first layer, through calls that work row by row and up to sums over
segments. Of the places where it could end, it takes the one that writes the least. It then grows
backward, through whatever only it reads, and up to gathers.
"""

import math
from collections.abc import Callable

from torch.fx import Node

from meshfuse.graph.calls import call_named
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import as_gather, is_float
from meshfuse.graph.values import is_one, is_row_major, is_tensor, same_shape, storages, tensor
from meshfuse.passes.fuse.dense_layers.layers import Layer, as_layer
from meshfuse.passes.fuse.messages.region import Region, reduction_of
from meshfuse.passes.fuse.messages.steps import (
    Kind,
    Step,
    as_step,
    features,
    fits_a_kernel,
    reads_only_shape,
)
from meshfuse.rows.dense.stages import MAX_LAYERS, MAX_TRAINED_NORM, MAX_WEIGHT_BYTES, MAX_WIDTH
from meshfuse.rows.program import squeezed

_LONGEST_WAY_IN = 3  # a layer may read the region through a concatenation and a cast
_NORMS = ("layer_norm", "rms_norm", "softmax", "log_softmax", "normalize")


def is_narrow(node: Node, axis: int, most: int = MAX_WIDTH) -> bool:
    """Whether its rows are vectors, or single numbers, of at most so many elements."""
    if not is_tensor(node) or tensor(node).ndim <= axis:
        return False
    shape = features(node, axis)
    is_vector = len(squeezed(shape)) <= 1 and math.prod(shape) <= most
    return is_vector and fits_a_kernel(node, axis)


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if not reads_only_shape(user, node)]


class Grower:
    def __init__(
        self, first: Node, layer: Layer, effects: Effects, pays: Callable[[list[Layer]], bool]
    ) -> None:
        """`pays` tells whether such layers are worth taking together."""
        self._first, self._layer, self._effects, self._pays = first, layer, effects, pays
        self._steps: dict[Node, Step] = {first: layer}

    def _has_room_for(self, layer: Layer) -> bool:
        layers = [layer, *(step for step in self._steps.values() if isinstance(step, Layer))]
        fits = sum(each.bytes_on_chip for each in layers) <= MAX_WEIGHT_BYTES
        fits = fits and layer.dtype == self._layer.dtype and len(layers) <= MAX_LAYERS
        return fits and self._pays(layers)

    def _step(self, node: Node, axis: int) -> Step | None:
        effects = self._effects
        if not node.op.startswith("call") or not effects.same_mode(node, self._first):
            return None
        if node in effects.transformed or not is_narrow(node, axis):
            return None
        step: Step | None = as_layer(node, effects)
        if isinstance(step, Layer):
            step = step if step.axis == axis and self._has_room_for(step) else None
        elif (step := as_step(node, axis, effects)) and step.kind is Kind.CALL:
            step = step if self._takes_call(node, step) else None
        return step if step and all(is_narrow(*row) for row in step.rows.items()) else None

    def _takes_call(self, node: Node, step: Step) -> bool:
        """The parameters' gradients are summed over all rows, whichever member they belong to."""
        for parameter, count in step.parameters.items():
            value = tensor(parameter)
            if value.requires_grad and not all(map(is_one, value.shape[: -count - 1])):
                return False
        widest = max(math.prod(features(*row)) for row in step.rows.items())
        needs_whole_rows = (
            call_named(node, *_NORMS) or math.prod(features(node, step.axis)) < widest
        )
        is_large = widest > MAX_TRAINED_NORM and tensor(node).requires_grad
        return not (needs_whole_rows and is_large)

    def _sum(self, node: Node) -> Step | None:
        total = reduction_of(node, self._effects)
        if total is None or total.kind not in ("sum", "mean") or total.values not in self._steps:
            return None
        if total.base in self._steps or not self._effects.same_mode(node, self._first):
            return None
        rows = {total.values: total.dim}
        is_of_rows = total.dim == self._layer.axis and is_row_major(tensor(node))
        return Step(Kind.REDUCTION, total.dim, rows, reduction=total) if is_of_rows else None

    def _follower(self, node: Node) -> Step | None:
        """The step of a call that reads the region's rows, as rows."""
        axis, steps = self._layer.axis, self._steps
        if not is_tensor(node):
            return None
        if step := self._sum(node):
            return step
        sizes = (tensor(each).shape[: axis + 1] for each in (node, self._first))
        if not same_shape(*sizes) or (step := self._step(node, axis)) is None:
            return None
        is_misread = any(own != axis for row, own in step.rows.items() if row in steps)
        others = [*step.parameters, *step.weights, *([step.gather.table] if step.gather else [])]
        return None if is_misread or any(other in steps for other in others) else step

    def _grow_forward(self) -> None:
        """It meets the first layer's descendants in order, while any can still join."""
        steps, beyond = self._steps, set[Node]()  # what depends on the region, but is no part of it
        distances = dict.fromkeys(_readers(self._first), 1)  # from the region, of those to be met
        while any(distance <= _LONGEST_WAY_IN for distance in distances.values()):
            distance = distances.pop(node := min(distances))
            layer = as_layer(node, self._effects)
            read = (
                [*layer.rows, *layer.parameters, *layer.weights] if layer else node.all_input_nodes
            )
            is_next = beyond.isdisjoint(read) and not steps.keys().isdisjoint(read)
            if step := self._follower(node) if is_next else None:
                steps[node] = step
            if step and not step.reduction:
                distance = 0
            else:
                beyond.add(node)
            for reader in _readers(node):
                distances[reader] = min(distances.get(reader, distance + 1), distance + 1)

    def _is_read_outside(self, node: Node, steps: dict[Node, Step]) -> bool:
        """A concatenation that a layer skips is still built if another step loads it."""
        loaded = {each for step in steps.values() for each in (*step.rows, *step.parameters)}
        skipped = {each for step in steps.values() for each in step.between}
        skipped -= loaded - steps.keys()
        return any(
            self._is_read_outside(reader, steps) if reader in skipped else reader not in steps
            for reader in _readers(node)
        )

    def _written(self, steps: dict[Node, Step]) -> list[Node]:
        return [n for n, s in steps.items() if not s.reduction and self._is_read_outside(n, steps)]

    def _row_size(self, node: Node) -> int:
        return math.prod(features(node, self._steps[node].axis))

    def _row_bytes(self, nodes: list[Node]) -> int:
        return sum(self._row_size(node) * tensor(node).itemsize for node in nodes)

    def _trim(self) -> None:
        """Keep the most layers; then write the fewest numbers; then keep the most calls."""
        order = list(self._steps.items())

        def cost(count: int) -> tuple[bool, int, int, int]:
            steps = dict(order[:count])
            written = self._written(steps)
            numbers = sum(map(self._row_size, written))
            layers = sum(isinstance(step, Layer) for step in steps.values())
            return not _can_be_results(written), -layers, numbers, -count

        self._steps = dict(order[: min(range(1, len(order) + 1), key=cost)])

    def _leave_weighted_sum(self) -> None:
        """End at the last layer if only a weighted sum of wider rows follows, as under autocast.

        A stage writes the rows that it sums. The rule `messages` reads the layer's result instead.
        """
        order = list(self._steps.items())
        count = max(at for at, (_, step) in enumerate(order, 1) if isinstance(step, Layer))
        head, tail = dict(order[:count]), dict(order[count:])
        summed = [step.reduction.values for step in tail.values() if step.reduction]
        is_weighted = any(call_named(node, "mul") for node in summed)
        if (
            not is_weighted
            or self._written(self._steps)
            or any(call_named(n, *_NORMS) for n in tail)
        ):
            return
        written = self._written(head)
        if _can_be_results(written) and self._row_bytes(written) < self._row_bytes(summed):
            self._steps = head

    def _grow_backward(self) -> set[Node]:
        """Returns the gathers that are taken in although other code reads them too."""
        steps, surviving = self._steps, set()
        axes = {row: axis for step in steps.values() for row, axis in step.rows.items()}
        pending = sorted(axes.keys() - steps.keys())
        while pending:
            node = pending.pop()  # the last one, all of whose readers have been decided on
            is_whole = any(node in step.from_memory for step in steps.values())
            is_shared = is_whole or self._is_read_outside(node, steps)
            may_join = not is_shared or as_gather(node, self._effects)
            step = self._step(node, axes[node]) if may_join else None
            if step is None or (is_shared and not step.gather):
                continue
            if any(axes.setdefault(row, axis) != axis for row, axis in step.rows.items()):
                continue
            steps[node] = step
            surviving |= {node} if is_shared else set()
            pending = sorted({*pending, *step.rows} - steps.keys())
        return surviving

    def region(self) -> Region | None:
        self._grow_forward()
        self._trim()
        self._leave_weighted_sum()
        written = self._written(self._steps)
        surviving = self._grow_backward()
        roots = [step.reduction for step in self._steps.values() if step.reduction]
        steps = dict(sorted(self._steps.items()))
        has_results = (roots or written) and _can_be_results(written)
        return Region(roots, steps, set(), written, surviving) if has_results else None


def _can_be_results(nodes: list[Node]) -> bool:
    """The operator's results are new tensors, each with memory of its own."""
    keys = [key for node in nodes for key in storages(node)]
    is_regular = all(is_float(node) and is_row_major(tensor(node)) for node in nodes)
    return is_regular and len(set(keys)) == len(keys)
