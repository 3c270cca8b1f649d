"""Cutting a row program with dense layers into stages, and choosing what forward keeps.

Forward is one stage. Backward has a stage for each layer, last first, since a kernel's registers
hold the gradient of one weight. Each reads the layer's gradient once, for that of its weight and
that of its input, and hands the latter on through memory. A norm's backward needs those registers
too, and so has a stage before them, unless its layer is light. On an H100 at width 128 under
autocast, the norm and the second of two layers take 0.76 ms in one stage and 0.90 in two.

Those stages compute forward's values again, from the layers' results that forward kept. It keeps a
result that is smaller than what it comes from, such as a first layer's: a stage that gathered its
float32 tables again would take 0.98 ms instead of 0.41. It keeps an input only as a narrower copy.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from meshfuse.rows.dense.stages import (
    MAX_JOINED_ROWS,
    MAX_REPEATED_BYTES,
    MAX_REPEATED_LAYERS,
    MAX_SHARED_WIDTH,
    MAX_SUMMED_WEIGHT,
    SHARED_BYTES,
    Stage,
    is_summed_on_chip,
    padded,
    staging_bytes,
    weights_on_chip,
)
from meshfuse.rows.program import LIBRARY, Output, Program, Source, UnsupportedError, Value
from meshfuse.rows.schedule import as_tuples
from meshfuse.rows.segments import RECEIVERS

_LONG = frozenset([*LIBRARY, "cos", "erf", "log", "ndtr", "sin", "sum"])


class Launch(NamedTuple):
    """A stage, and where its tensors are. Slots number the operands, and then all later tensors."""

    stage: str
    indices: tuple[int, ...]  # that it gathers by. With any, it takes the edges in sorted order
    operands: tuple[int, ...]
    outputs: tuple[int, ...]


class Ending(NamedTuple):
    """How an output comes from what the stages wrote."""

    how: Literal["written", "sum", "mean", "outer"]
    slots: tuple[int, ...]
    index: int = RECEIVERS  # type: ignore[assignment]  # of a sum or a mean


class Phase(NamedTuple):
    launches: tuple[Launch, ...]
    endings: tuple[Ending, ...]

    @property
    def reads(self) -> set[int]:
        launched = {slot for launch in self.launches for slot in launch.operands}
        return launched | {slot for ending in self.endings for slot in ending.slots}


def read_phase(parsed: Any) -> Phase:
    launches, endings = as_tuples(parsed)
    return Phase(tuple(Launch(*each) for each in launches), tuple(Ending(*e) for e in endings))


@dataclass
class _Pass:
    """A stage while it is planned."""

    layers: list[int] = field(default_factory=list)  # backward's `dense` and `outer`
    norms: list[int] = field(default_factory=list)  # or its sums over wide rows
    outputs: dict[int, Output] = field(default_factory=dict)  # by slot
    loads: dict[int, tuple[int, Source]] = field(default_factory=dict)  # what earlier ones kept


def _is_row(value: Value) -> bool:
    return value.op == "load" and value.detail[1] != "parameter"


class _Planner:
    def __init__(self, program: Program, dtypes: Sequence[str], dtype: str) -> None:
        self._program, self._dtypes, self._dtype = program, list(dtypes), dtype
        self._kept: dict[int, tuple[int, Source]] = {}
        self._forward: set[int] = set()  # the values that forward computes

    def _cone(self, *positions: int) -> list[int]:
        return self._program.cone(positions, self._kept.__contains__)

    def _computed(self, *positions: int) -> list[int]:
        return [at for at in self._cone(*positions) if at not in self._kept]

    def _write(self, stage: _Pass, output: Output) -> int:
        stage.outputs[slot := len(self._dtypes)] = output
        self._dtypes.append(output.dtype)
        return slot

    def _rows(self, stage: _Pass, position: int, dtype: str) -> int:
        """The slot of a tensor with these rows. `stage` writes it, unless it is there already."""
        value = self._program[position]
        source = self._program[value.operands[0]] if value.op == "round" else value
        places = [self._kept.get(position), source.detail if source.op == "load" else None]
        places += [
            (slot, "edge") for slot, o in stage.outputs.items() if o[:2] == (position, "edges")
        ]
        for slot, rows in filter(None, places):
            if rows == "edge" and self._dtypes[slot] == dtype:
                return int(slot)
        return self._write(stage, Output(position, "edges", dtype))

    def _ending(self, stage: _Pass, output: Output) -> Ending:
        value = self._program[output.value]
        if value.op == "outer" and not is_summed_on_chip(value, self._dtype):
            operands = (self._rows(stage, at, self._dtype) for at in value.operands)
            return Ending("outer", tuple(operands))
        if output.kind == "segments":
            rows = self._program[value.operands[0]]
            dtype = rows.detail if rows.op == "round" else output.dtype
            how: Any = value.op.removeprefix("segment_")
            return Ending(how, (self._rows(stage, value.operands[0], dtype),), value.detail[0])
        return Ending("written", (self._write(stage, output),))

    def _fits(self, computed: Collection[int]) -> bool:
        values, dtype = self._program.values, self._dtype
        outers = [values[at] for at in computed if values[at].op == "outer"]
        staging = staging_bytes(
            [each for each in outers if is_summed_on_chip(each, dtype)], 64, dtype
        )
        return weights_on_chip(values, computed, dtype) + staging <= SHARED_BYTES

    def forward(self, outputs: Sequence[Output]) -> tuple[_Pass, list[Ending]]:
        stage = _Pass()  # rows come first, so that a sum finds those that are written anyway
        written = {o: self._ending(stage, o) for o in sorted(outputs, key=lambda o: o.kind)}
        return stage, [written[output] for output in outputs]

    def _keep(self, stage: _Pass, position: int) -> None:
        value = self._program[position]
        dtype = value.detail if value.op == "round" else self._dtype
        self._kept[position] = self._rows(stage, position, dtype), "edge"

    def _copy(self, forward: _Pass, position: int) -> None:
        """Into a tensor of its own, since the caller may write to a result."""
        output = Output(position, "edges", self._program[position].detail)
        self._kept[position] = self._write(forward, output), "edge"

    def _is_worth_keeping(self, position: int, readers: Sequence[Value]) -> bool:
        """Whether to keep a rounded value of forward. `readers` is all that backward computes."""
        program, value = self._program, self._program[position]
        cone = [program[at] for at in self._computed(position)]
        if not any(each.op == "dense" for each in cone):
            return self._is_narrower_copy(value, readers)
        rows = [at for at in self._cone(position) if at in self._kept or _is_row(program[at])]
        read = sum(program[at].size for at in rows if program[at].size > 1)
        layers = sum(each.op == "dense" for each in cone)
        weights = weights_on_chip(program.values, self._computed(position), self._dtype)
        # Beside a weight's gradient there are no registers for a second long activation.
        is_hidden = any(
            position in self._cone(each.operands[1]) for each in readers if each.op == "outer"
        )
        if is_hidden and value.size > MAX_SHARED_WIDTH and any(each.op in _LONG for each in cone):
            return True
        return read > value.size or layers > MAX_REPEATED_LAYERS or weights > MAX_REPEATED_BYTES

    def _is_narrower_copy(self, value: Value, readers: Sequence[Value]) -> bool:
        source = self._program[position := value.operands[0]]
        if source.op != "load" or source.detail[1] != "edge":
            return False
        is_only_rounded = sum(position in each.operands for each in readers) == 1
        return is_only_rounded and self._dtypes[source.detail[0]] == "float32" != value.detail

    def keep(self, forward: _Pass, needed: Sequence[int], copies: Collection[int]) -> None:
        """Have forward write the values that backward should not compute again."""
        program = self._program
        self._forward = {*program.cone(output.value for output in forward.outputs.values())}
        cone = self._cone(*needed)
        readers = [program[at] for at in cone]
        inputs = {value.operands[0] for value in readers if value.op == "dense"}
        for at in cone:
            if at not in self._forward or program[at].op != "round" or program[at].size == 1:
                continue
            # An activation would not do, since its slope needs the layer's result.
            is_activation = at in inputs and program[program[at].operands[0]].op != "load"
            if at in copies or (not is_activation and self._is_worth_keeping(at, readers)):
                self._copy(forward, at)

    def _joins_its_norm(self, position: int) -> bool:
        """Whether the layer before a norm can share the norm's stage, which saves three passes.

        The registers suffice if the layer's input is a short activation of rows that were kept.
        """
        values, layer = self._program.values, self._program[position]
        if layer.op != "outer" or not is_summed_on_chip(layer, self._dtype):
            return False
        work = [values[at].op for at in self._computed(position)]
        activation = [values[at].op for at in self._computed(layer.operands[1])]
        is_short = work.count("dense") == 1 and _LONG.intersection(work) == {"sum"}
        is_short = is_short and "sum" not in activation
        rows = sum(at in self._kept or _is_row(values[at]) for at in self._cone(position))
        return is_short and rows <= MAX_JOINED_ROWS and self._dtype != "float32"

    def _stages(self, needed: Sequence[int]) -> list[_Pass]:
        """One for each layer, or for several small ones, and one for each wide norm."""
        values, stages, taken = self._program.values, [_Pass()], 0
        for at in (at for at in self._cone(*needed) if at not in self._forward):
            value, last = values[at], stages[-1]
            if value.op == "sum" and values[value.operands[0]].size > MAX_SHARED_WIDTH:
                stages += [_Pass()] if last.layers else []
                stages[-1].norms.append(at)
            elif value.op == "dense" and last.layers[-1:] == [at - 1]:  # after its own `outer`
                last.layers.append(at)
            elif value.op in ("outer", "dense"):
                size = padded(value.shape[-1]) * padded(values[value.operands[0]].size)
                is_full = last.layers and taken + size > MAX_SUMMED_WEIGHT
                if is_full or (last.norms and (last.layers or not self._joins_its_norm(at))):
                    stages, taken = [*stages, _Pass()], 0
                stages[-1].layers.append(at)
                taken += size
        # The two gradients of a gate are computed together, which takes all registers too.
        layers = {at for stage in stages for at in stage.layers}
        gradients = {values[at].operands[0] for at in layers}
        first = [at for at in gradients if layers.isdisjoint(self._cone(at))]
        is_crowded = len(first) > 1 and len(stages) > 1 and stages[0].layers
        return [_Pass(), *stages] if is_crowded else stages

    def backward(self, outputs: Sequence[Output]) -> tuple[list[_Pass], list[Ending]]:
        program = self._program
        stages = self._stages([output.value for output in outputs])
        turn_of = {at: turn for turn, each in enumerate(stages) for at in each.layers + each.norms}
        readers = [(program[at].operands[0], turn_of[at]) for each in stages for at in each.layers]
        first_read = dict(reversed(readers))  # of each layer's gradient

        def earliest(position: int) -> int:
            return max(turn_of.get(at, 0) for at in program.cone([position]))

        def turn_for(output: Output) -> int:
            """The parameters of a layer or of a norm get their gradients in its stage."""
            value = program[output.value]
            rows = value.operands[0] if output.kind == "segments" else output.value
            turn = earliest(rows)
            meets_a_norm = any(stage.norms for stage in stages[turn + 1 : turn + 2])
            is_norms = output.kind == "total" and value.op != "outer" and meets_a_norm
            return first_read.get(rows, turn + is_norms)

        endings: dict[Output, Ending] = {}
        for turn, stage in enumerate(stages):
            own = [output for output in outputs if turn_for(output) == turn]
            later = [output.value for output in outputs if turn_for(output) > turn]
            ready = [at for at, read in readers if earliest(at) <= turn < read]
            handed = [at for at in dict.fromkeys(ready) if at not in self._kept]
            stops = {*handed, *self._kept}
            handed += [at for at in program.cone(later, stops.__contains__) if at in stage.layers]
            if not self._fits(self._computed(*(output.value for output in own), *handed)):
                raise UnsupportedError("the weights that its backward needs do not fit on chip")
            stage.loads = dict(self._kept)
            endings |= {output: self._ending(stage, output) for output in own}
            for at in handed:
                self._keep(stage, at)
        return [stage for stage in stages if stage.outputs], [endings[o] for o in outputs]


def _launch(program: Program, stage: _Pass, dtype: str) -> Launch:
    """Numbers the stage's values, tensors and indices from zero, so equal stages are equal text."""
    cone = program.cone((o.value for o in stage.outputs.values()), stage.loads.__contains__)
    positions = {at: number for number, at in enumerate(cone)}
    values, operands, indices = [], dict[int, int](), dict[int, int]()
    for at in cone:
        value = program[at]
        if at in stage.loads:
            value = Value("load", value.shape, (), stage.loads[at])
        if value.op in ("load", "dense"):
            slot, how = value.detail
            if value.op == "load" and isinstance(how, int):
                how = indices.setdefault(how, len(indices))
            value = value._replace(detail=(operands.setdefault(slot, len(operands)), how))
        values.append(value._replace(operands=tuple(positions[v] for v in value.operands)))
    outputs = tuple(o._replace(value=positions[o.value]) for o in stage.outputs.values())
    text = json.dumps(Stage(tuple(values), outputs, dtype), separators=(",", ":"))
    return Launch(text, tuple(indices), tuple(operands), tuple(stage.outputs))


def schedule(
    program: Program,
    forward: Sequence[Output],
    backward: Sequence[Output],
    dtypes: Sequence[str],
    dtype: str,
    copies: Collection[int],
) -> tuple[Phase, Phase]:
    """`dtypes` are those of the slots that the program's loads name, and `dtype` is the layers'.

    `copies` are roundings of inputs that may be overwritten before backward.
    """
    planner = _Planner(program, dtypes, dtype)
    first, results = planner.forward(forward)
    planner.keep(first, [output.value for output in backward], copies)
    stages, gradients = planner.backward(backward)
    return (
        Phase((_launch(program, first, dtype),), tuple(results)),
        Phase(tuple(_launch(program, stage, dtype) for stage in stages), tuple(gradients)),
    )
