"""A linear, its norm and a residual in one kernel, on the panels of `panel.py`.

A norm needs whole rows, and a program holds 128 of their columns. The programs of a team take the
same rows at about the same time, so they tell each other their columns' mean and spread through
*mailboxes* in the L2 cache. While a consumer waits for those, the other two keep the tensor cores
busy. The launch is cooperative, which guarantees that every program is running.

Import this module only if `has_gluon()`.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from meshfuse.kernels.matmul import panel
from meshfuse.kernels.matmul.panel import (
    COLUMNS,
    CONSUMERS,
    ROWS,
    STEP,
    SWIZZLED,
    WARPS,
    load_panel,
    multiply,
    new_barriers,
    place,
    produce,
    read,
    rows_of,
    span,
)
from meshfuse.kernels.matmul.tiles import halve
from meshfuse.kernels.norm.forward import Outputs
from meshfuse.kernels.runtime.launch import launch
from meshfuse.kernels.runtime.replay import scratch

HALF = gl.constexpr(COLUMNS.value // 2)
# A consumer alternates between two mailboxes. It can be only one tile ahead of its team, so every
# word that it overwrites has been read.
BOXES = gl.constexpr(2)
# A word holds the mean below the sum of squares, whose sign bit is free for the parity of the lap.
# Each thread posts its two rows, and polls until the words that it reads have the same parity.
POST_AND_POLL = gl.constexpr("""{
    .reg .pred stale;
    .reg .b64 first, second;
    st.relaxed.gpu.global.b64 [$4], $2;
    st.relaxed.gpu.global.b64 [$5], $3;
POLL:
    ld.relaxed.gpu.global.b64 $0, [$6];
    ld.relaxed.gpu.global.b64 $1, [$7];
    xor.b64 first, $0, $2;
    xor.b64 second, $1, $3;
    or.b64 first, first, second;
    setp.lt.s64 stale, first, 0;
    vote.sync.any.pred stale, stale, -1;
    @stale bra.uni POLL;
}""")


@gluon.constexpr_function
def by_panel(panels: int) -> gl.DistributedLinearLayout:
    """For [rows, panels]. The four threads that share a row in the accumulator divide its words."""
    further = [[0, 4]] * (panels > 4)
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], *further],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, 8 if further else 4],
    )


@gluon.jit
def own_moments(value: gl.tensor, CENTRE: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    """Each row's mean over this program's columns, and its sum of squares about that mean."""
    count = gl.minimum(P.width - place(P)[0], COLUMNS)
    mean = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, P.layout))
    if CENTRE:
        mean = gl.sum(value, 1) / count  # the columns past the end are zero
        value -= mean[:, None]
    if P.width % COLUMNS != 0:
        value = gl.where(span(value, 1) < count, value, 0.0)
    return mean, gl.sum(value * value, 1)


@gluon.jit
def team_moments(own: gl.tuple, boxes: gl.tensor, done: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """Each whole row's mean and variance. All programs add in one order, and so agree on them."""
    LAYOUT: gl.constexpr = by_panel(P.panels)
    zeros = gl.zeros([ROWS, 8 if P.panels > 4 else 4], gl.float32, LAYOUT)
    low = gl.convert_layout(own[0], gl.SliceLayout(1, LAYOUT)).to(gl.uint32, bitcast=True)
    high = gl.convert_layout(own[1], gl.SliceLayout(1, LAYOUT)).to(gl.uint32, bitcast=True)
    high = high & 0x7FFFFFFF | (done // BOXES + 1).to(gl.uint32) << 31  # zeros precede lap 0
    box = boxes + (done % BOXES * P.panels * ROWS + span(zeros, 0))
    words = gl.inline_asm_elementwise(
        POST_AND_POLL,
        "=l,=l,l,l,l,l,l,l",
        [
            (high.to(gl.uint64) << 32 | low.to(gl.uint64))[:, None],
            box + place(P)[0] // COLUMNS * ROWS,
            box + gl.minimum(span(zeros, 1), P.panels - 1) * ROWS,
        ],
        gl.uint64,
        is_pure=False,
        pack=2,
    )
    means = words.to(gl.uint32).to(gl.float32, bitcast=True)
    squares = ((words >> 32).to(gl.uint32) & 0x7FFFFFFF).to(gl.float32, bitcast=True)
    counts = gl.minimum(P.width - span(zeros, 1) * COLUMNS, COLUMNS)
    mean = gl.sum(gl.where(counts > 0, counts * means, 0.0), 1) * (1 / P.width)
    shift = means - mean[:, None]
    squares = gl.sum(gl.where(counts > 0, squares + counts * shift * shift, 0.0), 1)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, P.layout)
    return gl.convert_layout(mean, BY_ROW), gl.convert_layout(squares * (1 / P.width), BY_ROW)


