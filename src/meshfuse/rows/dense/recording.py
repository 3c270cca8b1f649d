"""Dense layers and their derivatives, for the recorder's tensors of one row.

They add two operations to a row program:

| Operation | Operands                | `detail`                                        |
|-----------|-------------------------|-------------------------------------------------|
| `dense`   | A row                   | The weight's slot, and whether it is transposed |
| `outer`   | A gradient and an input | None. Its sum over rows is a weight's gradient  |

Their operands are always rounded to the layer's dtype, as a matmul's are in eager.
"""

from typing import Any

import torch
from torch import Tensor

from meshfuse.rows.recorder import Recorder, Row


def _rounded(recorder: Recorder, rows: Tensor, dtype: str) -> int:
    program, value = recorder.program, recorder.whole(rows)
    if (program[value].op, program[value].detail) == ("round", dtype):
        return value
    return program.add("round", program[value].shape, value, detail=dtype)


def _as_tensor(recorder: Recorder, value: int, *shape: int) -> Tensor:
    return recorder.bind(torch.zeros(shape), Row(value, shape))


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, recorder: Recorder, dtype: str) -> Tensor:
        ctx.recorder, ctx.dtype = recorder, dtype
        return _as_tensor(recorder, _rounded(recorder, rows, dtype), *rows.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        value = _rounded(ctx.recorder, grad, ctx.dtype)
        return _as_tensor(ctx.recorder, value, *grad.shape), None, None


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, recorder: Recorder, slot: int, dtype: str
    ) -> Tensor:
        ctx.recorder, ctx.slot, ctx.dtype, ctx.shape = recorder, slot, dtype, tuple(weight.shape)
        ctx.x, width = _rounded(recorder, x, dtype), weight.shape[0]
        result = recorder.program.add("dense", (width,), ctx.x, detail=(slot, False))
        return _as_tensor(recorder, result, *x.shape[:-1], width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        recorder, (width, depth) = ctx.recorder, ctx.shape
        rounded = _rounded(recorder, grad, ctx.dtype)
        of_weight = recorder.program.add("outer", ctx.shape, rounded, ctx.x)
        of_x = recorder.program.add("dense", (depth,), rounded, detail=(ctx.slot, True))
        grads = (
            _as_tensor(recorder, of_x, *grad.shape[:-1], depth),
            _as_tensor(recorder, of_weight, width, depth),
        )
        return *grads, None, None, None


def dense(recorder: Recorder, x: Tensor, weight: Tensor, slot: int, dtype: str) -> Any:
    """`x @ weight.T`, not yet rounded. `weight` stands for the operand in `slot`."""
    if 1 in weight.shape:  # such as a gate's layer: there is nothing for a tensor core to do
        return (x.unsqueeze(-2) * weight).sum(-1)
    return _Dense.apply(x, weight, recorder, slot, dtype)


def rounded(recorder: Recorder, rows: Tensor, dtype: str) -> Any:
    """A layer's result. Its gradient is rounded too, so all its terms get the same value."""
    return _Round.apply(rows, recorder, dtype)
