"""A contraction of two tensors that reads and writes through strides, forward and backward.

An equation is as `einsum`'s, except that an axis of length one may have a letter that no other
tensor has. Each gradient is a contraction too, written in the layout of its operand.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshfuse import internals
from meshfuse.ops.axes import Arrangement, Axis, Layout, arrange, memory_order
from meshfuse.ops.copies import opaque_copy
from meshfuse.ops.registration import fused_operator, kernel_operator


def letters_of(equation: str) -> list[str]:
    """The letters of the two operands and of the result."""
    return equation.replace("->", ",").split(",")


def order_of(tensor: Tensor, letters: str) -> str:
    return "".join(letters[axis] for axis in memory_order(tensor))


def lined_up(tensor: Tensor, letters: str, wanted: str) -> Tensor:
    """A view with the axes `wanted`. Those that it lacks or loses have length one."""
    for axis in reversed(range(len(letters))):
        if letters[axis] not in wanted:
            tensor = tensor.squeeze(axis)
    letters = "".join(letter for letter in letters if letter in wanted)
    tensor = tensor.permute([letters.index(letter) for letter in wanted if letter in letters])
    return tensor[tuple(slice(None) if letter in letters else None for letter in wanted)]


def _allocate(a: Tensor, b: Tensor, equation: str, order: str, *_: Any) -> Tensor:
    of_a, of_b, of_out = letters_of(equation)
    sizes = dict(zip(of_a + of_b, (*a.shape, *b.shape), strict=True))
    shape = [sizes.get(letter, 1) for letter in of_out]
    layout = [of_out.index(letter) for letter in order]
    return torch.empty_permuted(shape, layout, dtype=a.dtype, device=a.device)


@functools.lru_cache(1024)
def way_costs(
    arranged: Arrangement, size: int, tf32: bool, has_factor: bool, insist: bool
) -> dict[str, float]:
    """The estimated cost of each way to compute a contraction.

    With a factor in a tensor only our kernel will do, because cuBLAS scales by a number that the
    host knows.
    """
    costs = {} if has_factor else {"cublas": arranged.cublas_cost(size, tf32)}
    costs["kernel"] = arranged.kernel_cost(size)
    # A batch that needs more programs than CUDA launches has no other way.
    if not (has_factor or insist) or math.isinf(min(costs.values())):
        costs["copies"] = arranged.copying_cost(size, tf32)
    return costs


def _through_copies(out: Tensor, a: Tensor, b: Tensor, equation: str, scale: float) -> None:
    of_a, of_b, of_out = letters_of(equation)
    sizes = dict(zip(of_a + of_b, (*a.shape, *b.shape), strict=True))

    def letters(*pattern: bool) -> str:
        return "".join(c for c in sizes if (c in of_a, c in of_b, c in of_out) == pattern)

    def as_batch(tensor: Tensor, own: str, *groups: str) -> Tensor:
        shape = [math.prod(sizes[letter] for letter in group) for group in groups]
        return lined_up(tensor, own, "".join(groups)).reshape(shape)

    batch, depth = letters(True, True, True), letters(True, True, False)
    rows, columns = letters(True, False, True), letters(False, True, True)
    left, right = as_batch(a, of_a, batch, rows, depth), as_batch(b, of_b, batch, depth, columns)
    result = a.new_empty((*left.shape[:2], right.shape[2])).baddbmm_(
        left, right, beta=0, alpha=scale
    )
    target = lined_up(out, of_out, batch + rows + columns)
    target.copy_(result.view(target.shape))


def _through_kernel(
    out: Tensor, a: Tensor, b: Tensor, arranged: Arrangement, scale: float, factor: Tensor | None
) -> None:
    from meshfuse.kernels.matmul.strided import strided_matmul as launch

    rows, columns, depth, summed, batch = arranged
    if (part := arranged.part) == depth.size:
        launch(a, b, out, (rows, columns, depth), summed, batch, scale, factor)
        return
    # Each part is one more member of the batch. `out` is dense, so a row of `partials` holds it.
    whole, rest = divmod(depth.size, part)
    partials = out.new_empty((whole + bool(rest), out.numel()), dtype=torch.float32)
    parts = Axis(whole, part * depth.a, part * depth.b, out.numel())
    matrix = rows, columns, depth._replace(size=part)
    launch(a, b, partials, matrix, summed, (*batch, parts), scale, factor)
    if rest:
        left, right = (
            operand.as_strided([1], [1], operand.storage_offset() + whole * step)
            for operand, step in ((a, parts.a), (b, parts.b))
        )
        matrix = rows, columns, depth._replace(size=rest)
        launch(left, right, partials[whole], matrix, summed, batch, scale, factor)
    out.as_strided([out.numel()], [1]).copy_(partials.sum(0))


@kernel_operator(
    "(Tensor a, Tensor b, str equation, str order, float scale, Tensor? factor, bool insist,"
    " Tensor[] witnesses) -> Tensor",
    _allocate,
    only_launches=False,
)
def strided_matmul(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    equation: str,
    order: str,
    scale: float,
    factor: Tensor | None,
    insist: bool,
    witnesses: list[Tensor],
) -> None:
    """Times `scale` and `factor`. With `insist` nothing is copied, even where that is faster."""
    if not a.numel() or not b.numel():
        out.zero_()
        return
    tensors = (a, b, out)
    named = zip(letters_of(equation), tensors, strict=True)
    arranged = arrange(*(Layout(letters, tuple(t.shape), t.stride()) for letters, t in named))
    tf32 = internals.allows_tf32()
    costs = way_costs(arranged, a.element_size(), tf32, factor is not None, insist)
    way = min(costs, key=costs.__getitem__)
    if way == "cublas":
        members, *steps = arranged.batch[0] if arranged.batch else (1, 0, 0, 0)
        left, right, result = (
            tensor.as_strided((members, *shape), (step, *strides))
            for tensor, step, (shape, strides) in zip(
                tensors, steps, arranged.matrices(), strict=True
            )
        )
        result.baddbmm_(left, right, beta=0, alpha=scale)
    elif way == "kernel":
        _through_kernel(out, a, b, arranged, scale, factor)
    else:
        _through_copies(out, a, b, equation, scale)
        if factor is not None:
            out.mul_(factor)


class _Contraction(torch.autograd.Function):
    """Backward takes the graph inputs whose memory it reads as `witnesses`. Autograd then notices a
    write to them, which it would not through Inductor's views."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        equation, order, scale, factor, insist, of_a, of_b = rest
        ctx.how = equation, scale, insist, len(of_a)
        ctx.save_for_backward(a, b, factor, *of_a, *of_b)
        return strided_matmul(a, b, equation, order, scale, factor, insist, [])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        equation, scale, insist, count = ctx.how
        a, b, factor, *witnesses = ctx.saved_tensors
        of_a, of_b, of_out = letters_of(equation)

        def gradient(own: Tensor, letters: str, other: Tensor, others: str, seen: Any) -> Tensor:
            how = f"{of_out},{others}->{letters}", order_of(own, letters), scale, factor, insist
            return strided_matmul(grad, other, *how, seen)

        grad_a = gradient(a, of_a, b, of_b, witnesses[count:])
        return grad_a, gradient(b, of_b, a, of_a, witnesses[:count]), *[None] * 7


