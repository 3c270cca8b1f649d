"""Cutting a row program into stages, and choosing what they keep and what they compute again.

A stage is one kernel: it walks the segments of one index. A value that reads a segment's reduction
has to wait for the next stage, so softmax attention is three: the scores and their maximum, the sum
of the exponentials, and the weighted sum. In backward, each gathered table's gradient is a sum over
the segments of the index that gathered it.

One policy decides what passes from a stage to a later one, backward's included. Reductions over
segments are kept. Thin values of an edge, such as a score for each head, are kept if computing them
again would read more. Whole rows of an edge are computed again, and so never reach memory.

What a maximum or minimum is taken of has to have the same bits in every stage, or no row would
equal the result. So sums over features that lead to one are kept, since another kernel might add in
another order. Stages that repeat the work after those sums fuse no multiply-adds.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshfuse.rows.program import STEPS, Output, Program, Source, Value
from meshfuse.rows.segments import RECEIVERS

THIN = 8  # a value is thin if the widest has this many times its elements
TYPICAL_DEGREE = 4  # edges a segment, assumed when choosing the index to walk
SEVERAL_WARPS = 1024  # a row of this many elements takes four
KEPT_DTYPE = "float32"
_EXTREMES = ("max", "min", "segment_max", "segment_min")


class Stage(NamedTuple):
    """What a kernel computes. A load's source may also be "segment": the row that is walked."""

    values: tuple[Value, ...]
    outputs: tuple[Output, ...]
    is_precise: bool  # whether float32's accuracy is needed
    is_exact: bool  # whether another stage has to compute the same bits, to compare with a maximum


class Launch(NamedTuple):
    """A stage, and where its tensors are. Slots number the operands, and then all later tensors."""

    stage: str
    walked: int  # the index whose segments it walks
    others: tuple[int, ...]  # the indices that it gathers by
    operands: tuple[int, ...]
    outputs: tuple[int, ...]


class Schedule(NamedTuple):
    forward: tuple[Launch, ...]
    backward: tuple[Launch, ...]
    results: tuple[int, ...]  # the slot of each of forward's outputs
    gradients: tuple[int, ...]  # and of backward's


def as_tuples(parsed: Any) -> Any:
    return tuple(map(as_tuples, parsed)) if isinstance(parsed, list) else parsed


@functools.lru_cache(1024)
def read_stage(text: str) -> Stage:
    values, outputs, *flags = as_tuples(json.loads(text))
    return Stage(tuple(Value(*v) for v in values), tuple(Output(*o) for o in outputs), *flags)


def read_schedule(parsed: Any) -> Schedule:
    *phases, results, gradients = as_tuples(parsed)
    forward, backward = (tuple(Launch(*launch) for launch in phase) for phase in phases)
    return Schedule(forward, backward, results, gradients)


@dataclass
class _Walk:
    """A stage while it is planned."""

    index: int
    outputs: dict[int, Output] = field(default_factory=dict)  # by slot
    computes: set[int] = field(default_factory=set)
    loads: dict[int, tuple[int, Source]] = field(default_factory=dict)  # by value


