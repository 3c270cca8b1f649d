"""What a warp can do on Hopper and Triton has no words for, each as one line of PTX.

A kernel that uses these has tiles with one entry for each thread, and its warps take different
turns through its loops. So no barrier may be inside those, and nothing for which Triton would add
one, such as a reduction or an assertion.

Triton's interpreter has no assembler. There a program is one warp, and NumPy does the same work.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from meshfuse.kernels.runtime.limits import interpreting


@triton.jit
def _own_warp() -> tl.tensor:
    """A scalar that differs between warps. The shuffle shows the assembler that lanes agree."""
    text: tl.constexpr = (
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }"
    )
    return tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1)


@triton.jit
def _shared_buffer(SIZE: tl.constexpr) -> tl.tensor:
    """The address of SIZE float64 numbers, for which the launch has to ask (see `launch.Shared`).

    PTX can declare those only outside a function. They follow this marker, since a program's shared
    memory is all in one piece.
    """
    text: tl.constexpr = "{ .shared .align 128 .b8 marker[128]; mov.u32 $0, marker; }"
    return tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1)


@triton.jit
def _read(buffer: tl.tensor, place: tl.tensor) -> tl.tensor:
    text: tl.constexpr = "ld.shared.f64 $0, [$1];"
    return tl.inline_asm_elementwise(text, "=d,r", [buffer + 8 * place], tl.float64, False, 1)


@triton.jit
def _write(buffer: tl.tensor, place: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    given = buffer + 8 * place, value.to(tl.float64), mask
    tl.inline_asm_elementwise("@$3 st.shared.f64 [$1], $2;", "=r,r,d,b", given, tl.int32, False, 1)


@triton.jit
def _multiply_add(upper: tl.tensor, lower: tl.tensor, entry: tl.tensor, totals: tl.tuple) -> Any:
    """`totals + rows @ matrix` on the tensor cores, for 16 rows, a depth of 4, and 8 targets.

    Lane 4 i + j holds `rows[i, j]` as `upper`, `rows[i + 8, j]` as `lower`, and `matrix[j, i]` as
    `entry`. Its `totals` are those of the rows i and i + 8, each for the targets 2 j and 2 j + 1.
    """
    text: tl.constexpr = (
        "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
        "{$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"
    )
    given = upper, lower, entry, totals[0], totals[1], totals[2], totals[3]
    registers: tl.constexpr = "=d,=d,=d,=d,d,d,d,d,d,d,d"
    return tl.inline_asm_elementwise(
        text, registers, given, (tl.float64, tl.float64, tl.float64, tl.float64), False, 1
    )


def _tile(values: Any) -> tl.tensor:
    tile = tl.zeros([32], tl.float64)
    tile.handle.data = values
    return tile


def _interpreted_write(buffer: Any, place: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    places, values, kept = np.broadcast_arrays(*(t.handle.data for t in (place, value, mask)))
    buffer[places[kept]] = values[kept]


def _interpreted_multiply_add(upper: Any, lower: Any, entry: Any, totals: Any) -> Any:
    rows = np.concatenate([upper.handle.data, lower.handle.data]).reshape(16, 4)
    products = (rows @ entry.handle.data.reshape(8, 4).T).reshape(2, 32, 2)
    return tuple(
        _tile(total.handle.data + products[at // 2, :, at % 2]) for at, total in enumerate(totals)
    )


PARTS: dict[str, Any] = {
    "own_warp": _own_warp,
    "shared_buffer": _shared_buffer,
    "read": _read,
    "write": _write,
    "multiply_add": _multiply_add,
}
if interpreting():
    PARTS = {
        "own_warp": lambda: 0,
        "shared_buffer": lambda size: np.full(size, np.nan),  # so that reading too early shows
        "read": lambda buffer, place: _tile(buffer[np.broadcast_to(place.handle.data, 32)]),
        "write": _interpreted_write,
        "multiply_add": _interpreted_multiply_add,
    }
