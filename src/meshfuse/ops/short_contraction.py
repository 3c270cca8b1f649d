"""A contraction with little to reuse, as a multiply and a sum that Inductor fuses with others."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse import internals
from meshfuse.ops.contraction import letters_of, lined_up, order_of
from meshfuse.ops.registration import fused_operator, without_autocast

MAX_DEPTH = 32  # where one operand is a vector
MAX_SIDE = 8  # where both are matrices


def is_short(equation: str, sizes: Mapping[str, int]) -> bool:
    """On symbolic sizes this adds the guards that keep the answer true."""
    of_a, of_b, of_out = map(set, letters_of(equation))
    rows, columns, depth = (
        math.prod(sizes[letter] for letter in letters)
        for letters in (of_a - of_b, of_b - of_a, (of_a & of_b) - of_out)
    )
    if rows == 1 or columns == 1:
        return bool(depth <= MAX_DEPTH)
    return all(side <= MAX_SIDE for side in (rows, columns, depth))


def _multiply_and_sum(equation: str, order: str, a: Tensor, b: Tensor) -> Tensor:
    of_a, of_b, of_out = letters_of(equation)
    summed = "".join(letter for letter in of_a if letter in of_b and letter not in of_out)
    wide = torch.promote_types(a.dtype, torch.float32)
    left, right = lined_up(a, of_a, summed + order), lined_up(b, of_b, summed + order)
    left, right = left.to(wide), right.to(wide)
    if summed:
        total = (left * right).sum(list(range(len(summed))))
    elif order and _is_few(max(left.shape[0], right.shape[0])) and left.shape[0] != right.shape[0]:
        # Slice by slice, so that one pass over the shared operand serves them all.
        slices = zip(*(side.unbind() for side in torch.broadcast_tensors(left, right)), strict=True)
        total = torch.stack([(one * other).to(a.dtype) for one, other in slices])
    else:
        total = left * right
    return lined_up(total.to(a.dtype).contiguous(), order, of_out)


def _is_few(size: int) -> bool:
    return isinstance(size, int) and 0 < size <= MAX_DEPTH


def _einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    of_a, of_b, of_out = letters_of(equation)
    present = "".join(letter for letter in of_out if letter in of_a + of_b)
    return lined_up(torch.einsum(f"{of_a},{of_b}->{present}", a, b), present, of_out)


def _gradient(equation: str, grad: Tensor, other: Tensor, own: Tensor) -> Tensor:
    of_grad, of_other, of_own = letters_of(equation)
    hints = internals.size_hints((*grad.shape, *other.shape))
    sizes = dict(zip(of_grad + of_other, hints, strict=True))
    is_outer = all(sizes[letter] == 1 or letter in of_own for letter in sizes)
    if is_outer or is_short(equation, sizes):
        return _multiply_and_sum(equation, order_of(own, of_own), grad, other)
    return _einsum(equation, grad, other)


class _Short(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, a: Tensor, b: Tensor, equation: str, order: str) -> Tensor:
        ctx.equation = equation
        ctx.save_for_backward(a, b)
        return _multiply_and_sum(equation, order, a, b).clone()  # no view, to autograd

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        a, b = ctx.saved_tensors
        of_a, of_b, of_out = letters_of(ctx.equation)
        grad_a = _gradient(f"{of_out},{of_b}->{of_a}", grad, b, a)
        return grad_a, _gradient(f"{of_out},{of_a}->{of_b}", grad, a, b), None, None


@fused_operator("(Tensor a, Tensor b, str equation, str order, ScalarType dtype) -> Tensor")
def short_contraction(a: Tensor, b: Tensor, equation: str, order: str, dtype: torch.dtype) -> Any:
    """As `contraction`."""
    return _Short.apply(a.to(dtype), b.to(dtype), equation, order)
