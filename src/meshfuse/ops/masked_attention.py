"""`masked_attention`: attention by the lists of a mask plan, or by PyTorch if the mask is dense.

Operands are [batch, heads, rows, size], and may be narrower than the result. Results and gradients
have the heads of a row side by side in memory, as PyTorch's have.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

from meshfuse import internals
from meshfuse.ops.mask_plan import MaskPlan, as_matrices
from meshfuse.ops.registration import fused_operator, kernel_operator, without_autocast


class Formula(NamedTuple):
    scale: float
    dtype: torch.dtype  # of the result
    parts: int  # see `kernels.attention.tiles.add_weighted`
    keys: int
    is_added: bool  # whether the mask is added to the scores, or replaces some
    is_spelled_out: bool

    @property
    def arithmetic(self) -> Any:
        from meshfuse.kernels.attention.tiles import Arithmetic

        return Arithmetic(self.scale, self.parts, self.is_added, self.is_spelled_out)


_HUGE = 1e30
# The bias for a dense mask is made once for all layers. It is filed under the memory of the plan's
# `is_sparse`, which is new in each call, and is freed with that.
_biases: WeakIdKeyDictionary = WeakIdKeyDictionary()
_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor[] plan, float scale, ScalarType dtype,"
    " int parts, SymInt keys, bool is_added, bool is_spelled_out"
)


def _empty_rows(q: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    batch, heads, _, size = q.shape
    return q.new_empty((batch, rows, heads, size), dtype=dtype)


@fused_operator("(Tensor bias) -> Tensor")
def moderate_bias(bias: Tensor) -> Tensor:
    """PyTorch's kernels multiply a score by log2(e), which would turn `finfo.min` into -inf.

    This shrinks such numbers, and keeps their order and -inf.
    """
    return torch.maximum(bias, bias * 0.25 - _HUGE) if torch.finfo(bias.dtype).max > _HUGE else bias


def _dense_bias(given: Tensor | None, plan: MaskPlan, formula: Formula) -> Tensor:
    from meshfuse.kernels.attention.plan import as_bias
    from meshfuse.kernels.attention.tiles import readable

    made = _biases.setdefault(plan.is_sparse.untyped_storage(), {})
    if (key := (formula.dtype, formula.is_spelled_out)) not in made:
        if given is None:
            made[key] = as_bias(plan.words, formula.keys, formula.dtype)
        else:
            bias = moderate_bias(given.to(formula.dtype)) if formula.is_spelled_out else given
            if bias.dtype != formula.dtype or readable(bias) is not bias:
                shape = *bias.shape[:3], plan.words.shape[3] * 32
                bias = bias.new_empty(shape, dtype=formula.dtype)[..., : formula.keys].copy_(bias)
            made[key] = bias
    return made[key]


def _for_pytorch(
    operands: tuple[Tensor, Tensor, Tensor], bias: Tensor | None, plan: MaskPlan, formula: Formula
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The operands and the mask as the program had them."""
    from meshfuse.kernels.attention.tiles import readable

    q, k, v = operands
    if (rows := plan.addresses) is not None:
        rows = rows.view(len(q), -1)
        k, v = (
            table[0]
            .transpose(0, 1)[rows]
            .masked_fill_(rows[..., None, None] < 0, 0)
            .transpose(1, 2)
            for table in (k, v)
        )
    q, k, v = (readable(each.to(formula.dtype)) for each in (q, k, v))
    return q, k, v, _dense_bias(bias, plan, formula).expand(*q.shape[:3], -1)


def _take(output: Tensor, result: Tensor) -> None:
    """Give `output` the memory of PyTorch's new `result`, or its values if that would not fit."""
    is_alike = (output.dtype, output.stride()) == (result.dtype, result.stride())
    if is_alike and result.untyped_storage().nbytes() == output.nbytes:
        output.set_(result.untyped_storage(), 0, result.shape, result.stride())
    else:
        output.copy_(result)


def _is_sparse(*arguments: Any) -> bool:
    return bool(MaskPlan.read(arguments[-1 - len(Formula._fields)]).is_sparse)