@gluon.jit
def write(
    matrix: gl.tensor,
    value: gl.tensor,
    top: gl.tensor,
    left: gl.tensor,
    rows: gl.tensor,
    P: gl.constexpr,
) -> None:
    """Store a block of a result, if that is wanted. Its addresses are formed as in `read`.

    `panel.finish` has stores of its own, because its backward would spill registers with these.
    """
    if matrix is not None:
        row, column = top + span(value, 0), left + span(value, 1)
        mask = row < rows
        if P.width % COLUMNS != 0:
            mask &= column < P.width
        target = matrix + (row.to(gl.int64) * P.width + left) + span(value, 1)
        gl.store(target, value.to(matrix.dtype.element_ty), mask)


@gluon.jit
def share(vector: gl.tensor, ABSENT: gl.constexpr, P: gl.constexpr) -> gl.shared_memory_descriptor:
    """This program's columns of a vector, in shared memory."""
    column = place(P)[0] + gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [4], [0]))
    values = gl.full([COLUMNS], ABSENT, gl.float32, column.type.layout)
    if vector is not None:
        values = gl.load(vector + column, column < P.width, other=0.0).to(gl.float32)
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [COLUMNS], layout, values)


@gluon.jit
def along(vector: gl.shared_memory_descriptor, WHICH: gl.constexpr, half: gl.tensor) -> gl.tensor:
    """One half of a shared vector, ready to broadcast against that half of a tile."""
    return vector.slice(WHICH * HALF, HALF).load(gl.SliceLayout(0, half.type.layout))[None, :]


@gluon.jit
def consume(
    tensors: gl.tuple,
    shared: gl.tuple,
    rows: gl.tensor,
    ME: gl.constexpr,
    EPS: gl.constexpr,
    CENTRE: gl.constexpr,
    P: gl.constexpr,
) -> None:
    residual, out, copy, statistics, pre, boxes = tensors
    weights, vectors, ring, turns = shared
    bias, scale, shift = vectors
    left, team, teams = place(P)
    boxes += (team * CONSUMERS + ME) * BOXES * P.panels * ROWS
    # A residual is read before the multiplication, unless it is too wide to wait in registers.
    IS_WIDE: gl.constexpr = residual is not None and residual.dtype.element_ty == gl.float32
    done = 0
    for tile in range(team + ME * teams, gl.cdiv(rows, ROWS), teams * CONSUMERS):
        if residual is not None and not IS_WIDE:
            skipped = halve((read(residual, rows_of(tile, rows, P), P.addend_strides[0], P),))
        start = bias.load(gl.SliceLayout(0, P.layout))[None, :].broadcast_to([ROWS, COLUMNS])
        value = multiply(start, weights, ring, turns, done, ME, P)
        value = value.to(weights.dtype)  # as the linear alone would, and as backward will find it
        write(pre, value, tile * ROWS, left, rows, P)
        value = value.to(gl.float32)

        own = own_moments(value, CENTRE, P)
        if IS_WIDE:
            skipped = halve((read(residual, rows_of(tile, rows, P), P.addend_strides[0], P),))
        mean, variance = team_moments(own, boxes, done, P)
        done += 1  # noqa: SIM113  (Gluon has no `enumerate`)
        rstd = gl.rsqrt(variance + EPS)
        if statistics is not None:
            row = tile * ROWS + gl.arange(0, ROWS, mean.type.layout)
            gl.store(statistics + 2 * row.to(gl.int64), mean, (row < rows) & (left == 0))
            gl.store(statistics + 2 * row.to(gl.int64) + 1, rstd, (row < rows) & (left == 0))

        # Half of the tile at a time, since all of it would spill registers.
        halves = halve(((value - mean[:, None]) * rstd[:, None],))
        for i in gl.static_range(2):
            result = halves[i] * along(scale, i, halves[i]) + along(shift, i, halves[i])
            if residual is not None:
                result += skipped[i].to(gl.float32)
            write(out, result, tile * ROWS, left + i * HALF, rows, P)
            write(copy, result, tile * ROWS, left + i * HALF, rows, P)


