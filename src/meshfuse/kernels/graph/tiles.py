"""The skeleton that runs one stage of a row program with dense layers, on tiles of rows.

Each program loads the weights once, and the programs take the tiles in turn. What they compute is
printed by `rows.dense.printer`. Edges come in the order of their receivers, so that the gathered
rows of one tile are mostly those of its neighbours, and come from the cache.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse import versions
from meshfuse.kernels.graph import fragments, lookahead, products
from meshfuse.kernels.graph.fragments import own_rows
from meshfuse.kernels.graph.lookahead import find_buffer, wait_for_blocks
from meshfuse.kernels.graph.pointwise import IS_COMPILED
from meshfuse.kernels.graph.printed import load_printed
from meshfuse.kernels.runtime.launch import Shared, ceil_div, launch, multiprocessors
from meshfuse.kernels.runtime.limits import interpreting
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials
from meshfuse.rows.dense.printer import FUNCTIONS, print_stage, vector_size
from meshfuse.rows.dense.stages import MIN_MEMBER_TILES, Layout, Tile, choose_tile, read_stage
from meshfuse.rows.program import dtype_name


@triton.jit
def starts_of(
    tensor: tl.tensor, rows: tl.tuple, WHICH: tl.constexpr, STRIDE: tl.constexpr, batch: tl.tensor
) -> tl.tuple:
    """Pointers to each thread's pair of rows, or to the one row of a parameter. See `_gathered`."""
    starts: tl.tuple = ()
    for i in tl.static_range(1 if STRIDE == 0 and batch is None else 2):
        start = tensor + rows[i][WHICH].to(tl.int64) * STRIDE
        if batch is not None:
            start += rows[i][0].to(tl.int64) * batch
        starts += (start,)
    return starts