def _allocate_forward(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    formula = Formula(*arguments[4:])
    return _empty_rows(q, q.shape[2], formula.dtype), q.new_empty(q.shape[:3], dtype=torch.float32)


@kernel_operator(
    f"({_OPERANDS}) -> (Tensor, Tensor)", _allocate_forward, only_launches=_is_sparse, waits=True
)
def attention_forward(outputs: tuple[Tensor, Tensor], *arguments: Any) -> None:
    from meshfuse.kernels.attention.forward import attend

    q, k, v, bias, flat, *rest = arguments
    plan, formula = MaskPlan.read(flat), Formula(*rest)
    out, log_totals = outputs[0].transpose(1, 2), outputs[1]
    if plan.is_sparse:
        attend(
            (q, k, v), tuple(plan.by_query), plan.addresses, formula.arithmetic, (out, log_totals)
        )
    else:
        dense = _for_pytorch((q, k, v), bias, plan, formula)
        results = internals.dense_attention(*dense, formula.scale)
        _take(outputs[0], results[0].transpose(1, 2))
        _take(log_totals, results[1])


def _allocate_backward(_grad: Tensor, _out: Tensor, _totals: Tensor, *arguments: Any) -> Any:
    q, keys = arguments[0], Formula(*arguments[5:]).keys
    return tuple(_empty_rows(q, rows, q.dtype) for rows in (q.shape[2], keys, keys))


@kernel_operator(
    f"(Tensor grad, Tensor out, Tensor log_totals, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    only_launches=_is_sparse,
    waits=True,
)
def attention_backward(outputs: tuple[Tensor, ...], grad: Tensor, *arguments: Any) -> None:
    from meshfuse.kernels.attention.backward import attend_backward

    out, log_totals, q, k, v, bias, flat, *rest = arguments
    plan, formula = MaskPlan.read(flat), Formula(*rest)
    grad, out = grad.transpose(1, 2), out.transpose(1, 2)
    grads: Any = tuple(output.transpose(1, 2) for output in outputs)
    if plan.is_sparse:
        assert plan.by_key is not None
        saved, lists = (out, log_totals), (tuple(plan.by_query), tuple(plan.by_key))
        attend_backward((q, k, v), grad, saved, lists, plan.addresses, formula.arithmetic, grads)
    else:
        dense = _for_pytorch((q, k, v), bias, plan, formula)
        given = grad.to(formula.dtype), *dense, out, log_totals, formula.scale
        for output, result in zip(outputs, internals.dense_attention_backward(*given), strict=True):
            _take(output, result.transpose(1, 2))


class _Attention(torch.autograd.Function):
    """`k` and `v` take the gradients, whereas the kernels read `k_rows` and `v_rows`.

    With a band those are its tables, and `k` and `v` are never computed: only their backward is.
    """

    @staticmethod
    def forward(ctx: Any, formula: Formula, nan_in: str, *tensors: Any) -> Tensor:
        q, _k, _v, k_rows, v_rows, bias, *plan = tensors
        out, log_totals = attention_forward(q, k_rows, v_rows, bias, plan, *formula)
        ctx.formula, ctx.nan_in = formula, nan_in
        ctx.save_for_backward(out, log_totals, q, k_rows, v_rows, bias, *plan)
        is_blind = MaskPlan.read(plan).is_blind.transpose(1, 2)[..., None]
        return out.masked_fill(is_blind, math.nan) if "o" in nan_in else out

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        out, log_totals, q, k, v, bias, *plan = ctx.saved_tensors
        grad = grad.to(q.dtype) if ctx.formula.parts else grad  # it was widened from that dtype
        is_blind = MaskPlan.read(plan).is_blind[..., None]
        if "o" in ctx.nan_in:  # what comes back for a row of NaN is mostly NaN too
            grad = grad.masked_fill(is_blind.transpose(1, 2), 0)
        given = grad.contiguous(), out, log_totals, q, k, v, bias, plan, *ctx.formula
        grads = [each.transpose(1, 2) for each in attention_backward(*given)]
        for at, name in enumerate("qkv"):
            if name in ctx.nan_in:
                reached = is_blind if name == "q" else is_blind.any(2, keepdim=True)
                grads[at] = grads[at].masked_fill(reached, math.nan)
        return None, None, *grads, *[None] * (3 + len(plan))


def _as_rows(table: Tensor) -> Tensor:
    """[..., heads, rows, size] as [1, heads, all rows, size]: a view, after a linear."""
    return table.detach().transpose(-3, -2).flatten(0, -3).transpose(0, 1)[None]


@fused_operator(
    "(Tensor q, Tensor k, Tensor v, Tensor[] tables, Tensor? bias, Tensor[] plan, float scale,"
    " ScalarType dtype, int parts, bool is_added, str nan_in) -> Tensor"
)
@without_autocast
def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],
    bias: Tensor | None,
    plan: list[Tensor],
    scale: float,
    dtype: torch.dtype,
    parts: int,
    is_added: bool,
    nan_in: str,
) -> Tensor:
    """A query that sees no key gets zeros, as from `scaled_dot_product_attention`.

    A softmax that is spelled out gives it NaN instead. `nan_in` has a letter for each tensor that
    this reaches: "o" for the result, and "q", "k" and "v" for the gradients.
    """
    rows = map(_as_rows, tables) if tables else (k.detach(), v.detach())
    formula = Formula(scale, dtype, parts, k.shape[2], is_added, bool(nan_in) or not is_added)
    bias = None if bias is None else as_matrices(bias)
    out: Tensor = _Attention.apply(formula, nan_in, q, k, v, *rows, bias, *plan)
    return out.transpose(1, 2)
