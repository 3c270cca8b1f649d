"""A TF32 matmul as a template of Inductor's, which writes any pointwise work into its epilogue.

It is for many rows and a small weight, where memory bounds the time.
"""

from typing import Any

# All operands are dense. `W` has a row for each output, and is already rounded to TF32. The tensor
# cores would cut off the last 13 bits of `X`, which doubles cuBLAS's error, so it is rounded here.
SOURCE = """
{% if HAS_BIAS %}
{{def_kernel("X", "W", "BIAS")}}
{% else %}
{{def_kernel("X", "W")}}
{% endif %}
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(INDEX_DTYPE)
    row = (program // across * ROWS + tl.arange(0, ROWS))[:, None]
    first = program % across * COLUMNS
    column = (first + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column = row < {{size("X", 0)}}, column < WIDTH
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        along = (start + tl.arange(0, STEP))[None, :]
        down = (start + tl.arange(0, STEP))[:, None]
        x = tl.load(X + row * DEPTH + along, has_row & (along < DEPTH), 0.0)
        w = tl.load(W + column * DEPTH + down, has_column & (down < DEPTH), 0.0)
        nearest = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        total = tl.dot(tl.where(x == x, nearest, x), w, total, input_precision="tf32")
{% if HAS_BIAS %}
    total += tl.load(BIAS + column, has_column, 0.0)
{% endif %}
    # A quarter at a time, or an epilogue with three more operands would spill its registers.
    QUARTER: tl.constexpr = COLUMNS // 4
    left, right = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, 2 * QUARTER)), (0, 2, 1)))
    quarters = tl.split(tl.permute(tl.reshape(left, (ROWS, 2, QUARTER)), (0, 2, 1)))
    quarters += tl.split(tl.permute(tl.reshape(right, (ROWS, 2, QUARTER)), (0, 2, 1)))
    for at in tl.static_range(4):
        place = (first + at * QUARTER + tl.arange(0, QUARTER))[None, :]
        part, inside = quarters[at], has_row & (place < WIDTH)
        {{store_output(("row", "place"), "part", "inside",
                       indent_width=8, val_shape=("ROWS", "QUARTER"))}}
"""


def settings(width: int, depth: int, has_bias: bool) -> dict[str, Any]:
    """The template's constants, and Triton's options."""
    tile = {"ROWS": 128, "COLUMNS": 128, "STEP": 32, "num_warps": 8, "num_stages": 3}
    return tile | {"WIDTH": width, "DEPTH": depth, "HAS_BIAS": has_bias}


def programs(rows: Any, width: Any, constants: dict[str, Any], *, cdiv: Any) -> tuple[Any, ...]:
    return cdiv(rows, constants["ROWS"]) * cdiv(width, constants["COLUMNS"]), 1, 1
