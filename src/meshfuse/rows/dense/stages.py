"""What one kernel computes, and what that takes of a multiprocessor. All tuning is here."""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from meshfuse.rows.program import Output, Value
from meshfuse.rows.schedule import as_tuples

GRAIN = 32  # columns: four threads share a row, and each takes eight at a time
WIDEST_BLOCK = 128
SHARED_BYTES = 227 << 10  # that one program may have on Hopper
_RESERVED_BYTES = 1 << 10  # of shared memory, that CUDA takes for each program
# Of one kernel's weights. The rest is for backward's operands, and for rows on their way.
MAX_WEIGHT_BYTES = 160 << 10
# Of one kernel. At width 32, Triton compiles a forward of 8 layers in 2.5 s, and one of 24 in 20.
MAX_LAYERS = 6
# Of a weight's gradient that a kernel sums in its registers: 64 for each of 256 threads.
MAX_SUMMED_WEIGHT = 128 * 128
# Backward computes a layer's result again from a kept one through this many layers and weights.
MAX_REPEATED_LAYERS = 2
MAX_REPEATED_BYTES = 80 << 10
MAX_JOINED_ROWS = 3  # that a stage with a norm and a layer reads: an input and two gradients
MIN_MEMBER_TILES = 32  # to get tiles of its own, of which the last is partly empty
MAX_WIDTH = 256  # a row of float32 sums then fills half of a thread's registers
MAX_TRAINED_NORM = 160  # whose backward holds two whole rows; at 192 it spills
MAX_SHARED_WIDTH = 64  # long work on wider rows cannot share the registers with a weight's gradient


class Stage(NamedTuple):
    """What one kernel computes. Its outputs are rows, or totals over all rows."""

    values: tuple[Value, ...]
    outputs: tuple[Output, ...]
    dtype: str  # in which the layers multiply; float32 stands for TF32

    @property
    def edge_slots(self) -> set[int]:
        """The operands that have a row for each of the stage's."""
        return {v.detail[0] for v in self.values if v.op == "load" and v.detail[1] == "edge"}


@functools.lru_cache(1024)
def read_stage(text: str) -> Stage:
    values, outputs, dtype = as_tuples(json.loads(text))
    return Stage(tuple(Value(*v) for v in values), tuple(Output(*o) for o in outputs), dtype)


class Block(NamedTuple):
    """Columns of a row that are one Triton tile."""

    first: int
    size: int


