"""Printing a block's schedule as Triton kernels, from the parts in `kernels.graph.elements`.

Each step of the schedule is cut into *tasks*, which the warps of a program take in turn. A phase's
task is 32 columns. A product's task is a few tiles of its result, each of 16 rows and 8 targets.
"""

from collections.abc import Iterator, Mapping, Sequence

from meshfuse.rows.elements.scalars import INDICES, VARIABLES
from meshfuse.rows.elements.schedule import (
    DEPTH,
    Block,
    Phase,
    Place,
    Product,
    Schedule,
    as_program,
)
from meshfuse.rows.elements.tiles import LANES, ROWS, TARGETS, Tile, cut, tasks
from meshfuse.rows.printer import print_number, print_pointwise

STACKING_LANES = 128
_TENSORS = "operands, results, matrices, buffer"


def matrix_starts(products: Sequence[Product], tile: Tile) -> list[int]:
    """Of each product's stacked matrices in the tensor that holds them all, and then its size."""
    starts = [0]
    for product in products:
        tiles = cut(product, tile)
        starts.append(starts[-1] + tiles.steps * tiles.across * tiles.width * LANES)
    return starts


def _indented(lines: Sequence[str] | Iterator[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Printer:
    def __init__(self, block: Block, schedule: Schedule, tile: Tile) -> None:
        self._block, self._schedule, self._tile = block, schedule, tile
        self._dtype, self._program = f"tl.{block.dtype}", as_program(block)

    def _in_buffer(self, place: Place, row: str, column: str) -> str:
        first = self._schedule.regions[place.region] + place.field * place.step
        return f"{row} * {place.step} + {column} + {first * self._tile.elements + place.start}"

    def _store(self, place: Place, row: str, column: str, value: str, mask: str) -> str:
        if place.result is None:
            return f"write(buffer, {self._in_buffer(place, row, column)}, {value}, {mask})"
        offset = f"{row} * {place.step} + {column} * {place.stride}"
        return f"tl.store(results[{place.result}] + ({offset}) + {place.start}, {value}, {mask})"

    def _load(self, slot: int, offset: int) -> str:
        """The offset's constant is added last, so that a tensor's fields share one address."""
        op, _, operands, detail = self._block.values[offset]
        if op != "index" or detail[0] <= 0:
            return f"tl.load(operands[{slot}] + v{offset})"
        terms = (f"v{at} * {factor}" for at, factor in zip(operands, detail[1], strict=True))
        return f"tl.load(operands[{slot}] + ({' + '.join(terms) or 0}) + {detail[0]})"

    def _expression(self, at: int, loads: Mapping[int, Place]) -> str:
        op, _, operands, detail = self._block.values[at]
        names = [f"v{operand}" for operand in operands]
        if at in loads:
            place = self._in_buffer(loads[at], "local", names[0] if op == "product" else "column")
            return f"read(buffer, {place}).to({self._dtype})"
        if op in VARIABLES:
            return op
        if op == "constant":
            dtype = "tl.int1" if type(detail) is bool else self._dtype
            return f"tl.full((), {print_number(detail)}, {dtype})"
        if op == "index":
            pairs = zip(names, detail[1], strict=True)
            terms = [name if factor == 1 else f"{name} * {factor}" for name, factor in pairs]
            return " + ".join([*terms, *[str(detail[0])] * bool(detail[0] or not terms)])
        if op in ("quotient", "remainder"):
            return f"{names[0]} {'//' if op == 'quotient' else '%'} {detail}"
        if op == "clamp":
            return f"tl.minimum(tl.maximum({names[0]}, 0), {detail - 1})"
        if op == "checked":
            return f"checked({names[0]}, is_valid, {detail[0]}, {detail[1]})"
        if op == "load":
            return self._load(detail, operands[0])
        # Triton's float64 functions are precise as they are.
        return print_pointwise(op, names, self._block.dtype == "float32")

    def _line(self, at: int, loads: Mapping[int, Place]) -> str:
        flag = ", is_valid" * (self._block.values[at].op == "checked")
        return f"v{at}{flag} = {self._expression(at, loads)}"

    def _loads_first(self, phase: Phase) -> list[int]:
        """A division has a branch, past which the assembler moves no load. So loads start early.

        Those that wait for no other load come first, and then each that waits for one more.
        """
        program, waits = self._program, dict[int, int]()
        for at in phase.values:
            if program[at].op in (*INDICES, "load") and at not in phase.loads:
                before = (
                    waits[each] + (program[each].op == "load") for each in program[at].operands
                )
                waits[at] = max(before, default=0)
        loads = [at for at in waits if program[at].op == "load"]
        is_index = {each for at in waits for each in program[at].operands}
        numbers = [at for at in loads if at not in is_index][: self._tile.early_loads]
        early = program.cone([*numbers, *is_index.intersection(loads)])
        return [*dict.fromkeys([*sorted(early, key=waits.__getitem__), *phase.values])]

    def _phase(self, phase: Phase) -> Iterator[str]:
        sizes = f"{self._block.elements}, {phase.width}, {self._tile.elements}"
        yield f"element, local, column, live, exists = columns(task * {LANES} + lane, {sizes})"
        for at in self._loads_first(phase):
            yield self._line(at, phase.loads)
            for place in (store.place for store in phase.stores if store.value == at):
                row, mask = ("local", "live") if place.result is None else ("element", "exists")
                yield self._store(place, row, "column", f"v{at}", mask)

    def _multiply(self, product: Product, step: str, is_partial: bool = False) -> Iterator[str]:
        """Past the depth the matrix has zeros. A NaN in the buffer would get through those."""
        tiles = cut(product, self._tile)
        for half in range(2 * tiles.height):
            part = f"read(buffer, first{half} + {step} * {DEPTH})"
            kept = f"tl.where(inner < {product.depth % DEPTH}, {part}, 0.0)"
            yield f"part{half} = {kept if is_partial else part}"
        for j in range(tiles.width):
            entries = f"matrix + ({step} * {tiles.width * LANES} + {j * LANES})"
            yield f"entry = tl.load({entries}, eviction_policy='evict_last')"
            for i in range(tiles.height):
                yield f"sum{i}_{j} = multiply_add(part{2 * i}, part{2 * i + 1}, entry, sum{i}_{j})"

    def _product(self, product: Product, matrix: int) -> Iterator[str]:
        """A region's fields follow one another, as rows. A row past the end repeats the last."""
        tile, tiles, place = self._tile, cut(product, self._tile), product.result
        rows, halves = product.fields * tile.elements, range(2 * tiles.height)
        yield f"inner, across = lane % {DEPTH}, task % {tiles.across}"
        size = tiles.steps * tiles.width * LANES
        yield f"matrix = matrices + (across * {size} + lane) + {matrix}"
        yield "zero = tl.zeros(lane.shape, tl.float64)"
        yield f"row = task // {tiles.across} * {ROWS * tiles.height} + lane // {DEPTH}"
        for half in halves:
            own = f"tl.minimum(row + {half * ROWS // 2}, {rows - 1})"
            yield f"first{half} = {self._in_buffer(product.operand, own, 'inner')}"
        for i in range(tiles.height):
            yield from (f"sum{i}_{j} = zero, zero, zero, zero" for j in range(tiles.width))
        if whole := product.depth // DEPTH:
            yield f"for step in tl.range({whole}, loop_unroll_factor={min(whole, tile.unroll)}):"
            yield from _indented(self._multiply(product, "step"))
        if whole < tiles.steps:
            yield from self._multiply(product, str(whole), is_partial=True)
        yield f"target = across * {tiles.width * TARGETS} + inner"
        for half in halves:
            yield f"own = row + {half * ROWS // 2}"
            if place.result is None:
                yield f"live, first = own < {rows}, own * {place.step} + target"
            else:
                yield f"element = tl.program_id(0) * {tile.elements} + own % {tile.elements}"
                yield f"live = (own < {rows}) & (element < {self._block.elements})"
                field = f"own // {tile.elements} * {product.field_step}"
                yield f"first = {field} + element * {place.step} + target * {place.stride}"
            for at, target in enumerate(range(0, min(tiles.width * TARGETS, product.width), DEPTH)):
                value = f"sum{half // 2}_{at // 2}[{half % 2 * 2 + at % 2}]"
                last = target + DEPTH + (tiles.across - 1) * tiles.width * TARGETS
                mask = "live" + f" & (target < {product.width - target})" * (last > product.width)
                start = place.start + target * place.stride
                if place.result is None:
                    start += self._schedule.regions[place.region] * tile.elements
                    yield f"write(buffer, first + {start}, {value}, {mask})"
                else:
                    yield f"tl.store(results[{place.result}] + first + {start}, {value}, {mask})"

    def steps(self) -> Iterator[list[str] | None]:
        """The lines of each phase and product, with None where all warps have to meet."""
        tile, starts = self._tile, iter(matrix_starts(self._schedule.products, self._tile))
        for number, steps in enumerate(self._schedule.rounds):
            yield from [None] * bool(number)
            taken = 0  # each step starts at the warp after the last one that got a task
            for step in steps:
                if isinstance(step, Phase):
                    body = self._phase(step)
                else:
                    body = self._product(step, next(starts))
                turns = f"(warp + {-taken % tile.warps}) % {tile.warps}, {tasks(step, tile)}"
                loop = f"for task in tl.range({turns}, {tile.warps}, disable_licm=True):"
                yield [loop, *_indented(body), "return is_valid"]
                taken += tasks(step, tile)

    def matrices(self) -> Iterator[str]:
        """In the order in which tasks read them, with zeros as padding.

        The targets of a tile are shuffled, so that four lanes store four neighbouring results.
        """
        products = self._schedule.products
        for product, start in zip(products, matrix_starts(products, self._tile), strict=False):
            tiles, first = cut(product, self._tile), 0
            size = tiles.steps * tiles.width * LANES
            yield f"stacked = place % {size} // {tiles.width * LANES} * {DEPTH} + place % {DEPTH}"
            yield f"tile = place // {size} * {tiles.width} + place // {LANES} % {tiles.width}"
            yield f"wanted = tile * {TARGETS} + place % {LANES} // 8 + place // 4 % 2 * 4"
            yield f"target = tl.minimum(wanted, {product.width - 1})"
            yield f"entry = tl.zeros(place.shape, {self._dtype})"
            for matrix, depth in product.matrices:
                yield f"column = tl.minimum(tl.maximum(stacked - {first}, 0), {depth - 1})"
                yield from (self._line(at, {}) for at in self._program.cone([matrix]))
                is_own = f"(stacked - {first} == column) & (wanted == target)"
                yield f"entry = tl.where({is_own}, v{matrix}, entry)"
                first += depth
            yield f"tl.store(matrices + {start} + place, entry, place < {size * tiles.across})"


def _function(name: str, parameters: str, body: Sequence[str]) -> str:
    return "\n".join(["@triton.jit", f"def {name}({parameters}):", *_indented(body), "", ""])


def _kernel(name: str, parameters: str, lanes: int, body: Sequence[str], gathers: bool) -> str:
    flag = f"is_valid = tl.full([{lanes}], 1, tl.int1)"
    return _function(name, parameters, [flag, *body, *["require(is_valid)"] * gathers])


def print_block(block: Block, schedule: Schedule, tile: Tile) -> str:
    """The source of `stack_matrices`, which runs first, and of `element_blocks`.

    Each step is a function, because Triton would carry the names of one loop through the next.
    """
    printer, text, threads = _Printer(block, schedule, tile), "", LANES * tile.warps
    given = f"{_TENSORS}, warp, lane, is_valid"
    body = [
        f"buffer = shared_buffer({schedule.buffer * tile.elements})"
        if schedule.buffer
        else "buffer = 0",
        # Each warp has a tensor core of its own, so blocks differ in which takes the first task.
        f"warp = (own_warp() + tl.program_id(0)) & {tile.warps - 1}",
        f"lane = tl.arange(0, {threads}) % {LANES}",
    ]
    for number, lines in enumerate(printer.steps()):
        text += _function(f"step{number}", given, lines) if lines else ""
        body.append(f"is_valid = step{number}({given})" if lines else "tl.debug_barrier()")
    text += _kernel(
        "element_blocks", "operands, results, matrices", threads, body, "checked(" in text
    )
    stacking = [f"place = tl.program_id(0) * {STACKING_LANES} + tl.arange(0, {STACKING_LANES})"]
    stacking += printer.matrices()
    gathers = any("checked(" in line for line in stacking)
    return text + _kernel("stack_matrices", "operands, matrices", STACKING_LANES, stacking, gathers)