@triton.jit
def _top(tile: tl.tensor, members: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The position of a tile's first row."""
    return (tile if members is None else tile // members) * ROWS


@triton.jit
def _edges(
    tile: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    members: tl.tensor,
    IS_BATCHED: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """For each row of a pair, its member and its edge. A row past the end repeats the last."""
    own = own_rows(ROWS)
    edges: tl.tuple = ()
    for i in tl.static_range(2):
        position = tl.minimum(_top(tile, members, ROWS) + own[i], count - 1)
        if members is not None:
            member, edge = tile % members, position
        else:
            member = position // rows if IS_BATCHED else tl.zeros_like(position)
            edge = position - member * rows
        edges += ((member, edge if order is None else tl.load(order + edge)),)
    return edges


@triton.jit
def _gathered(edges: tl.tuple, indices: tl.tuple) -> tl.tuple:
    """For each row of a pair: its member, its edge, and then the edge's entry of each index."""
    rows: tl.tuple = ()
    for i in tl.static_range(2):
        row = edges[i]
        if indices is not None:
            for k in tl.static_range(len(indices)):
                row += (tl.load(indices[k] + edges[i][1]),)
        rows += (row,)
    return rows


@triton.jit
def publish_weights() -> None:
    """Wait until all warps have put the weights in shared memory, where the tensor cores see them.

    Otherwise Triton puts that barrier inside the loop, and the warps wait in every turn.
    """
    if IS_COMPILED:
        tl.inline_asm_elementwise("fence.proxy.async.shared::cta;", "=r", [], tl.int32, False, 1)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["rows", "count", "members"])
def tiles_kernel(
    operands: tl.tuple,
    indices: tl.tuple,
    outputs: tl.tuple,
    sums: tl.tensor,
    order: tl.tensor,
    spare: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    members: tl.tensor,
    batch_strides: tl.tuple,
    read_weights: tl.constexpr,
    fill_buffer: tl.constexpr,
    take_tile: tl.constexpr,
    write_totals: tl.constexpr,
    SUMS: tl.constexpr,
    BUFFER_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each member has `rows`, and the tiles cover `count`: the rows of all members, end to end.

    With a number of `members`, the tiles cover one member's rows instead, and the members take each
    tile in turn. What they share then comes from the cache.

    A program leaves SUMS numbers in `sums`: its share of the parameters' gradients. `spare` is only
    for the interpreter (see `lookahead`).
    """
    IS_BATCHED: tl.constexpr = batch_strides is not None
    program, programs = tl.program_id(0), tl.num_programs(0)
    buffer = find_buffer(spare, BUFFER_BYTES) if BUFFER_BYTES else 0
    # Rows are fetched one tile ahead. So that nothing waits, the indices are read two tiles ahead
    # and the order three.
    here = _gathered(_edges(program, order, rows, count, members, IS_BATCHED, ROWS), indices)
    ahead = _gathered(
        _edges(program + programs, order, rows, count, members, IS_BATCHED, ROWS), indices
    )
    edges = _edges(program + 2 * programs, order, rows, count, members, IS_BATCHED, ROWS)
    fill_buffer(operands, batch_strides, buffer, here)
    weights, totals = read_weights(operands, ROWS)
    publish_weights()
    tiles = tl.cdiv(count, ROWS) * (1 if members is None else members)
    # Without `disable_licm`, addresses are computed before the loop and then take up registers.
    for tile in tl.range(program, tiles, programs, num_stages=1, disable_licm=True):
        if indices is None:  # then the rows are computed again, which takes fewer registers
            here = _edges(tile, order, rows, count, members, IS_BATCHED, ROWS)
            ahead = _edges(tile + programs, order, rows, count, members, IS_BATCHED, ROWS)
        later = _gathered(edges, indices)
        edges = _edges(tile + 3 * programs, order, rows, count, members, IS_BATCHED, ROWS)
        left, own = count - _top(tile, members, ROWS), own_rows(ROWS)
        live, is_live = (own[0] < left, own[1] < left), tl.arange(0, ROWS)[:, None] < left
        totals = take_tile(
            operands,
            outputs,
            batch_strides,
            weights,
            totals,
            buffer,
            here,
            ahead,
            live,
            is_live,
            rows,
            ROWS,
        )
        here, ahead = ahead, later
    wait_for_blocks(0)
    if sums is not None:
        write_totals(totals, sums + program * SUMS)


@functools.lru_cache(1024)
def _functions(
    text: str, layouts: tuple[Layout, ...], tile: Tile, is_batched: bool
) -> tuple[tuple[Any, ...], int]:
    """The printed functions, and the size of the buffer that they need."""
    helpers = {
        name: part
        for name, part in (vars(fragments) | vars(lookahead) | vars(products)).items()
        if isinstance(part, type(starts_of))
    }
    source, buffer_bytes = print_stage(read_stage(text), layouts, tile, is_batched)
    module = load_printed(source, starts_of=starts_of, **helpers)
    return tuple(getattr(module, name) for name in FUNCTIONS), buffer_bytes


def _layout(operand: Tensor) -> Layout:
    dtype, (batch, rows, width) = dtype_name(operand.dtype), operand.shape
    between, stride, step = operand.stride()
    between, stride = between * (batch > 1), stride * (rows > 1)
    vector = vector_size(dtype, operand.data_ptr() // operand.itemsize, between, stride, width)
    return Layout(dtype, stride, step, vector, between != 0)


def take_tiles(
    text: str,
    operands: Sequence[Tensor],
    indices: Sequence[Tensor],
    order: Tensor | None,
    outputs: Sequence[Tensor],
    batch: int,
    rows: int,
) -> None:
    """Run a stage. Operands and outputs are [batch, rows, width]; an operand's batch may be one."""
    stage, like = read_stage(text), outputs[0]
    layouts = tuple(map(_layout, operands))
    tile = choose_tile(stage, layouts)
    takes_turns = batch > 1 and rows >= MIN_MEMBER_TILES * tile.rows
    count, members = (rows, batch) if takes_turns else (batch * rows, None)
    tiles = ceil_div(count, tile.rows) * (members or 1)
    programs = min(tiles, tile.resident * multiprocessors(like.device))
    totals = [out for out, each in zip(outputs, stage.outputs, strict=True) if each.kind == "total"]
    summed = sum(total.numel() for total in totals)
    sums = scratch(like, programs, summed) if totals else None
    batch_strides = tuple(tuple(t.stride(0) for t in group) for group in (operands, outputs))

    def run(tile: Tile) -> None:
        functions, size = _functions(text, layouts, tile, batch > 1)
        spare = scratch(like, programs, size, dtype=torch.uint8) if interpreting() else None
        launch(
            tiles_kernel,
            programs,
            (tuple(operands), tuple(indices) or None, tuple(outputs), sums, order, spare),
            (rows, count, members, batch_strides if batch > 1 else None),
            (*functions, summed, size, tile.rows),
            Shared(size, is_all=False),
            num_warps=tile.warps,
            num_stages=1,
            maxnreg=min(255, 2048 // (tile.warps * tile.resident) // 8 * 8),
        )

    # The buffer sets a private field of Triton's, and relies on its choice of a layout.
    tile = tile if versions.is_tested("triton", triton.__version__) else tile._replace(room=0)
    try:
        run(tile)
    except triton.OutOfResources as error:  # what Triton takes itself is only estimated
        _, size = _functions(text, layouts, tile, batch > 1)
        run(tile._replace(room=size - (error.required - error.limit)))
    if sums is not None:
        sum_partials(sums, totals)