def padded(width: int) -> int:
    return -(-width // GRAIN) * GRAIN


def blocks(width: int, most: int = WIDEST_BLOCK) -> list[Block]:
    """A tile's sides are powers of two, so 96 columns are a block of 64 and one of 32."""
    found, first = [], 0
    while left := padded(width) - first:
        found.append(Block(first, size := min(1 << left.bit_length() - 1, most)))
        first += size
    return found


def blocks_in(stage: Stage, width: int) -> list[Block]:
    """Narrower blocks take fewer registers. Wide rows need them, and so do several layers side by
    side, as in a gate."""
    values, depths = stage.values, list[int]()  # how many layers lead to each value
    for value in values:
        depths.append(max((depths[at] for at in value.operands), default=0) + (value.op == "dense"))
    outers = [value.shape for value in values if value.op == "outer"]
    if width > WIDEST_BLOCK:
        # In TF32, narrow blocks of a gradient would get the slow kind of matmul: on an H100,
        # SchNet's first layer would take 1.64 ms in backward instead of 1.13.
        if stage.dtype == "float32" and any(shape[0] == width for shape in outers):
            return blocks(width)
        return blocks(width, GRAIN if outers else 2 * GRAIN)
    # The terms of one layer share an accumulator, so this counts the layers' rounded results.
    results = {
        at for at, value in enumerate(values) if value.op == "round" and _is_result(values, at)
    }
    abreast = max(Counter(depths[at] for at in results).values(), default=1)
    return blocks(width, WIDEST_BLOCK if outers else max(WIDEST_BLOCK >> abreast - 1, GRAIN))


def _is_result(values: Sequence[Value], at: int) -> bool:
    """Whether a value is a matmul with at most some addends."""
    is_sum = values[at].op in ("add", "round")
    return values[at].op == "dense" or (
        is_sum and any(_is_result(values, k) for k in values[at].operands)
    )


def weight_bytes(width: int, depth: int, dtype: str) -> int:
    return padded(width) * padded(depth) * (4 if dtype == "float32" else 2)


def weights_on_chip(values: Sequence[Value], among: Iterable[int], dtype: str) -> int:
    """In bytes. Tensor cores read half precision in either order, but TF32 in only one."""
    copies = {}
    for layer in (values[at] for at in among if values[at].op == "dense"):
        key = layer.detail if dtype == "float32" else layer.detail[0]
        copies[key] = weight_bytes(layer.size, values[layer.operands[0]].size, dtype)
    return sum(copies.values())


def staging_bytes(values: Iterable[Value], rows: int, dtype: str) -> int:
    """Of shared memory, through which the operands of sums over a tile's rows pass."""
    shapes = [value.shape for value in values if value.op == "outer"]
    operands = sum(blocks(width)[0].size + padded(depth) for width, depth in shapes)
    return rows * max(operands * (4 if dtype == "float32" else 2), 2 * WIDEST_BLOCK)


def is_summed_on_chip(outer: Value, dtype: str) -> bool:
    """Whether a kernel sums a weight's gradient. Otherwise it writes the operands for cuBLAS."""
    width, depth = outer.shape
    shared = 2 * weight_bytes(width, depth, dtype) + staging_bytes([outer], 128, dtype)
    return padded(width) * padded(depth) <= MAX_SUMMED_WEIGHT and shared <= SHARED_BYTES


class Layout(NamedTuple):
    """What a kernel has compiled in of an operand [batch, rows, width]."""

    dtype: str
    stride: int  # from row to row
    step: int  # from column to column; only a weight's may differ from one
    vector: int  # the most elements to which every row is aligned
    is_batched: bool

    @property
    def itemsize(self) -> int:
        return {"float32": 4, "float16": 2, "bfloat16": 2}.get(self.dtype, 1)

    @property
    def can_be_fetched(self) -> bool:
        """Whether it has rows that can be copied to shared memory, 16 bytes at a time."""
        return self.stride != 0 and self.vector * self.itemsize == 16


class Tile(NamedTuple):
    warps: int  # each takes 16 rows
    resident: int  # programs on one multiprocessor
    room: int = 0  # the bytes of shared memory that a program has left for its buffer

    @property
    def rows(self) -> int:
        return 16 * self.warps


def shared_vectors(stage: Stage, layouts: Sequence[Layout]) -> dict[int, int]:
    """The width of each parameter that all rows share, by slot."""
    loads = (value for value in stage.values if value.op == "load" and value.size > 1)
    return {
        load.detail[0]: load.size
        for load in loads
        if load.detail[1] == "parameter" and not layouts[load.detail[0]].is_batched
    }


def vector_bytes(width: int) -> int:
    """In shared memory a parameter is float32."""
    return 4 * padded(width)


def choose_tile(stage: Stage, layouts: Sequence[Layout]) -> Tile:
    """A thread has up to 255 registers, so that eight warps fill a multiprocessor.

    As two programs they are out of step, and one computes while the other waits for memory. As one
    they hold the weights once, and have more room for rows. So two need room for all of theirs.
    """
    values, dtype = stage.values, stage.dtype
    weights = weights_on_chip(values, range(len(values)), dtype)
    summed = sum(padded(v.shape[0]) * padded(v.shape[1]) for v in values if v.op == "outer")
    has_sums = any(output.kind == "total" for output in stage.outputs)

    def room(warps: int, resident: int) -> int:
        share = (SHARED_BYTES + _RESERVED_BYTES) // resident - _RESERVED_BYTES
        return share - weights - has_sums * staging_bytes(values, 16 * warps, dtype)

    rows = ((value, layouts[value.detail[0]]) for value in values if value.op == "load")
    row_bytes = sum(padded(v.size) * layout.itemsize for v, layout in rows if layout.can_be_fetched)
    wanted = 64 * row_bytes + sum(map(vector_bytes, shared_vectors(stage, layouts).values()))
    is_enough = room(4, 2) >= (wanted if room(8, 1) >= 0 else 0)
    if is_enough and 2 * summed <= MAX_SUMMED_WEIGHT:
        tile = Tile(4, 2)
    else:
        tile = Tile(8 if room(8, 1) >= 0 else 4, 1)
    # The buffer follows Triton's own shared memory, which is certain to exist only with a matmul.
    return tile._replace(room=room(tile.warps, tile.resident)) if weights or summed else tile
