"""The skeleton that runs one stage of a row program: a walk over the work items of an index plan.

A program takes ITEMS items side by side, and LANES edges of each at a time. What it computes for
them is printed by `rows.printer`, as functions that the kernel is given as constants.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse.kernels.graph.printed import load_printed
from meshfuse.kernels.graph.segments import join_partials
from meshfuse.kernels.runtime.launch import ceil_div, launch, multiprocessors
from meshfuse.kernels.runtime.limits import interpreting, partial_count
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials
from meshfuse.rows.printer import FUNCTIONS, print_stage
from meshfuse.rows.program import Value, padded
from meshfuse.rows.schedule import Stage, read_stage

_EDGES_A_RUN = 28
# Of a walk that also sums over all edges. On an H100, one of width 512 takes 1.84 ms with all the
# warps that can be resident, 1.92 with half of them, and 2.80 with a quarter.
_WARPS_A_MULTIPROCESSOR = 64


class Tile(NamedTuple):
    items: int
    lanes: int
    warps: int
    registers: int | None = None  # for each thread; the assembler then uses them to load early


@triton.jit
def advance(tensors: tl.tuple, strides: tl.tuple, member: tl.tensor) -> tl.tuple:
    """The pointers to one member of the batch."""
    moved: tl.tuple = ()
    for i in tl.static_range(len(tensors)):
        moved += (tensors[i] + member * strides[i],)
    return moved


@triton.jit
def read_items(
    items: tl.tensor, band: tl.tensor, count: tl.tensor, ITEMS: tl.constexpr
) -> tl.tuple:
    """The band's items; their segments, first positions and lengths; and the greatest length.

    A single item gives scalars, because Triton loads a vector again for each layout that reads it.
    """
    item = tl.cast(band, tl.int64) * ITEMS
    if ITEMS > 1:
        item += tl.arange(0, ITEMS)
    entry = items + 4 * tl.minimum(item, count - 1)
    start, stop, segment = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    length = tl.where(item < count, stop - start, 0)
    longest = length
    if ITEMS > 1:
        longest = tl.max(length)
    return item, segment, start, length, longest


@triton.jit
def as_vector(numbers: tl.tensor) -> tl.tensor:
    """With an entry for each item, even if there is only one."""
    if len(numbers.shape) == 0:
        numbers = numbers[None]
    return numbers


@triton.jit
def store_items(
    value: tl.tensor,
    item: tl.tensor,
    length: tl.tensor,
    counts: tl.tuple,
    out: tl.tensor,
    partials: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    EMPTY: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """Write each item's result: a partial's to `partials`, and a whole segment's to `out`."""
    partial_count, count, has_partials = counts
    is_partial = (item < partial_count) & (length > 0)
    is_segment = (item >= partial_count) & (item < count)
    if inside is not None:
        is_partial, is_segment = is_partial & inside, is_segment & inside
    if has_partials:
        tl.store(partials + item * WIDTH + column, value, is_partial)
    if MEAN:
        value /= tl.maximum(length, 1)
    if EMPTY is not None:
        value = tl.where(length > 0, value, EMPTY)
    tl.store(out + (item - partial_count) * WIDTH + column, value, is_segment)