@gluon.jit(do_not_specialize=["rows"])
def panel_norm_kernel(
    x: tma.tensor_descriptor,
    weight: gl.tensor,
    bias: gl.tensor,
    scale: gl.tensor,
    shift: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    copy: gl.tensor,
    statistics: gl.tensor,
    pre: gl.tensor,
    boxes: gl.tensor,
    rows: gl.tensor,
    EPS: gl.constexpr,
    CENTRE: gl.constexpr,
    P: gl.constexpr,
) -> None:
    slots = gl.allocate_shared_memory(x.dtype, [P.slots, ROWS, STEP], SWIZZLED)
    ring = slots, new_barriers(P.slots), new_barriers(P.slots)
    vectors = share(bias, 0.0, P), share(scale, 1.0, P), share(shift, 0.0, P)
    shared = load_panel((weight,), P), vectors, ring, new_barriers(CONSUMERS)
    hopper.fence_async_shared()  # before TMA and the tensor cores see what these threads wrote
    tensors = residual, out, copy, statistics, pre, boxes
    gl.warp_specialize(
        [
            (consume, (tensors, shared, rows, 0, EPS, CENTRE, P)),
            (consume, (tensors, shared, rows, 1, EPS, CENTRE, P)),
            (consume, (tensors, shared, rows, 2, EPS, CENTRE, P)),
            (produce, ((x,), ring, rows, P)),
        ],
        [WARPS, WARPS, 1],  # the warps and the registers of all but the first
        [160, 160, 32],
    )


@gluon.jit
def empty_boxes_kernel(boxes: gl.tensor, WORDS: gl.constexpr) -> None:
    word = gl.program_id(0) * WORDS + gl.arange(0, WORDS, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(boxes + word, gl.zeros_like(word).to(gl.int64))


def _results(outputs: Outputs) -> list[Tensor]:
    return [result for result in (outputs.out, outputs.copy) if result is not None]


def takes(outputs: Outputs, x: Tensor, residual: Tensor | None) -> bool:
    return panel.takes([x], [] if residual is None else [residual], _results(outputs)[0])


def panel_norm(
    outputs: Outputs,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    eps: float,
    centre: bool,
) -> None:
    """Fill `outputs`, which have no sums, and whose `pre` is the linear's result."""
    out, *copies = _results(outputs)
    teams = panel.teams_for(out)
    problem = panel.Problem(
        out.shape[1],
        (x.shape[1],),
        (weight.stride(),),
        () if residual is None else (residual.stride(0),),
        gathers=0,
        activation=None,
        run=16 // out.element_size(),
        slots=12 if residual is None or residual.element_size() == 2 else 8,
    )
    programs, words = teams * problem.panels, BOXES.value * ROWS.value
    boxes = scratch(out, programs * CONSUMERS.value, words, dtype=torch.int64)
    written = out, next(iter(copies), None), outputs.statistics, outputs.pre
    launch(empty_boxes_kernel, len(boxes), (boxes,), (), (words,), num_warps=WARPS.value)
    launch(
        panel_norm_kernel,
        programs,
        (panel.describe(x), weight, bias, scale, shift, residual, *written, boxes),
        (len(x),),
        (eps, centre, problem),
        num_warps=WARPS.value,
        launch_cooperative_grid=True,
    )
