"""`epilogue_matmul` for many rows on Hopper, with a panel of the weight held in shared memory.

Tiles that stream both operands are bound by the L2 cache, and stop multiplying while their epilogue
waits for memory. Here a persistent program keeps the weights of 128 output columns, the *panel*,
and only rows stream by. Its warps have two roles:

    producer     one warp, which has TMA load the rows into a ring of slots
    consumers    warpgroups that take turns on the tensor cores, a tile of 64 rows each. While one
                 multiplies, the others store their last tile and read the addends of their next

`wgmma` leaves each thread pairs of columns. The panel's columns are shuffled so that those pairs
are neighbours in memory. The epilogue then moves 16 bytes a thread, and needs no shared memory.

This module is in Gluon, whose names change with each release of Triton. Import it only if
`has_gluon()`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from meshfuse.kernels.activations import activate, through_activation
from meshfuse.kernels.matmul.tiles import halve
from meshfuse.kernels.runtime.launch import can_describe, ceil_div, launch, multiprocessors
from meshfuse.kernels.runtime.limits import MAX_MATMUL_INPUTS
from meshfuse.kernels.runtime.replay import scratch
from meshfuse.kernels.sum_partials import sum_partials

ROWS, COLUMNS, STEP = gl.constexpr(64), gl.constexpr(128), gl.constexpr(64)  # STEP: along the depth
CONSUMERS, WARPS = gl.constexpr(3), gl.constexpr(4)  # WARPS: of a consumer
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
# Two ways to load a [depth, columns] block of a weight, 16 bytes a thread.
ALONG_DEPTH = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
ALONG_COLUMNS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))

synchronise = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6

MAX_STEPS = 8  # a panel of 128 KiB
MAX_ADDENDS = 3
MIN_WIDTH, MAX_WIDTH = 256, 1024
MIN_TILES = 16  # for each program, to pay for loading its panel


@dataclass(frozen=True)
class Problem:
    """What is compiled into the kernel."""

    width: int
    depths: tuple[int, ...]
    weight_strides: tuple[tuple[int, ...], ...]
    addend_strides: tuple[int, ...]
    gathers: int
    activation: str | None
    run: int  # how many adjacent columns a thread holds: 16 bytes of the result
    slots: int  # in the ring

    @property
    def panels(self) -> int:
        return ceil_div(self.width, COLUMNS.value)

    @property
    def steps(self) -> int:
        return _steps(self.depths)

    @property
    def by_rows(self) -> bool:
        """Whether the panel is [columns, depth] like the first weight, and not the transpose."""
        return self.weight_strides[0][1] == 1

    @property
    def layout(self) -> gl.DistributedLinearLayout:
        """The accumulator's layout, by the columns that its registers stand for."""
        columns = [1 << bit for bit in range(COLUMNS.value.bit_length() - 1)]
        in_lanes = [self.run, 2 * self.run]
        return gl.DistributedLinearLayout(
            reg_bases=[[0, column] for column in columns if column not in in_lanes] + [[8, 0]],
            lane_bases=[[0, column] for column in in_lanes] + [[1, 0], [2, 0], [4, 0]],
            warp_bases=[[16, 0], [32, 0]],
            block_bases=[],
            shape=[ROWS.value, COLUMNS.value],
        )


def _steps(depths: Sequence[int]) -> int:
    return sum(ceil_div(depth, STEP.value) for depth in depths)


