"""Printing a stage as the Triton functions that `kernels.graph.tiles` calls.

A value is a tile [ROWS, size] for each block of its columns, or a column [ROWS, 1] if it has one
number for each row. A block is printed when it is first needed, so few are alive at once.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, product
from typing import Any, NamedTuple

from meshfuse.rows.dense.buffer import Buffer, Fetch
from meshfuse.rows.dense.stages import (
    MAX_SHARED_WIDTH,
    WIDEST_BLOCK,
    Block,
    Layout,
    Stage,
    Tile,
    blocks_in,
    shared_vectors,
)
from meshfuse.rows.printer import (
    NEUTRAL,
    print_functions,
    print_number,
    print_pointwise,
    print_tuple,
)
from meshfuse.rows.program import FEATURE_REDUCTIONS, Output, Value

FUNCTIONS = {
    "read_weights": "operands, ROWS: tl.constexpr",
    "fill_buffer": "operands, batch_strides, buffer, ahead",
    "take_tile": "operands, outputs, batch_strides, weights, totals, buffer, here, ahead, live,"
    " is_live, rows, ROWS: tl.constexpr",
    "write_totals": "totals, out",
}
_COLUMN = Block(0, 1)


class Printed(NamedTuple):
    source: str
    buffer_bytes: int


class _Task(NamedTuple):
    needs: int  # the latest value that it reads
    column: int
    work: Callable[[], Any]  # prints it


def vector_size(dtype: str, *multiples: int) -> int:
    """How many elements one access can take, of rows whose places and width are such multiples."""
    return math.gcd(4 if dtype == "float32" else 8, *multiples)


class _Printer:
    def __init__(
        self, stage: Stage, layouts: Sequence[Layout], tile: Tile, is_batched: bool
    ) -> None:
        self._stage, self._values, self._layouts = stage, stage.values, layouts
        self._is_batched, self._dtype = is_batched, f"tl.{stage.dtype}"
        self._blocks = cache(partial(blocks_in, stage))
        self._names: dict[str, str] = {}
        self._lines: list[str | int] = []  # a number stands for the steps of that fetch
        self._known: dict[tuple[int, Block], str] = {}
        self._parked: dict[tuple[int, Block], tuple[str, int]] = {}  # with its epoch
        self._is_gradient: list[bool] = []  # whether it follows from one of backward's matmuls
        for value in stage.values:
            is_transposed = value.op == "dense" and value.detail[1]
            self._is_gradient.append(
                is_transposed or any(self._is_gradient[at] for at in value.operands)
            )
        self._readers = Counter(at for value in stage.values for at in value.operands)
        self._weights: dict[str, int] = {}  # what loads each block, and its place among them
        self._totals: list[tuple[str, str, str]] = []  # the first value, the new one and the store
        self._epoch = 0  # see `_forget`
        self._loaded: dict[str, int] = {}  # the epoch in which each block was first loaded
        self._rows, self._buffer = tile.rows, Buffer(tile.room, shared_vectors(stage, layouts))

    def _let(self, expression: str) -> str:
        """A name for the expression. It is computed once."""
        if expression not in self._names:
            self._names[expression] = f"v{len(self._names)}"
            self._lines.append(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    def _blocks_of(self, value: Value) -> list[Block]:
        return self._blocks(value.size) if value.size > 1 else [_COLUMN]

    # Loads

    def _starts(self, load: Value, rows: str) -> str:
        slot, source = load.detail
        layout, which = self._layouts[slot], {"edge": 1, "parameter": 1}.get(source) or 2 + source
        stride = 0 if source == "parameter" else layout.stride
        batch = f"batch_strides[0][{slot}]" if layout.is_batched else None
        return f"starts_of(operands[{slot}], {rows}, {which}, {stride}, {batch})"

    def _fetched(self, load: Value, block: Block, size: int) -> str:
        """Where the block is in the buffer is known only once all blocks are."""
        here, columns = self._let(self._starts(load, "here")), f"{block.first}, {block.size}"
        if (key := f"{here}, {columns} in epoch {self._epoch}") in self._names:
            return self._names[key]
        name = self._names[key] = f"v{len(self._names)}"

        def start(place: str, tile: str) -> str:
            return f"fetch_block({place}, {self._starts(load, tile)}, {columns}, {load.size})"

        def read(place: str) -> str:
            return f"{name} = fetched_block({place}, {here}, {columns})"

        self._lines.append(self._buffer.add(Fetch(size, start, read)))
        return name

    def _load(self, load: Value, block: Block, widens: bool) -> str:
        (slot, source), starts = load.detail, self._starts(load, "here")
        layout = self._layouts[slot]
        if block is _COLUMN:
            return self._let(f"load_column({self._let(starts)})")
        if place := self._buffer.place_of(slot, block.first):
            read = f"read_parameter({place}, operands[{slot}], {block.size}, ROWS)"
            return self._let(f"{read}  # in epoch {self._epoch}")
        if widens and source != "parameter":  # another reader may want it as it is
            return self._let(f"widen({self._load(load, block, False)})")
        size = self._rows * block.size * layout.itemsize
        if layout.can_be_fetched and source != "parameter" and self._buffer.has_room_for(size):
            return self._fetched(load, block, size)
        arguments = ", ".join(map(str, (*block, load.size, layout.vector, widens)))
        is_again = self._loaded.setdefault(starts + arguments, self._epoch) < self._epoch
        return self._let(f"load_block({self._let(starts)}, {arguments}, {is_again})")

    # Values

    def _narrow(self, at: int, block: Block, dtype: str) -> str:
        """In `dtype`, and without a detour through float32 if it is loaded so."""
        value = self._values[at]
        if value.op == "round" and value.detail == dtype:
            if (at, block) not in self._parked:
                self._parked[at, block] = self._narrow(value.operands[0], block, dtype), self._epoch
            return self._parked[at, block][0]
        is_loaded = value.op == "load" and block is not _COLUMN
        tile = self._load(value, block, False) if is_loaded else self._whole(at, block)
        return self._let(
            f"{tile}.to(tl.{dtype})" if block is _COLUMN else f"narrow({tile}, tl.{dtype})"
        )

    def _whole(self, at: int, block: Block) -> str:
        return self._let(f"tl.broadcast_to({self._value(at, block)}, (ROWS, {block.size}))")

    def _without_padding(self, tile: str, at: int, block: Block, neutral: float = 0.0) -> str:
        if sum(block) <= (width := self._values[at].size):
            return tile
        inside = f"(columns({block.first}, {block.size}) < {width})[None, :]"
        if neutral == 0:
            return self._let(f"only({inside}, {tile})")
        return self._let(f"tl.where({inside}, {tile}, {print_number(neutral)})")

    def _operand(self, at: int, block: Block) -> str:
        return self._let(f"as_operand({self._narrow(at, block, self._stage.dtype)}, {self._dtype})")

    def _weight(self, dense: Value, down: Block, across: Block) -> str:
        (slot, is_transposed), depth = dense.detail, self._values[dense.operands[0]].size
        strides = self._layouts[slot].step, self._layouts[slot].stride
        strides = strides[::-1] if is_transposed else strides
        sides = [(*down, depth, strides[0]), (*across, dense.size, strides[1])]
        # Tensor cores can transpose half precision, so both directions share one copy.
        is_shared = is_transposed and self._stage.dtype != "float32"
        first, second = sides[::-1] if is_shared else sides
        load = f"load_weight(operands[{slot}], {first}, {second}, {self._dtype})"
        weight = f"weights[{self._weights.setdefault(load, len(self._weights))}]"
        return f"tl.trans({weight})" if is_shared else weight

    def _multiply(self, dense: Value, block: Block, steps: int | None = None) -> str:
        """A block of the result, after so many blocks of the operand."""
        [x], total = dense.operands, f"tl.zeros((ROWS, {block.size}), tl.float32)"
        for down in self._blocks_of(self._values[x])[:steps]:
            rows = self._without_padding(self._operand(x, down), x, down)
            total = self._let(f"multiply({rows}, {self._weight(dense, down, block)}, {total})")
        return total

    def _widens(self, dense: Value) -> bool:
        return len(self._blocks(dense.size)) > len(
            self._blocks(self._values[dense.operands[0]].size)
        )

    def _dense(self, dense: Value, block: Block) -> str:
        total = self._multiply(dense, block)
        if dense.detail[1] and not block.first and not self._widens(dense):
            self._forget()  # the slope is computed now, and not kept since the activation
        return total

    def _feature_reduction(self, value: Value) -> str:
        [x], is_sum = value.operands, value.op == "sum"
        parts = []
        for block in self._blocks_of(self._values[x]):
            tile = self._without_padding(self._whole(x, block), x, block, NEUTRAL[value.op])
            parts.append(self._let(f"{'tl.sum' if is_sum else f'reduce_{value.op}'}({tile}, 1)"))
        total, *rest = parts
        for part in rest:
            total = f"{total} + {part}" if is_sum else f"{value.op}imum({total}, {part})"
        return self._let(f"({total})[:, None]")

    def _terms(self, value: Value) -> list[int]:
        """Of a sum, and of the sums in it that nothing else reads."""
        terms = []
        for at in value.operands:
            is_inner = self._values[at].op == "add" and self._readers[at] == 1
            terms += self._terms(self._values[at]) if is_inner else [at]
        return terms

    def _pointwise(self, value: Value, block: Block) -> str:
        # A gradient's matmul comes first, since what it meets may be computed again after it.
        if value.op == "add" and any(self._is_gradient[at] for at in value.operands):
            first, *rest = sorted(self._terms(value), key=lambda at: not self._is_gradient[at])
            total = self._value(first, block)
            for at in rest:  # one at a time, so that no two of them wait in registers
                total = self._let(f"{total} + {self._value(at, block)}")
            return total
        order = sorted(value.operands, key=lambda at: not self._is_gradient[at])
        found = {at: self._value(at, block) for at in order}
        names = [found[at] for at in value.operands]
        if value.op == "div" and self._values[value.operands[1]].size == 1:
            return self._let(f"{names[0]} * {self._let(f'1.0 / {names[1]}')}")
        return self._let(print_pointwise(value.op, names, is_precise=False))

    def _value(self, at: int, block: Block) -> str:
        """In float32, or as truth values. It may still have to be broadcast to the block."""
        value = self._values[at]
        block = block if value.size > 1 else _COLUMN
        if (at, block) not in self._known:
            name = self._compute(at, value, block)
            self._known[at, block] = name
        return self._known[at, block]

    def _rounded(self, at: int, block: Block) -> str:
        """A layer's result as it is at first, and after `_forget` from its rounded copy."""
        copy = self._narrow(at, block, self._values[at].detail)
        if block is _COLUMN or self._parked[at, block][1] == self._epoch:
            return self._value(self._values[at].operands[0], block)
        # A mask that the assembler cannot see through, or it would keep the earlier values.
        return self._let(f"widen(only(rows != -{self._epoch}, {copy}))")

    def _forget(self) -> None:
        """Rows are loaded or computed again from here on, instead of waiting in registers."""
        self._epoch += 1
        self._known = {
            (at, block): name
            for (at, block), name in self._known.items()
            if block is _COLUMN or self._values[at].op == "dense" or self._is_gradient[at]
        }

    def _compute(self, at: int, value: Value, block: Block) -> str:
        if value.op == "constant":
            dtype = "tl.int1" if type(value.detail) is bool else "tl.float32"
            return self._let(f"tl.full((1, 1), {print_number(value.detail)}, {dtype})")
        if value.op == "load":
            return self._load(value, block, True)
        if value.op == "round":
            return self._rounded(at, block)
        if value.op == "dense":
            return self._dense(value, block)
        if value.op in FEATURE_REDUCTIONS:
            return self._feature_reduction(value)
        if value.is_pointwise:
            return self._pointwise(value, block)
        return self._value(value.operands[0], block)

    # Outputs

    def _store(self, slot: int, output: Output, block: Block) -> None:
        width = self._values[output.value].size
        tile = self._narrow(output.value, block, output.dtype)
        batch = f"batch_strides[1][{slot}]" if self._is_batched else None
        starts = self._let(f"starts_of(outputs[{slot}], here, 1, {width}, {batch})")
        if block is _COLUMN:
            self._lines.append(f"store_column({tile}, {starts}, live)")
        else:
            sizes = f"{block.first}, {width}, {vector_size(output.dtype, width)}"
            self._lines.append(f"store_block({tile}, {starts}, live, {sizes})")
            self._lines.append("order_accesses()")  # or the store may wait, in registers

    def _total(self, shape: str, new: str, store: str) -> None:
        """`new` and `store` have a {} for the total so far."""
        old = f"totals[{len(self._totals)}]"
        self._totals.append(
            (f"tl.zeros({shape}, tl.float32)", self._let(new.format(old)), store.format(old))
        )

    def _of_live_rows(self, tile: str) -> str:
        return self._let(f"only(is_live, {tile})")

    def _outer(self, value: Value, offset: int, block: Block, across: Block) -> None:
        pairs = zip(value.operands, (block, across), strict=True)
        grad, x = (self._of_live_rows(self._operand(*pair)) for pair in pairs)
        self._total(
            f"({block.size}, {across.size})",
            f"tl.dot(tl.trans({grad}), {x}, {{}})",
            f"store_outer({{}}, out + {offset}, {block.first, across.first}, {value.shape})",
        )

    def _column_sum(self, at: int, offset: int, block: Block) -> None:
        rows, width = self._whole(at, block), self._values[at].size
        if block is _COLUMN:
            new = f"{{}} + tl.where(is_live, {rows}, 0.0)"
            self._total("(ROWS, 1)", new, f"tl.store(out + {offset}, tl.sum({{}}))")
        else:
            store = f"store_columns({{}}, out + {offset}, {block.first}, {width})"
            self._total(
                f"({block.size // 32}, 2 * ROWS)", f"add_columns({rows}, is_live, {{}})", store
            )

    def _writes(self, outers_last: bool) -> Iterator[_Task]:
        offset = 0  # among the totals
        for slot, output in enumerate(self._stage.outputs):
            at, value = output.value, self._values[output.value]
            if value.op == "outer":
                for down, across in product(*map(self._blocks, value.shape)):
                    work = partial(self._outer, value, offset, down, across)
                    column = max(down.first, across.first) + outers_last
                    yield _Task(max(value.operands), column, work)
            elif output.kind == "total":
                for block in self._blocks_of(value):
                    yield _Task(at, block.first, partial(self._column_sum, at, offset, block))
            else:
                for block in self._blocks_of(value):
                    yield _Task(at, block.first, partial(self._store, slot, output, block))
            offset += value.size * (output.kind == "total")

    def _early_matmuls(self) -> Iterator[_Task]:
        """A matmul into fewer columns takes each block of its operand as soon as there is one."""
        for dense in (value for value in self._values if value.op == "dense"):
            [x] = dense.operands
            downs, results = self._blocks_of(self._values[x]), self._blocks_of(dense)
            if len(downs) > len(results):
                for (steps, down), block in product(enumerate(downs, 1), results):
                    yield _Task(x, down.first, partial(self._multiply, dense, block, steps))

    def _first_pass(self, sums: Sequence[int], inputs: Sequence[int]) -> None:
        """The sums of a norm's backward that has no registers for its rows, and reads them twice.

        The `inputs` of layers in the same stage wait in shared memory meanwhile, and the layers'
        results in half precision.
        """
        values, rows = self._values, list[set[int]]()  # the loads that each value comes from
        for at, value in enumerate(values):
            is_row = value.op == "load" and value.detail[1] != "parameter"
            rows.append({at} if is_row else set().union(*(rows[k] for k in value.operands)))
        for x in inputs:
            for block in self._blocks_of(values[x]):
                self._of_live_rows(self._operand(x, block))
            for statistic in (at for at in sums if rows[at] <= rows[x]):
                self._value(statistic, _COLUMN)
            self._forget()
        for at in sums:
            self._value(at, _COLUMN)
        self._forget()

    def _print_outputs(self) -> None:
        """All that can be done with one block of columns is done before the next block."""
        values, levels = self._values, list[int]()
        for value in values:
            is_matmul = value.op == "dense" and not self._widens(value)
            earlier = max((levels[at] for at in value.operands), default=0)
            levels.append(earlier + (value.is_reduction or is_matmul))  # those need whole rows
        sums = [at for at, value in enumerate(values) if value.op in FEATURE_REDUCTIONS]
        inputs = [value.operands[1] for value in values if value.op == "outer"]
        widest = max((values[values[at].operands[0]].size for at in sums), default=0)
        has_totals = any(output.kind == "total" for output in self._stage.outputs)
        two_passes = has_totals and widest > (MAX_SHARED_WIDTH if inputs else WIDEST_BLOCK)
        if two_passes:
            self._first_pass(sums, inputs)
            levels = [max(level, levels[sums[-1]]) for level in levels]
        tasks = [*self._writes(outers_last=two_passes), *self._early_matmuls()]
        for task in sorted(tasks, key=lambda task: (levels[task.needs], task.column, task.needs)):
            task.work()

    def printed(self) -> Printed:
        for at, value in enumerate(self._values):
            if value.op == "load" and value.size == 1:  # first, or it would wait for all fetches
                self._value(at, _COLUMN)
        self._print_outputs()
        buffer = self._buffer.lay_out()
        steps = ([line] if isinstance(line, str) else buffer.steps[line] for line in self._lines)
        firsts, news, stores = zip(*self._totals, strict=True) if self._totals else ((), (), ())
        last = "tl.zeros((), tl.int32)"
        bodies = {
            "read_weights": [
                f"return {print_tuple([*self._weights])}, {print_tuple(firsts, last)}"
            ],
            "fill_buffer": [*buffer.first, "pass"],
            "take_tile": [
                *chain.from_iterable(steps),
                f"return {print_tuple(news, f'totals[{len(news)}]')}",
            ],
            "write_totals": [*stores, "pass"],
        }
        return Printed(print_functions(FUNCTIONS, bodies), buffer.size)


def print_stage(stage: Stage, layouts: Sequence[Layout], tile: Tile, is_batched: bool) -> Printed:
    return _Printer(stage, layouts, tile, is_batched).printed()
