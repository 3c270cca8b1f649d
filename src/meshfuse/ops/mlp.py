"""A run of linears with activations, whose first may add gathered rows.

    h = act(sum(x W^T) + b + table[index] + ... + addend),  then  h = act(h W^T + b)  ...

This is where saving is weighed against recomputing. Backward keeps one tensor for each activation:
its input (for ReLU, its output). The kernel that takes the gradient back through the next linear
reads that tensor for the slope, and writes the activation again for the weight's gradient.

An odd width at either end of the run is padded with zeros to a multiple of 8, for the tensor cores.
Inductor fuses that copy with whatever computes the input or reads the result. A single layer writes
its odd width as it is, and pads only the gradient.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse.ops.activations import GRADIENTS, activation_backward
from meshfuse.ops.alignment import aligned, padded
from meshfuse.ops.cublas import matmul
from meshfuse.ops.layer import judged_width, kernel_wins, layer, through_layer
from meshfuse.ops.matrices import as_rows, with_shape
from meshfuse.ops.plan import Plan
from meshfuse.ops.registration import fused_operator, without_autocast
from meshfuse.ops.segments import sum_segments

IDENTITY = "identity"  # stands for no activation; only the last layer may have none


@dataclass(frozen=True)
class _Layout:
    """How the flat arguments of `_Mlp` divide: autograd sees only tensors passed one by one."""

    inputs: int
    addends: int
    gathers: int
    activations: tuple[str | None, ...]
    dtype: torch.dtype
    has_backward: bool
    is_alone: bool  # whether no pointwise work computes the result's gradient

    @property
    def weights(self) -> int:
        return self.inputs + len(self.activations) - 1


def _split(flat: Any, *sizes: int) -> list[list[Any]]:
    """Groups of these sizes, and then the rest."""
    remaining = iter(flat)
    return [list(islice(remaining, size)) for size in sizes] + [list(remaining)]


class _Mlp(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, layout: _Layout, *flat: Tensor | None) -> Tensor:
        inputs, weights, biases, addends, plans = _split(
            flat, layout.inputs, layout.weights, len(layout.activations), layout.addends
        )
        indices = [plan.index for plan in Plan.each(plans)]
        first, *later = layout.activations
        out, kept = layer(
            inputs,
            weights[: layout.inputs],
            biases[0],
            addends,
            indices,
            first,
            layout.dtype,
            layout.has_backward,
        )
        saved = [kept]
        for weight, bias, activation in zip(
            weights[layout.inputs :], biases[1:], later, strict=True
        ):
            out, kept = layer(
                [out], [weight], bias, [], [], activation, layout.dtype, layout.has_backward
            )
            saved.append(kept)
        if layout.activations[-1] is None:
            saved.pop()
        ctx.layout = layout
        ctx.has_bias = [bias is not None for bias in biases]
        ctx.table_rows = [table.shape[0] for table in addends[: layout.gathers]]
        ctx.save_for_backward(*inputs, *weights, *plans, *saved)
        return out

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        # Every gradient is written down; AOTAutograd removes those that nothing needs.
        layout: _Layout = ctx.layout
        inputs, first_weights, later_weights, plans, saved = _split(
            ctx.saved_tensors,
            layout.inputs,
            layout.inputs,
            len(layout.activations) - 1,
            3 * layout.gathers,
        )
        last, width = layout.activations[-1], grad.shape[1]
        is_lone = layout.weights == layout.inputs == 1 and not layout.addends
        pads = judged_width(width, grad.dtype, is_lone) != width
        if pads or (last is not None and layout.is_alone and width % 8 == 0):
            kept = None if last is None else saved[-1]
            grad, sums = activation_backward(grad, kept, last, ctx.has_bias[-1])
            first_weights = [padded(w, -2) for w in first_weights] if pads else first_weights
        else:
            grad = grad if last is None else GRADIENTS[last](grad, saved[-1])
            sums = grad.sum(0)
        weight_grads: list[Tensor] = []
        bias_grads: list[Any] = [sums]
        for depth in reversed(range(len(later_weights))):
            activation = layout.activations[depth]
            assert activation is not None
            earlier, hidden, column_sums = through_layer(
                grad, later_weights[depth], saved[depth], activation, ctx.has_bias[depth]
            )
            weight_grads.insert(0, matmul(grad.T, hidden, layer=later_weights[depth]))
            bias_grads.insert(0, column_sums)
            grad = earlier
        table_grads = [
            sum_segments(grad, plan.order, plan.items, rows, False, grad.dtype)
            for plan, rows in zip(Plan.each(plans), ctx.table_rows, strict=True)
        ]
        if table_grads and not later_weights:
            bias_grads[0] = table_grads[0].sum(0)  # the same total, from far fewer rows
        input_grads = [matmul(grad, weight, layer=weight) for weight in first_weights]
        first_grads = [
            matmul(grad.T, x, layer=w) for x, w in zip(inputs, first_weights, strict=True)
        ]
        return (
            None,
            *input_grads,
            *([first_grads[0][:width]] if pads else first_grads),
            *weight_grads,
            *(
                total.to(grad.dtype) if present else None
                for total, present in zip(bias_grads, ctx.has_bias, strict=True)
            ),
            *table_grads,
            *[grad] * (layout.addends - layout.gathers),
            *[None] * len(plans),
        )


@fused_operator(
    "(Tensor[] inputs, Tensor[] weights, Tensor?[] biases, str[] activations, Tensor[] addends,"
    " Tensor[] plans, SymInt[] shape, ScalarType dtype, bool is_alone) -> Tensor"
)
def mlp(
    inputs: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor | None],
    activations: list[str],
    addends: list[Tensor],
    plans: list[Tensor],
    shape: list[int],
    dtype: torch.dtype,
    is_alone: bool,
) -> Tensor:
    """`weights` holds one for each input, then one for each later layer; all compute in `dtype`.

    `plans` holds three tensors for each of the first addends, which are tables to gather from.
    """
    names = tuple(None if name == IDENTITY else name for name in activations)
    inputs = [as_rows(x.to(dtype)) for x in inputs]
    weights = [weight.to(dtype) for weight in weights]
    biases = [None if bias is None else bias.to(dtype) for bias in biases]
    count, width = len(inputs), weights[-1].shape[0]
    first = judged_width(weights[0].shape[0], dtype, count == 1 and not addends)
    if inputs and kernel_wins([aligned(x.shape[1]) for x in inputs], first, dtype):
        inputs, weights[:count] = [*map(padded, inputs)], map(padded, weights[:count])
    if len(names) > 1 and dtype != torch.float32:
        weights[-1] = padded(weights[-1], -2)
        biases[-1] = None if biases[-1] is None else padded(biases[-1])
    operands = (*inputs, *weights, *filter(torch.is_tensor, biases), *addends)
    has_backward = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
    layout = _Layout(count, len(addends), len(plans) // 3, names, dtype, has_backward, is_alone)
    out = _Mlp.apply(layout, *inputs, *weights, *biases, *map(as_rows, addends), *plans)
    if out.shape[1] != width:
        out = out[:, :width].clone(memory_format=torch.contiguous_format)
    return with_shape(out, shape)