@gluon.jit
def transpose_pairs(tile: gl.tensor, OUTER: gl.constexpr, INNER: gl.constexpr) -> gl.tensor:
    """Reorder each OUTER x INNER pairs of columns as INNER x OUTER. No register moves."""
    groups = tile.reshape([tile.shape[0], COLUMNS // (2 * OUTER * INNER), OUTER, INNER, 2])
    return groups.permute([0, 1, 3, 2, 4]).reshape([tile.shape[0], COLUMNS])


@gluon.jit
def place(P: gl.constexpr) -> gl.tuple:
    """This program's first column, its first tile, and the distance to its next.

    The programs of one *team* have a panel each and take the same rows, which L2 then holds.
    """
    program = gl.program_id(0)
    return program % P.panels * COLUMNS, program // P.panels, gl.num_programs(0) // P.panels


@gluon.jit
def in_ring(count: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """The slot of a program's load number `count`, and the parity of its lap."""
    count = count.to(gl.uint32)  # which divides faster
    return (count % P.slots).to(gl.int32), (count // P.slots & 1).to(gl.int32)


@gluon.jit
def new_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each flips its parity when one thread arrives. A first wait for parity 1 passes at once."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=1)
    return barriers


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, which: gl.tensor, condition: gl.tensor) -> None:
    """One thread arrives for its warpgroup, so all of the warps must have come this far."""
    synchronise()
    mbarrier.arrive(barriers.index(which), pred=condition)


@gluon.jit
def load_panel(weights: gl.tuple, P: gl.constexpr) -> gl.shared_memory_descriptor:
    """A block for each step, with columns in the accumulator's order and zeros past the ends."""
    SHAPE: gl.constexpr = [P.steps, COLUMNS, STEP] if P.by_rows else [P.steps, STEP, COLUMNS]
    LAYOUT: gl.constexpr = ALONG_DEPTH if P.by_rows else ALONG_COLUMNS
    panel = gl.allocate_shared_memory(weights[0].dtype.element_ty, SHAPE, SWIZZLED)
    column = (place(P)[0] + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)))[None, :]
    step = 0
    for i in gl.static_range(len(weights)):
        starts = weights[i] + column.to(gl.int64) * P.weight_strides[i][0]
        for first in range(0, P.depths[i], STEP):
            k = (first + gl.arange(0, STEP, gl.SliceLayout(1, LAYOUT)))[:, None]
            inside = (column < P.width) & (k < P.depths[i])
            block = gl.load(starts + k.to(gl.int64) * P.weight_strides[i][1], inside, other=0.0)
            block = transpose_pairs(block, 4, P.run // 2)
            panel.index(step).store(block.permute([1, 0]) if P.by_rows else block)
            step += 1
    return panel


@gluon.jit
def produce(inputs: gl.tuple, ring: gl.tuple, rows: gl.tensor, P: gl.constexpr) -> None:
    """TMA reads zeros past a matrix's ends, so ragged rows and depths need no masks."""
    slots, filled, freed = ring
    _, team, teams = place(P)
    count = 0
    for tile in range(team, gl.cdiv(rows, ROWS), teams):
        for i in gl.static_range(len(P.depths)):
            for first in range(0, P.depths[i], STEP):
                slot, lap = in_ring(count, P)
                mbarrier.wait(freed.index(slot), lap ^ 1)
                mbarrier.expect(filled.index(slot), inputs[i].block_type.nbytes)
                tma.async_copy_global_to_shared(
                    inputs[i], [tile * ROWS, first], filled.index(slot), slots.index(slot)
                )
                count += 1


@gluon.jit
def multiply(
    start: gl.tensor,
    panel: gl.shared_memory_descriptor,
    ring: gl.tuple,
    turns: gl.shared_memory_descriptor,
    done: gl.tensor,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> gl.tensor:
    """start + rows @ panel, for consumer ME's next tile after the `done` that it has finished.

    Consumers must go in turn: a barrier tells only the parity of a lap, so one that ran ahead
    would take another's rows for its own.
    """
    slots, filled, freed = ring
    start = transpose_pairs(start, 4, P.run // 2)
    total = hopper.warpgroup_mma_init(gl.convert_layout(start, ACCUMULATOR, assert_trivial=True))
    count = (done * CONSUMERS + ME) * P.steps
    mbarrier.wait(turns.index(ME), (done & 1) ^ (ME == 0))
    for step in range(P.steps):  # unrolled, it would spill its descriptors
        slot, lap = in_ring(count + step, P)
        mbarrier.wait(filled.index(slot), lap)
        block = panel.index(step).permute([1, 0]) if P.by_rows else panel.index(step)
        total = hopper.warpgroup_mma(slots.index(slot), block, total, is_async=True)
        # This step runs on, and the one before it has finished with its slot.
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [total]))
        signal(freed, in_ring(count + step + P.slots - 1, P)[0], step > 0)
    signal(turns, (ME + 1) % CONSUMERS, True)
    result = hopper.warpgroup_mma_wait(0, [total])
    signal(freed, in_ring(count + P.steps - 1, P)[0], True)
    return gl.convert_layout(transpose_pairs(result, P.run // 2, 4), P.layout, assert_trivial=True)


@gluon.jit
def read(matrix: gl.tensor, row: gl.tensor, STRIDE: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """This program's columns of the given rows.

    Adding the columns last leaves constant offsets, where each would otherwise take two registers.
    """
    left, column = place(P)[0], gl.arange(0, COLUMNS, gl.SliceLayout(0, P.layout))[None, :]
    source = matrix + (row.to(gl.int64)[:, None] * STRIDE + left) + column
    inside = left + column < P.width
    return gl.load(source, inside, other=0.0) if P.width % COLUMNS else gl.load(source)


@gluon.jit
def rows_of(tile: gl.tensor, rows: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """Rows past the end repeat the last."""
    row = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, P.layout))
    return gl.minimum(row, rows - 1)


@gluon.jit
def look_up(indices: gl.tuple, tile: gl.tensor, rows: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """For each addend, the rows of it that `tile` takes."""
    row = rows_of(tile, rows, P)
    sources: gl.tuple = ()
    for i in gl.static_range(len(P.addend_strides)):
        sources += (gl.load(indices[i] + row) if i < P.gathers else row,)
    return sources


@gluon.jit
def span(like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """The positions along one axis of the matrix `like`, ready to broadcast against it."""
    positions = gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout))
    return gl.expand_dims(positions, 1 - AXIS)


@gluon.jit
def sum_in_thread(half: gl.tensor) -> gl.tensor:
    """Add the two rows that each thread holds, which leaves [warps, 8, columns]."""
    return gl.sum(half.reshape([WARPS, 2, 8, half.shape[1]]), 1)


@gluon.jit
def finish(
    value: gl.tensor,
    pre: gl.tensor,
    outputs: gl.tuple,
    top: gl.tensor,
    left: gl.tensor,
    rows: gl.tensor,
    P: gl.constexpr,
) -> gl.tensor:
    """Activate and store half of a tile. Returns its share of the column sums."""
    out, side = outputs
    ACTIVATION: gl.constexpr = P.activation
    extra = value
    if pre is not None:
        value, extra = through_activation(value, pre.to(gl.float32), ACTIVATION, False)
    elif ACTIVATION is not None:
        value = activate(value, ACTIVATION, False)[0]
    row, column = top + span(value, 0), left + span(value, 1)
    offset, mask = row.to(gl.int64) * P.width + column, row < rows
    if P.width % COLUMNS != 0:
        mask &= column < P.width
    if side is not None:
        gl.store(side + offset, extra.to(side.dtype.element_ty), mask)
    gl.store(out + offset, value.to(out.dtype.element_ty), mask)
    return sum_in_thread(gl.where(row < rows, value, 0.0))


@gluon.jit
def consume(
    tensors: gl.tuple, shared: gl.tuple, rows: gl.tensor, ME: gl.constexpr, P: gl.constexpr
) -> None:
    bias, addends, indices, saved, outputs, partials = tensors
    panel, shift, ring, turns = shared
    left, team, teams = place(P)
    HALF: gl.constexpr = COLUMNS // 2
    zeros = gl.full([ROWS, COLUMNS], 0.0, gl.float32, P.layout)
    sums: gl.tuple = (sum_in_thread(halve((zeros,))[0]),) * 2
    sources = look_up(indices, team + ME * teams, rows, P)
    done = 0
    for tile in range(team + ME * teams, gl.cdiv(rows, ROWS), teams * CONSUMERS):
        # Every load starts before the multiplication, and the indices a whole tile earlier.
        total = zeros
        for i in gl.static_range(len(P.addend_strides)):
            term = read(addends[i], sources[i], P.addend_strides[i], P).to(gl.float32)
            total = total + term if i > 0 else term
        if saved is not None:
            pres = halve((read(saved, rows_of(tile, rows, P), P.width, P),))
        sources = look_up(indices, tile + teams * CONSUMERS, rows, P)

        total = multiply(total, panel, ring, turns, done, ME, P)
        done += 1  # noqa: SIM113  (Gluon has no `enumerate`)

        if bias is not None:
            total += shift.load(gl.SliceLayout(0, P.layout))[None, :]
        # Half of the tile at a time, since all of it would spill registers.
        halves, earlier, sums = halve((total,)), sums, ()
        for i in gl.static_range(2):
            pre = None if saved is None else pres[i]
            share = finish(halves[i], pre, outputs, tile * ROWS, left + i * HALF, rows, P)
            sums += (earlier[i] + share,)

    if partials is not None:  # a row for each warp: adding those here would take shared memory
        for i in gl.static_range(len(sums)):
            by_warp = gl.sum(sums[i], 1)
            line = (team * CONSUMERS + ME) * WARPS + span(by_warp, 0)
            column = left + i * HALF + span(by_warp, 1)
            gl.store(partials + line * P.width + column, by_warp, column < P.width)


@gluon.jit(do_not_specialize=["rows"])
def panel_matmul_kernel(
    x0: tma.tensor_descriptor,  # Triton takes no tuple of descriptors
    x1: tma.tensor_descriptor,
    x2: tma.tensor_descriptor,
    x3: tma.tensor_descriptor,
    weights: gl.tuple,
    bias: gl.tensor,
    addends: gl.tuple,
    indices: gl.tuple,
    saved: gl.tensor,
    out: gl.tensor,
    side: gl.tensor,
    partials: gl.tensor,
    rows: gl.tensor,
    P: gl.constexpr,
) -> None:
    slots = gl.allocate_shared_memory(x0.dtype, [P.slots, ROWS, STEP], SWIZZLED)
    ring = slots, new_barriers(P.slots), new_barriers(P.slots)
    shift = gl.allocate_shared_memory(gl.float32, [COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if bias is not None:
        column = place(P)[0] + gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [4], [0]))
        shift.store(gl.load(bias + column, column < P.width, other=0.0).to(gl.float32))
    shared = load_panel(weights, P), shift, ring, new_barriers(CONSUMERS)
    hopper.fence_async_shared()  # before TMA and the tensor cores see what these threads wrote
    tensors = bias, addends, indices, saved, (out, side), partials
    gl.warp_specialize(
        [
            (consume, (tensors, shared, rows, 0, P)),
            (consume, (tensors, shared, rows, 1, P)),
            (consume, (tensors, shared, rows, 2, P)),
            (produce, ((x0, x1, x2, x3), ring, rows, P)),
        ],
        [WARPS, WARPS, 1],  # the warps and the registers of all but the first
        [160, 160, 32],
    )


def describe(x: Tensor) -> TensorDescriptor:
    return TensorDescriptor(x, [*x.shape], [*x.stride()], [ROWS.value, STEP.value], SWIZZLED.value)


def teams_for(out: Tensor) -> int:
    return multiprocessors(out.device) // max(ceil_div(out.shape[1], COLUMNS.value), 1)


def takes(inputs: Sequence[Tensor], addends: Sequence[Tensor], out: Tensor) -> bool:
    (rows, width), teams = out.shape, teams_for(out)
    return (
        inputs[0].element_size() == 2
        and MIN_WIDTH <= width <= MAX_WIDTH
        and teams > 0
        and rows > teams * MIN_TILES * ROWS.value
        and _steps([x.shape[1] for x in inputs]) <= MAX_STEPS
        and len(addends) <= MAX_ADDENDS
        and width % 8 == 0
        and all(map(can_describe, (*inputs, *addends, out)))
    )


def panel_matmul(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    out: Tensor,
    bias: Tensor | None,
    addends: Sequence[Tensor],
    indices: Sequence[Tensor],
    activation: str | None,
    saved: Tensor | None,
    side: Tensor | None,
    column_sums: Tensor | None,
) -> None:
    (rows, width), teams = out.shape, teams_for(out)
    depths = tuple(x.shape[1] for x in inputs)
    # What the ring leaves of the shared memory is the L1 cache, which the epilogue's loads need.
    has_room = not addends and saved is None
    problem = Problem(
        width,
        depths,
        tuple(weight.stride() for weight in weights),
        tuple(addend.stride(0) for addend in addends),
        len(indices),
        activation,
        run=16 // out.element_size(),
        slots=12 if has_room else 8,
    )
    lines = teams * CONSUMERS.value * WARPS.value
    partials = None if column_sums is None else scratch(out, lines, 1, width)
    absent = [None] * (MAX_MATMUL_INPUTS - len(inputs))
    operands = (tuple(weights), bias, tuple(addends) or None, tuple(indices) or None)
    launch(
        panel_matmul_kernel,
        teams * problem.panels,
        (*map(describe, inputs), *absent, *operands, saved, out, side, partials),
        (rows,),
        (problem,),
        num_warps=WARPS.value,
    )
    if partials is not None and column_sums is not None:
        sum_partials(partials, [column_sums])