# Groups of the arguments of `contraction`, for the rule that emits it.
class Form(NamedTuple):
    equation: str
    order: str  # the result's letters as they lie in memory, from the outermost
    dtype: torch.dtype


class Scaling(NamedTuple):
    scale: float
    multipliers: list[Any]
    divisors: list[Any]


@fused_operator(
    "(Tensor a, Tensor b, str equation, str order, ScalarType dtype, float scale,"
    " Tensor[] multipliers, Tensor[] divisors, bool insist, Tensor[] a_roots, Tensor[] b_roots)"
    " -> Tensor"
)
def contraction(
    a: Tensor,
    b: Tensor,
    equation: str,
    order: str,
    dtype: torch.dtype,
    scale: float,
    multipliers: list[Tensor],
    divisors: list[Tensor],
    insist: bool,
    a_roots: list[Tensor],
    b_roots: list[Tensor],
) -> Tensor:
    """The multipliers and divisors have one element and need no gradient. The roots are the graph
    inputs that each operand is a view of."""
    factors = [t.float() for t in multipliers] + [t.float().reciprocal() for t in divisors]
    factor = functools.reduce(torch.mul, [t.reshape(()) for t in factors]) if factors else None
    if factor is not None and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        factor = opaque_copy(factor, torch.float32)  # the caller may change its own before backward
    how = equation, order, scale, factor, insist, a_roots, b_roots
    return _Contraction.apply(a.to(dtype), b.to(dtype), *how)
