"""Reductions over segments and their derivatives, for the recorder's tensors of one row.

A reduction is a value of every edge in its segment. Where it is a result of the program, its
gradient arrives already gathered. Where later work on the edges reads it, as in a softmax, the
gradients of those edges have to be summed first.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.rows.recorder import Recorder, Row

RECEIVERS = 0  # the number of the index that a program reduces by


class Reduction(NamedTuple):
    kind: str  # "sum", "mean", "max" or "min"
    initial: float = 0.0  # what an empty segment gives
    includes_initial: bool = False  # whether the other segments count that as one more row
    is_result: bool = True


def _sum(recorder: Recorder, rows: Tensor) -> Tensor:
    return recorder.derived("segment_sum", rows, (RECEIVERS, 0.0))


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, recorder: Recorder, dtype: str) -> Tensor:
        return recorder.derived("round", rows, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, recorder: Recorder, how: Reduction) -> Any:
        ctx.recorder, ctx.how, ctx.rows = recorder, how, rows.detach()
        if how.includes_initial and how.kind != "sum":
            rows = rows.clamp(**{"min" if how.kind == "max" else "max": how.initial})
        rows = recorder.bind(rows.clone(), Row(recorder.whole(rows), tuple(rows.shape)))
        ctx.result = recorder.derived(f"segment_{how.kind}", rows, (RECEIVERS, how.initial))
        return ctx.result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        recorder, how = ctx.recorder, ctx.how
        grad = grad if how.is_result else _sum(recorder, grad)
        if how.kind == "mean":
            grad = grad / _sum(recorder, torch.ones(()))
        elif how.kind != "sum":
            # As in eager, ties share the gradient evenly, and the initial value counts as one.
            wins = (ctx.rows == ctx.result).float()
            ties = _sum(recorder, wins) + (ctx.result == how.initial).float()
            grad = wins * (grad / ties)
        return grad, None, None


def reduce_segments(recorder: Recorder, rows: Tensor, how: Reduction, dtype: str) -> Any:
    """`dtype` is the result's. Rows tie for a maximum where they do in that dtype, as in eager."""
    if how.is_result and how.kind in ("max", "min") and dtype != "float32":
        rows = _Round.apply(rows, recorder, dtype)
    return _Reduce.apply(rows, recorder, how)
