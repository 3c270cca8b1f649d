"""Printing a block's schedule as Triton kernels, from the parts in `kernels.graph.elements`."""

from collections.abc import Iterator, Mapping, Sequence

from meshfuse.rows.elements.scalars import VARIABLES
from meshfuse.rows.elements.schedule import Block, Phase, Place, Product, Schedule, as_program
from meshfuse.rows.elements.tiles import Tile, padded_width
from meshfuse.rows.printer import print_number, print_pointwise

# No load may be moved ahead of a barrier, and addresses that are computed ahead of the loop spill.
_IN_ORDER = "num_stages=1, disable_licm=True"


def matrix_starts(products: Sequence[Product]) -> list[int]:
    """Of each product's stacked matrices in the tensor that holds them all, and then its size."""
    starts = [0]
    for product in products:
        starts.append(starts[-1] + product.operand.step * padded_width(product))
    return starts


def _indented(lines: Sequence[str] | Iterator[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Printer:
    def __init__(self, block: Block, schedule: Schedule, tile: Tile) -> None:
        self._block, self._schedule, self._tile = block, schedule, tile
        self._dtype = f"tl.{block.dtype}"

    def _address(self, place: Place, column: str) -> str:
        if place.result is None:
            start = place.region * self._tile.elements + place.start
            return f"buffer + ({start} + local * {place.step} + {column})"
        offset = f"{place.start} + element * {place.step} + {column} * {place.stride}"
        return f"results[{place.result}] + ({offset})"

    def _expression(self, at: int, loads: Mapping[int, Place]) -> str:
        op, _, operands, detail = self._block.values[at]
        names = [f"v{operand}" for operand in operands]
        if at in loads:
            address = self._address(loads[at], names[0] if op == "product" else "column")
            return f"tl.load({address}).to({self._dtype})"
        if op in VARIABLES:
            return op
        if op == "constant":
            dtype = "tl.int1" if type(detail) is bool else self._dtype
            return f"tl.full((), {print_number(detail)}, {dtype})"
        if op == "index":
            terms = (f"{name} * {factor}" for name, factor in zip(names, detail[1], strict=True))
            return " + ".join([str(detail[0]), *terms])
        if op in ("quotient", "remainder"):
            return f"{names[0]} {'//' if op == 'quotient' else '%'} {detail}"
        if op == "clamp":
            return f"tl.minimum(tl.maximum({names[0]}, 0), {detail - 1})"
        if op == "checked":
            return f"checked({names[0]}, is_valid, {detail[0]}, {detail[1]})"
        if op == "load":
            return f"tl.load(operands[{detail}] + {names[0]})"
        # Triton's float64 functions are precise as they are.
        return print_pointwise(op, names, self._block.dtype == "float32")

    def _lines(self, values: Sequence[int], loads: Mapping[int, Place]) -> list[str]:
        flags = [", is_valid" * (self._block.values[at].op == "checked") for at in values]
        return [
            f"v{at}{flag} = {self._expression(at, loads)}"
            for at, flag in zip(values, flags, strict=True)
        ]

    def checking(self, lines: list[str]) -> list[str]:
        """With an assertion after them, if they gather."""
        if not any("is_valid" in line for line in lines):
            return lines
        return [
            f"is_valid = tl.full([{self._tile.lanes}], 1, tl.int1)",
            *lines,
            "require(is_valid)",
        ]

    def _phase(self, phase: Phase) -> list[str]:
        tile, count = self._tile, self._block.elements
        sizes = f"{count}, {phase.width}, {tile.elements}, {tile.lanes}"
        body = [f"element, local, column, live, exists = lanes(block, first, {sizes})"]
        body += self._lines(phase.values, phase.loads)
        for value, _, place in phase.stores:
            mask = "live" if place.result is None else "exists"
            body.append(f"tl.store({self._address(place, 'column')}, v{value}, {mask})")
        loop = f"for first in range(0, {tile.elements * phase.width}, {tile.lanes}):"
        return self.checking([loop, *_indented(body)])

    def _product(self, product: Product, matrix: int) -> Iterator[str]:
        tile, place, pitch = self._tile, product.result, padded_width(product)
        rows = product.fields * tile.elements
        operand = f"buffer + {product.operand.region * tile.elements}, matrices + {matrix}"
        for first in range(0, pitch, tile.targets):
            targets = min(tile.targets, pitch - first)
            sizes = f"{rows}, {product.operand.step}, {pitch}, {targets}"
            yield f"for first in range(0, {rows}, {tile.rows}):"
            body = [
                f"row, target, total = multiply({operand}, first, {first}, {sizes}, {tile.rows})"
            ]
            mask = f"(row < {rows}) & (target < {product.width})"
            if place.result is None:
                body.append("local = row")  # a region's fields follow one another
            else:
                body.append(f"element = block * {tile.elements} + row % {tile.elements}")
                mask += f" & (element < {self._block.elements})"
            field = f" + row // {tile.elements} * {product.field_step}" * bool(product.field_step)
            body.append(f"tl.store({self._address(place, 'target')}{field}, total, {mask})")
            yield from _indented(body)

    def steps(self) -> Iterator[list[str] | None]:
        """The lines of each phase and product, with None where all threads have to meet."""
        starts = iter(matrix_starts(self._schedule.products))
        for steps in self._schedule.rounds:
            for step in steps:
                yield (
                    self._phase(step)
                    if isinstance(step, Phase)
                    else [*self._product(step, next(starts))]
                )
            yield None

    def matrices(self) -> Iterator[list[str]]:
        """Each entry is computed by the one term that it belongs to. The padding is zero."""
        program, products = as_program(self._block), self._schedule.products
        for product, start in zip(products, matrix_starts(products), strict=False):
            pitch, first = padded_width(product), 0
            lines = [
                f"place = tl.program_id(0) * {self._tile.lanes} + tl.arange(0, {self._tile.lanes})",
                f"target = tl.minimum(place % {pitch}, {product.width - 1})",
                f"entry = tl.zeros(place.shape, {self._dtype})",
            ]
            for matrix, depth in product.matrices:
                lines.append(f"row = place // {pitch} - {first}")
                lines.append(f"column = tl.minimum(tl.maximum(row, 0), {depth - 1})")
                lines += self._lines(program.cone([matrix]), {})
                is_own = f"(row == column) & (place % {pitch} == target)"
                lines.append(f"entry = tl.where({is_own}, v{matrix}, entry)")
                first += depth
            size = product.operand.step * pitch
            yield [*lines, f"tl.store(matrices + {start} + place, entry, place < {size})"]


def _function(name: str, parameters: str, body: Sequence[str]) -> str:
    return "\n".join(["@triton.jit", f"def {name}({parameters}):", *_indented(body), "", ""])


def print_block(block: Block, schedule: Schedule, tile: Tile) -> str:
    """The source of `stack_matrices`, which runs first, and of `element_blocks`.

    Each step is a function, because Triton would carry the names of one loop through the next.
    """
    printer, text, body = _Printer(block, schedule, tile), "", []
    tensors = "operands, results, matrices, buffer"
    for number, lines in enumerate(printer.steps()):
        text += _function(f"step{number}", f"{tensors}, block", lines) if lines else ""
        body.append(f"step{number}({tensors}, block)" if lines else "tl.debug_barrier()")
    blocks = -(-block.elements // tile.elements)
    loop = [
        f"buffer += tl.program_id(0) * {schedule.buffer * tile.elements}",
        *dict.fromkeys(
            f"clear_padding(buffer + {operand.region * tile.elements}, {fields * tile.elements}, "
            f"{depth}, {operand.step})"
            for fields, depth, _, operand, *_ in schedule.products
            if depth < operand.step
        ),
        f"for block in tl.range(tl.program_id(0), {blocks}, tl.num_programs(0), {_IN_ORDER}):",
        *_indented(body),
    ]
    stacking = printer.checking([line for lines in printer.matrices() for line in lines])
    text += _function("stack_matrices", "operands, matrices", stacking)
    return text + _function("element_blocks", tensors, loop)