@triton.jit(do_not_specialize=["partial_count", "count", "programs", "run"])
def walk_kernel(
    operands: tl.tuple,
    indices: tl.tuple,
    outputs: tl.tuple,
    partials: tl.tuple,
    order: tl.tensor,
    items: tl.tensor,
    partial_count: tl.tensor,
    count: tl.tensor,
    programs: tl.tensor,
    run: tl.tensor,
    batch_strides: tl.tuple,
    read_parameters: tl.constexpr,
    read_segments: tl.constexpr,
    read_edges: tl.constexpr,
    take_edges: tl.constexpr,
    write_segments: tl.constexpr,
    write_totals: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """`programs` of them work on each member of the batch, and take `run` tiles at a time."""
    program = tl.program_id(0)
    if batch_strides is not None:
        member, program = (program // programs).to(tl.int64), program % programs
        operands = advance(operands, batch_strides[0], member)
        outputs = advance(outputs, batch_strides[1], member)
        partials = advance(partials, batch_strides[2], member)
    fixed, totals = read_parameters(operands, ITEMS)
    bands = tl.cdiv(count, ITEMS)
    for first in range(program * run, bands, programs * run):
        for band in range(first, tl.minimum(first + run, bands)):
            item, segment, start, length, longest = read_items(items, band, count, ITEMS)
            # On most meshes no segment is long, and the items for partials are all empty.
            if (longest > 0) | ((band + 1) * ITEMS > partial_count):
                own, sums = read_segments(
                    operands, fixed, as_vector(segment), as_vector(length) > 0
                )
                for step in range(0, longest, LANES):
                    # The lanes are unrolled, and not an axis of the tile, which Triton would spread
                    # over threads. A lane past the end reads the last edge again: loads without a
                    # mask take fewer instructions, and the compiler then starts them all together.
                    edges: tl.tuple = ()
                    for lane in tl.static_range(LANES):
                        position = tl.maximum(start + tl.minimum(step + lane, length - 1), 0)
                        edges += (tl.load(order + position),)
                    loaded: tl.tuple = ()
                    for lane in tl.static_range(LANES):
                        loaded += (read_edges(operands, indices, edges[lane]),)
                    for lane in tl.static_range(LANES):
                        edge, live = as_vector(edges[lane]), step + lane < as_vector(length)
                        sums, totals = take_edges(
                            outputs, fixed, own, loaded[lane], sums, totals, edge, live
                        )
                counts = (partial_count, count, band * ITEMS < partial_count)
                write_segments(outputs, partials, sums, as_vector(item), as_vector(length), counts)
    write_totals(outputs, totals, program * (tl.num_programs(0) // programs))


@functools.lru_cache(1024)
def _functions(text: str, strides: tuple[int, ...]) -> tuple[Any, ...]:
    source = print_stage(read_stage(text), strides)
    module = load_printed(source, store_items=store_items, as_vector=as_vector)
    return tuple(getattr(module, name) for name in FUNCTIONS)


def _size(value: Value) -> int:
    return math.prod(padded(value.shape))


def choose_tile(stage: Stage, itemsizes: Sequence[int]) -> Tile:
    """The walk waits on memory, so it loads as many edges at once as the registers allow.

    A row takes as few warps as it can, since warps exchange their sums through shared memory.
    """
    if interpreting():  # which takes as long for any tile, and runs the programs one by one
        return Tile(16, 2, 4)
    widest = max(map(_size, stage.values))
    loads = [value for value in stage.values if value.op == "load"]
    on_edges = [load for load in loads if load.detail[1] not in ("segment", "parameter")]
    sums = [stage.values[output.value] for output in stage.outputs if output.kind != "edges"]
    # In registers for each element that a thread has of the widest value.
    held = sum(_size(value) for value in (*loads, *sums) if value not in on_edges) / widest
    loaded = sum(_size(load) * itemsizes[load.detail[0]] / 4 for load in on_edges) / widest
    if widest < 64:
        return Tile(min(512 // widest, 128), 4, 4)
    elements = 8 if held + loaded <= 8 else 4
    lanes = 3 if held <= 2 and elements * loaded <= 6 else 2
    warps = min(max(widest // (32 * elements), 1), 16)
    # A few products and sums, as in attention, fit 64 registers. A limit would make others spill.
    is_light = sum(map(_size, stage.values)) <= 8 * widest and loaded < 1.1 and len(loads) <= 7
    registers = 64 if is_light and not stage.is_precise and 1 < warps <= 8 else None
    return Tile(max(32 * warps * elements // widest, 1), lanes, warps, registers)


def _choose_run(edges: int, count: int, tile: Tile, device: torch.device) -> int:
    """How many tiles of items a program takes in a row.

    Neighbours share their lines of the plan, and often their rows, so a run finds those in the L1
    cache. With three edges a segment that saves a quarter of the time on an H100. Longer runs
    spread the running programs over more rows than the L2 cache holds.
    """
    segments = count - partial_count(edges)
    by_edges = _EDGES_A_RUN * segments // max(edges * tile.items, 1)
    by_programs = count // (tile.items * 32 * multiprocessors(device))  # enough to fill the GPU
    return max(min(by_edges, by_programs, 8), 1)


def walk(
    text: str,
    operands: Sequence[Tensor],
    indices: Sequence[Tensor],
    order: Tensor,
    items: Tensor,
    outputs: Sequence[Tensor],
) -> None:
    """Run a stage. Operands and outputs are [batch, rows, width]; an operand's batch may be one."""
    stage, batch, count = read_stage(text), outputs[0].shape[0], items.shape[0]
    tile = choose_tile(stage, [operand.itemsize for operand in operands])
    partial_rows = partial_count(order.shape[0])
    kinds = [output.kind for output in stage.outputs]
    if "total" in kinds:  # each program leaves a row of partial sums, so their number is bounded
        resident = _WARPS_A_MULTIPROCESSOR * multiprocessors(items.device) // tile.warps
        run, programs = 1, min(ceil_div(count, tile.items), ceil_div(resident, batch))
    else:
        run = _choose_run(order.shape[0], count, tile, items.device)
        programs = ceil_div(count, tile.items * run)
    written = [
        scratch(out, programs, 1, out.numel()) if kind == "total" else out
        for out, kind in zip(outputs, kinds, strict=True)
    ]
    reduced = {at: out for at, out in enumerate(outputs) if kinds[at] == "segments"}
    partials = [scratch(out, batch, partial_rows, out.shape[2]) for out in reduced.values()]
    groups = tuple(operands) or (items,), tuple(written), tuple(partials) or (items,)
    members = groups[0], outputs, groups[2]  # a program's totals lie as `outputs` do
    batch_strides = tuple(tuple(t.stride(0) * (len(t) == batch) for t in each) for each in members)
    launch(
        walk_kernel,
        batch * programs,
        (groups[0], tuple(indices) or None, *groups[1:], order, items),
        (partial_rows, count, programs, run, batch_strides if batch > 1 else None),
        (*_functions(text, tuple(t.stride(1) for t in operands)), tile.items, tile.lanes),
        num_warps=tile.warps,
        maxnreg=tile.registers,
        enable_fp_fusion=not stage.is_exact,
    )
    for (at, out), rows in zip(reduced.items(), partials, strict=True):
        kind = stage.values[stage.outputs[at].value].op.removeprefix("segment_")
        join_partials(rows, items, out, kind)
    for out, rows, kind in zip(outputs, written, kinds, strict=True):
        if kind == "total":
            sum_partials(rows, [out])
