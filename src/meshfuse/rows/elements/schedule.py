"""Arranging a program of scalars as pointwise phases and matrix products, for a block of elements.

A phase computes the products' operands and stores them in the block's buffer. A product takes all
fields of all those elements as the rows of one matmul. Products that read others come in later
rounds. The buffer is a list of regions, each of which is [fields, elements of the block, width].
Regions that are needed in different rounds share their memory.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from meshfuse.rows.elements.scalars import INDICES, Scalars
from meshfuse.rows.program import Program, Shape, Value
from meshfuse.rows.schedule import as_tuples

DEPTH = 4  # of one multiply-add on the tensor cores
_LEAVES = (*INDICES, "load", "constant", "product")


class Place(NamedTuple):
    """Where a value goes: at `start + element * step + column * stride` of a result.

    In the buffer, `result` is None. The element is then counted in its block, from the first
    row that the `field` has in its `region`.
    """

    result: int | None
    start: int
    step: int
    stride: int = 1
    region: int = 0
    field: int = 0


class Store(NamedTuple):
    value: int
    width: int  # how many columns it has
    place: Place


class Block(NamedTuple):
    """All that a kernel needs but its tensors. It is passed as JSON, so caches key on it."""

    dtype: str
    elements: int
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    strides: tuple[Shape, ...]  # of each operand
    results: tuple[tuple[Shape, Shape], ...]  # the shape and the strides of each
    phase_size: int  # a phase with more arithmetic than this is cut into stages

    def as_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@functools.lru_cache(256)
def read_block(text: str) -> Block:
    dtype, count, values, stores, *rest = as_tuples(json.loads(text))
    stores = tuple(Store(value, width, Place(*place)) for value, width, place in stores)
    return Block(dtype, count, tuple(Value(*value) for value in values), stores, *rest)


class Phase(NamedTuple):
    """Pointwise work, with a thread for each column of each element."""

    width: int
    values: list[int]
    stores: list[Store]
    loads: dict[int, Place]  # the values that it finds in the buffer
    work: int  # how many of its values are arithmetic


class Product(NamedTuple):
    fields: int
    depth: int
    width: int
    operand: Place  # of the first field
    matrices: tuple[tuple[int, int], ...]  # each with its depth; they are stacked
    result: Place  # of the first field
    field_step: int  # from one field to the next in a result


class Schedule(NamedTuple):
    rounds: list[Sequence[Phase | Product]]  # each has to finish before the next
    regions: list[int]  # where each starts in the buffer, for each element of a block
    buffer: int  # its size, likewise

    @property
    def phases(self) -> list[Phase]:
        return [each for steps in self.rounds for each in steps if isinstance(each, Phase)]

    @property
    def products(self) -> list[Product]:
        return [each for steps in self.rounds for each in steps if isinstance(each, Product)]


def as_program(block: Block) -> Program:
    program = Scalars()
    program.values = list(block.values)
    return program


def _pitch(width: int) -> int:
    """A product touches four numbers in each of four rows at once, which should share no bank."""
    return width + DEPTH * (width % 8 == 0)


def _places(step: Phase | Product) -> list[Place]:
    if isinstance(step, Product):
        return [step.operand, step.result]
    return [*step.loads.values(), *(store.place for store in step.stores)]


def _packed(sizes: list[int], rounds: list[Sequence[Phase | Product]]) -> tuple[list[int], int]:
    """Each region, from the largest down, takes the first gap that is free in all of its rounds."""
    used: dict[int, list[int]] = defaultdict(list)
    for number, steps in enumerate(rounds):
        for place in (place for step in steps for place in _places(step) if place.result is None):
            used[place.region].append(number)
    starts: dict[int, int] = {}
    for region in sorted(used, key=lambda region: -sizes[region]):
        start, first, last = 0, used[region][0], used[region][-1]
        for other in sorted(starts, key=starts.__getitem__):
            is_rival = used[other][0] <= last and first <= used[other][-1]
            if is_rival and starts[other] < start + sizes[region]:
                start = max(start, starts[other] + sizes[other])
        starts[region] = start
    size = max((start + sizes[region] for region, start in starts.items()), default=0)
    return [starts.get(region, 0) for region in range(len(sizes))], size


# Products with the same round, number of targets and matrices are the fields of one matmul.
_Kind = tuple[int, int, tuple[tuple[int, int], ...]]
_Field = tuple[int, ...]  # the operand of each term


class _Scheduler:
    def __init__(self, block: Block) -> None:
        self._block, self._program = block, as_program(block)
        self._sizes: list[int] = []  # of the regions
        self._readers: dict[_Kind, dict[_Field, list[int]]] = defaultdict(dict)
        self._rounds: dict[int, int] = {}
        self._loads: dict[int, Place] = {}
        self._read_by_phases: set[int] = set()
        self._last = self._round_of(store.value for store in block.stores)

    def _products_in(self, values: Iterable[int]) -> list[int]:
        return [at for at in self._program.cone(values) if self._program[at].op == "product"]

    def _round_of(self, values: Iterable[int]) -> int:
        """How many matmuls have to run, one after another, before `values` can be computed."""
        products = self._products_in(values)
        for at in products:
            if at not in self._rounds:
                width, terms = self._program[at].detail
                field = tuple(operand for operand, _, _ in terms)
                self._rounds[at] = before = self._round_of(field)
                self._read_by_phases.update(self._products_in(field))
                kind = before, width, tuple((matrix, depth) for _, matrix, depth in terms)
                self._readers[kind].setdefault(field, []).append(at)
        return max((self._rounds[at] + 1 for at in products), default=0)

    def _region(self, fields: int, pitch: int) -> list[Place]:
        self._sizes.append(fields * pitch)
        return [Place(None, 0, pitch, 1, len(self._sizes) - 1, field) for field in range(fields)]

    def _direct(self, readers: list[list[int]], width: int) -> list[Store] | None:
        """The stores that a matmul can make itself: one for each field, evenly spaced."""
        program, stores = self._program, self._block.stores
        values = [at for same in readers for at in same]
        own = [store for at in values for store in stores if store.value == at]
        others = self._products_in(store.value for store in stores if store not in own)
        if not self._read_by_phases.union(others).isdisjoint(values):
            return None
        if not len(own) == len(values) == len(readers):
            return None
        first = own[0].place
        step = own[min(1, len(own) - 1)].place.start - first.start
        is_even = all(
            program[program[store.value].operands[0]].op == "column"
            and store[1:] == (width, first._replace(start=first.start + field * step))
            for field, store in enumerate(own)
        )
        return own if is_even else None

    def _stages(self, width: int, stores: list[Store]) -> list[Phase]:
        """Too much arithmetic would spill, so it is cut up, and hands its values on in the buffer.

        Loads, indices and comparisons are cheaper to repeat.
        """
        program, limit = self._program, self._block.phase_size
        cone = program.cone(store.value for store in stores)
        work = [at for at in cone if program[at].op not in _LEAVES and not program.is_boolean(at)]
        count = max(-(-len(work) // limit), 1)
        stage_of = {at: place * count // len(work) for place, at in enumerate(work)}
        wanted: list[list[Store]] = [[] for _ in range(count)]
        for store in stores:
            wanted[stage_of.get(store.value, 0)].append(store)
        kept: dict[int, Place] = {}
        phases = []
        for stage in reversed(range(count)):
            earlier = {at for at, own in stage_of.items() if own < stage}
            values = program.cone((store.value for store in wanted[stage]), earlier.__contains__)
            for at in sorted(earlier.intersection(values) - kept.keys()):
                [kept[at]] = self._region(1, width)
                wanted[stage_of[at]].append(Store(at, width, kept[at]))
            loads = {at: kept[at] for at in values if at in earlier}
            loads |= {at: self._loads[at] for at in values if program[at].op == "product"}
            own_work = sum(stage_of.get(at) == stage for at in values)
            phases.append(Phase(width, values, wanted[stage], loads, own_work))
        return phases[::-1]

    def _phases(self, stores: Sequence[Store]) -> Iterator[list[Phase]]:
        """Stores of one width share a phase, and so the work that their fields have in common."""
        widths = dict.fromkeys(store.width for store in stores)
        stages = [self._stages(w, [store for store in stores if store.width == w]) for w in widths]
        for stage in range(max(map(len, stages), default=0)):
            phases = (each[stage] for each in stages if stage < len(each))
            yield sorted(phases, key=lambda phase: -phase.work)  # the longest tasks start first

    def schedule(self) -> Schedule:
        rounds: list[Sequence[Phase | Product]] = []
        left = list(self._block.stores)
        operands: dict[object, Place] = {}  # shared by matmuls that differ only in their matrices
        for turn in range(self._last):
            stores, products = [], []
            for (own_turn, width, matrices), fields in self._readers.items():
                if own_turn != turn:
                    continue
                depths = [depth for _, depth in matrices]
                if (key := (*fields, *depths)) not in operands:
                    places = self._region(len(fields), _pitch(-(-sum(depths) // DEPTH) * DEPTH))
                    operands[key] = places[0]
                    stores += [
                        Store(value, depths[term], place._replace(start=sum(depths[:term])))
                        for field, place in zip(fields, places, strict=True)
                        for term, value in enumerate(field)
                    ]
                if direct := self._direct(list(fields.values()), width):
                    places = [store.place for store in direct]
                    left = [store for store in left if store not in direct]
                else:
                    places = self._region(len(fields), _pitch(width))
                    for readers, place in zip(fields.values(), places, strict=True):
                        self._loads |= dict.fromkeys(readers, place)
                step = places[min(1, len(places) - 1)].start - places[0].start
                sizes = len(fields), sum(depths), width
                products.append(Product(*sizes, operands[key], matrices, places[0], step))
            rounds += [*self._phases(stores), products]
        rounds += self._phases(left)
        return Schedule(rounds, *_packed(self._sizes, rounds))


def schedule(block: Block) -> Schedule:
    return _Scheduler(block).schedule()