class _Planner:
    def __init__(self, program: Program, first_slot: int, outputs: Sequence[Output]) -> None:
        self._program, self._next_slot = program, first_slot
        self._kept: dict[int, tuple[int, Source]] = {}
        self._walks: list[_Walk] = []
        values = [program[at] for at in program.cone(output.value for output in outputs)]
        self._widest = max(value.size for value in values)
        shapes = {value.shape for value in values if value.size == self._widest}
        self._head_shapes = {shape[1:] for shape in shapes if shape[1:] != shape[:-1]}
        # For each maximum or minimum, the work from the reductions before it to its operand.
        self._compared = [
            set(program.cone(value.operands, lambda at: program[at].is_reduction))
            for value in values
            if value.op in _EXTREMES
        ]

    def _write(self, walk: _Walk, output: Output) -> int:
        walk.outputs[slot := self._next_slot] = output
        self._next_slot += 1
        return slot

    def _place(self, position: int) -> tuple[int, Source] | None:
        value = self._program[position]
        return value.detail if value.op == "load" else self._kept.get(position)

    def _cone(self, *positions: int) -> list[int]:
        return self._program.cone(positions, self._kept.__contains__)

    def _inputs_of(self, output: Output) -> tuple[int, ...]:
        is_reduced = output.kind == "segments"
        return self._program[output.value].operands if is_reduced else (output.value,)

    def _is_worth_keeping(self, position: int, index: int) -> bool:
        value = self._program[position]
        if value.op == "sum" and any(position in work for work in self._compared):
            return True
        # A mean over many heads is small beside the widest value, but it is still a whole row.
        is_thin = value.size * THIN <= self._widest and value.shape not in self._head_shapes
        if not is_thin or not value.is_pointwise:
            return is_thin and value.is_reduction
        places = {at: place for at in self._cone(position) if (place := self._place(at))}
        reads = [at for at, (_, source) in places.items() if source not in (index, "parameter")]
        read = sum(self._program[at].size for at in reads)
        return read > value.size and not self._program.is_boolean(position)

    def _fill(self, walk: _Walk) -> None:
        """Find what `walk` computes, and have earlier ones write what it should load instead."""
        pending = [at for output in walk.outputs.values() for at in self._inputs_of(output)]
        while pending:
            pending.sort()  # later values first, so that the last of a chain is the one kept
            if (position := pending.pop()) in walk.computes or position in walk.loads:
                continue
            maker = next((w for w in reversed(self._walks) if position in w.computes), None)
            if maker and not self._place(position) and self._is_worth_keeping(position, walk.index):
                slot = self._write(maker, Output(position, "edges", KEPT_DTYPE))
                self._kept[position] = slot, "edge"
            if place := self._place(position):
                walk.loads[position] = place
            else:
                walk.computes.add(position)
                pending += self._program[position].operands
        self._walks.append(walk)
        for slot, output in walk.outputs.items():
            value = self._program[output.value]
            is_unrounded = output.dtype == KEPT_DTYPE or value.op in ("segment_max", "segment_min")
            if output.kind == "segments" and is_unrounded:
                self._kept.setdefault(output.value, (slot, walk.index))

    def _reductions_before(self, outputs: Sequence[Output]) -> list[int]:
        cone = self._cone(*(at for output in outputs for at in self._inputs_of(output)))
        return [at for at in cone if self._program[at].is_over_segments and at not in self._kept]

    def plan(self, outputs: Sequence[Output]) -> tuple[list[_Walk], list[int]]:
        """The walks that write `outputs`, and the slots that they write them to."""
        first = len(self._walks)
        while waiting := self._reductions_before(outputs):
            walk = _Walk(RECEIVERS)
            for output in (Output(at, "segments", KEPT_DTYPE) for at in waiting):
                if not self._reductions_before([output]):
                    self._write(walk, output)
            self._fill(walk)
        # The outputs themselves come last, in one walk for each index.
        reduced: dict[int, list[int]] = defaultdict(list)
        for output in outputs:
            if output.kind == "segments":
                reduced[self._program[output.value].detail[0]] += self._inputs_of(output)
        cones = {
            index: set(self._cone(*reduced[index])) for index in sorted(reduced) or [RECEIVERS]
        }
        apart = self._thin_outputs(outputs)
        walks = {(index, is_thin): _Walk(index) for index in cones for is_thin in (True, False)}
        slots = [self._write(walks[self._index_for(o, cones), o in apart], o) for o in outputs]
        for walk in walks.values():
            if walk.outputs:
                self._fill(walk)
        return self._walks[first:], slots

    def _thin_outputs(self, outputs: Sequence[Output]) -> list[Output]:
        """Those that need no wide value, if they are better off in a walk of their own.

        Several warps share a wide row, and they would all wait for each other at every sum over
        its heads. In attention's backward with 16 heads of 64, two walks take 0.7 of one's time.
        """

        def is_loaded(at: int) -> bool:
            is_made = any(at in walk.computes for walk in self._walks)
            return at in self._kept or (is_made and self._is_worth_keeping(at, RECEIVERS))

        program = self._program
        cones = {
            o: [program[at] for at in program.cone(self._inputs_of(o), is_loaded)] for o in outputs
        }
        thin = [o for o in outputs if 4 * max(value.size for value in cones[o]) <= self._widest]
        sums_heads = any(v.op == "sum" and 0 in v.detail for o in thin for v in cones[o])
        return thin if sums_heads and self._widest >= SEVERAL_WARPS else []

    def _index_for(self, output: Output, cones: dict[int, set[int]]) -> int:
        """Any walk meets every edge once, so take the one that has the least more to load."""
        if output.kind == "segments":
            return self._program[output.value].detail[0]
        places = {at: place for at in self._cone(output.value) if (place := self._place(at))}

        def elements(index: int) -> float:
            more = (at for at in places if at not in cones[index])
            # A segment's row is loaded once for all its edges, and a parameter once for all.
            shared = {index: 1 / TYPICAL_DEGREE, "parameter": 0}
            return sum(self._program[at].size * shared.get(places[at][1], 1) for at in more)

        return min(cones, key=elements)

    def is_exact(self, walk: _Walk) -> bool:
        """Whether it computes a maximum's operand, some of which two walks compute."""
        return any(
            sum(at in each.computes for each in self._walks) > 1
            for work in self._compared
            if not work.isdisjoint(at for at in walk.computes if self._program[at].is_pointwise)
            for at in work
            if self._program[at].is_pointwise
        )


