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
FETCHED_ITEMSIZE = 2  # only rows of half precision wait in shared memory
# Of one kernel's weights. The rest is for backward's operands, and for the L1 cache.
MAX_WEIGHT_BYTES = 160 << 10
# Of one kernel. At width 32, Triton compiles a forward of 8 layers in 2.5 s, and one of 24 in 20.
MAX_LAYERS = 6
# Of a weight's gradient that a kernel sums in its registers: 64 for each of 256 threads.
MAX_SUMMED_WEIGHT = 128 * 128
# Backward computes a layer's result again from a kept one through this many layers and weights.
MAX_REPEATED_LAYERS = 2
MAX_REPEATED_BYTES = 80 << 10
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
    has_outer = any(value.op == "outer" for value in values)
    if width > WIDEST_BLOCK:
        return blocks(width, GRAIN if has_outer else 2 * GRAIN)
    # The terms of one layer share an accumulator, so this counts the layers' rounded results.
    results = {
        at for at, value in enumerate(values) if value.op == "round" and _is_result(values, at)
    }
    abreast = max(Counter(depths[at] for at in results).values(), default=1)
    return blocks(width, WIDEST_BLOCK if has_outer else max(WIDEST_BLOCK >> abreast - 1, GRAIN))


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


class Tile(NamedTuple):
    warps: int  # each takes 16 rows
    resident: int  # programs on one multiprocessor
    fetched: tuple[int, ...] = ()  # the loads whose rows wait in shared memory, by position
    fetched_bytes: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.warps


def _with_fetched_rows(tile: Tile, stage: Stage, layouts: Sequence[Layout], taken: int) -> Tile:
    """Fill the shared memory that is left. Tables come last, as their rows are often in a cache.

    That memory is taken from the L1 cache, which rows of float32 need: a thread reads each sector
    of theirs in two loads. On an H100, the last stage of an edge update takes 0.51 ms instead of
    0.70 in half precision, and would take 1.49 instead of 0.83 under autocast.
    """
    room = (SHARED_BYTES + _RESERVED_BYTES) // tile.resident - _RESERVED_BYTES - taken
    rows = {
        at: (value, layouts[value.detail[0]])
        for at, value in enumerate(stage.values)
        if value.op == "load" and value.detail[1] != "parameter" and value.size > 1
    }
    is_half = all(layout.dtype in ("float16", "bfloat16") for _, layout in rows.values())
    if not is_half or not any(value.op in ("dense", "outer") for value in stage.values):
        return tile
    for at, (load, layout) in sorted(rows.items(), key=lambda row: row[1][0].detail[1] != "edge"):
        size = tile.fetched_bytes + tile.rows * padded(load.size) * FETCHED_ITEMSIZE
        if layout.stride and layout.vector * FETCHED_ITEMSIZE == 16 and size <= room:
            tile = tile._replace(fetched=(*tile.fetched, at), fetched_bytes=size)
    return tile


def choose_tile(stage: Stage, layouts: Sequence[Layout]) -> Tile:
    """A thread has up to 255 registers, so that eight warps fill a multiprocessor.

    As two programs they are out of step, and one computes while the other waits for memory. As one
    they hold the weights once, and have more room for rows.
    """
    values, dtype = stage.values, stage.dtype
    shared = weights_on_chip(values, range(len(values)), dtype)
    summed = sum(padded(v.shape[0]) * padded(v.shape[1]) for v in values if v.op == "outer")
    has_sums = any(output.kind == "total" for output in stage.outputs)
    narrow, wide = (shared + has_sums * staging_bytes(values, rows, dtype) for rows in (64, 128))
    tiles = []
    if 2 * narrow <= SHARED_BYTES - _RESERVED_BYTES and 2 * summed <= MAX_SUMMED_WEIGHT:
        tiles.append(_with_fetched_rows(Tile(4, 2), stage, layouts, narrow))
    if wide <= SHARED_BYTES:
        tiles.append(_with_fetched_rows(Tile(8, 1), stage, layouts, wide))
    tiles = tiles or [_with_fetched_rows(Tile(4, 1), stage, layouts, narrow)]
    return max(tiles, key=lambda tile: sum(values[at].detail[1] == "edge" for at in tile.fetched))
