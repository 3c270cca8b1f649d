"""Matrix products, spelled as the `affine` and `matmul` rules read them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.onnx.operators.table import on_tensors
from meshfuse.onnx.operators.unsigned import signed


def _scaled(x: Tensor, by: float) -> Tensor:
    if by == 1:
        return x
    return x * by if x.is_floating_point() else (x.double() * by).to(x.dtype)


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    """cuBLAS has none."""
    if a.is_cpu:
        return a @ b
    if b.ndim == 1:
        return (a * b).sum(-1)
    return (a.unsqueeze(-1) * (b if a.ndim == 1 else b.unsqueeze(-3))).sum(-2)


@on_tensors("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.is_floating_point() else _integer_product(signed(a), signed(b)).to(a.dtype)


@on_tensors("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, c = _operand(a, 0, transA), None if c is None or beta == 0 else _scaled(c, beta)
    if a.is_floating_point():
        a = _scaled(a, alpha)  # first, so that the bias and an activation follow the product
        if a.ndim == 2 and c is not None and c.shape == (b.shape[0 if transB else 1],):
            return F.linear(a, b, c) if transB else torch.addmm(c, a, b)
        product = F.linear(a, b) if transB else a @ b
    else:
        product = _scaled(matmul(a, b.t() if transB else b), alpha)
    if c is None:
        return product
    return product + c if a.dtype.is_signed else (signed(product) + signed(c)).to(a.dtype)


def _operand(x: Tensor, moves_batch: int, swaps: int) -> Tensor:
    x = x.movedim(0, -2) if moves_batch else x
    return x.mT if swaps and x.ndim > 1 else x


@on_tensors("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if (transBatchA or transBatchB) and not a.ndim == b.ndim >= 3:
        raise RuntimeError(f"transBatch needs equal ranks of 3 or more, got {a.ndim} and {b.ndim}")
    return _scaled(
        matmul(_operand(a, transBatchA, transA), _operand(b, transBatchB, transB)), alpha
    )


@on_tensors("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation, *operands)
    return result if result.is_floating_point() else result.to(operands[0].dtype)