def _launch(program: Program, walk: _Walk, is_precise: bool, is_exact: bool) -> Launch:
    """Numbers the walk's values, tensors and indices from zero, so equal stages are equal text."""
    reduced = [o.value for o in walk.outputs.values() if o.kind == "segments"]
    values: list[Value] = []
    positions: dict[int, int] = {}
    operands: dict[int, int] = {}
    others: dict[int, int] = {}
    for at in sorted({*walk.computes, *walk.loads}):
        value = program[at]
        if at in walk.loads:
            slot, source = walk.loads[at]
            own: str | int = source
            if isinstance(source, int):
                own = "segment" if source == walk.index else others.setdefault(source, len(others))
            value = Value("load", value.shape, (), (operands.setdefault(slot, len(operands)), own))
        positions[at] = len(values)
        values.append(value._replace(operands=tuple(positions[v] for v in value.operands)))
    ends = {at: len(values) + number for number, at in enumerate(dict.fromkeys(reduced))}
    for value in map(program.__getitem__, ends):
        values.append(
            Value(value.op, value.shape, (positions[value.operands[0]],), value.detail[1])
        )
    outputs = tuple(
        output._replace(value=(ends if output.kind == "segments" else positions)[output.value])
        for output in walk.outputs.values()
    )
    text = json.dumps(Stage(tuple(values), outputs, is_precise, is_exact), separators=(",", ":"))
    return Launch(text, walk.index, tuple(others), tuple(operands), tuple(walk.outputs))


def schedule(
    program: Program,
    forward: Sequence[Output],
    backward: Sequence[Output],
    first_slot: int,
    is_precise: bool,
) -> Schedule:
    """The slots below `first_slot` are those that the program's loads name."""
    planner = _Planner(program, first_slot, [*forward, *backward])
    (before, results), (after, gradients) = planner.plan(forward), planner.plan(backward)
    # The last bit of a quotient decides which way it is rounded to a whole number.
    is_precise |= any(program[at].op in STEPS for walk in before for at in walk.computes)
    phases = [
        tuple(_launch(program, walk, is_precise, planner.is_exact(walk)) for walk in walks)
        for walks in (before, after)
    ]
    return Schedule(phases[0], phases[1], tuple(results), tuple(gradients))
