"""Matrix products with what surrounds them: activations, permutations and scales."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.bench.cases import Case, Summary
from meshfuse.bench.contest import contest, geometric_mean
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.ops.activations import ACTIVATIONS
from meshfuse.ops.alignment import padded

# Rows, inputs and outputs.
ALIGNED = [
    (4, 512, 2048),
    (64, 512, 2048),
    (1024, 512, 2048),
    (8192, 1024, 4096),
    (327660, 512, 512),
]
ODD = [(1024, 512, 32003), (1038240, 474, 512), (1038240, 512, 227)]
HEADS = (64, 256, 16, 64)
PERMUTES = [
    ((1, 2, 0, 3), (1, 2, 3, 0)),
    ((0, 2, 1, 3), (0, 2, 3, 1)),
    ((2, 0, 1, 3), (2, 0, 3, 1)),
]
SLICES = [(1, 100_000), (4, 25_000)]  # meshes and their nodes, for 8 heads of 32 and 64 slices
MIXTURE = (16, 7840, 2048)


def layer(
    shape: tuple[int, int, int], activation: str, training: bool, device: str, job: Job
) -> Result:
    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ACTIVATIONS[activation](F.linear(x, weight, bias))

    torch.manual_seed(0)
    rows, depth, width = shape
    sizes = (rows, depth), (width, depth), (width,)
    x, weight, bias = (torch.randn(size, device=device, dtype=torch.half) for size in sizes)
    weight /= depth**0.5
    left, right = padded(x), padded(padded(weight), -2).T
    operands = [operand.detach().requires_grad_(training) for operand in (x, weight, bias)]
    return contest(job, function, operands, None if training else lambda: left @ right)


def affine() -> list[Case | Summary]:
    rows: list[Case | Summary] = []
    for training, activations in ((False, ("relu", "silu", "gelu")), (True, ("relu", "silu"))):
        for activation in activations:
            kind = activation + ", training" * training
            names = [f"{' x '.join(map(str, shape))}, {kind}" for shape in ALIGNED + ODD]
            for name, shape in zip(names, ALIGNED + ODD, strict=True):
                rows.append(Case(name, partial(layer, shape, activation, training, "cuda")))
            if training:
                rows.append(Summary(kind, names, geometric_mean))
            else:
                rows.append(Summary(f"{kind}, aligned", names[: len(ALIGNED)], geometric_mean))
    return rows


def scores(shape: tuple[int, ...], orders: Any, training: bool, device: str, job: Job) -> Result:
    def function(q: Tensor, k: Tensor) -> Tensor:
        return q.permute(orders[0]) @ k.permute(orders[1]) * 0.125

    torch.manual_seed(0)
    q, k = (torch.randn(shape, device=device, dtype=torch.half) for _ in "qk")
    left, right = q.permute(orders[0]).contiguous(), k.permute(orders[1]).mT.contiguous().mT
    operands = [operand.requires_grad_(training) for operand in (q, k)]
    return contest(job, function, operands, None if training else lambda: left @ right)


def mixture(shape: tuple[int, int, int], device: str, job: Job) -> Result:
    def loss(a: Tensor, x: Tensor, y: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(torch.einsum("ks,ksm->sm", a, x + y), target)

    torch.manual_seed(0)
    trained = [torch.randn(s, device=device, requires_grad=True) for s in (shape[:2], shape, shape)]
    target = torch.randn(shape[1:], device=device)
    return contest(job, loss, [*trained, target])


def slices(meshes: int, nodes: int, device: str, job: Job) -> Result:
    """Transolver's pooling of all nodes into slices, and its way back."""

    def function(features: Tensor, shares: Tensor) -> Tensor:
        pooled = torch.einsum("bhnc,bhng->bhgc", features.transpose(1, 2).contiguous(), shares)
        return torch.einsum("bhgc,bhng->bhnc", pooled, shares).transpose(1, 2).flatten(2)

    torch.manual_seed(0)
    features = torch.randn(meshes, nodes, 8, 32, device=device, dtype=torch.half)
    shares = torch.randn(meshes, 8, nodes, 64, device=device, dtype=torch.half).softmax(-1)
    return contest(job, function, [features.requires_grad_(), shares.requires_grad_()])


def matmul() -> list[Case]:
    permuted = [
        Case(
            " @ ".join("".join(map(str, order)) for order in orders) + ", training" * training,
            partial(scores, HEADS, orders, training, "cuda"),
        )
        for training in (False, True)
        for orders in PERMUTES
    ]
    pooled = [
        Case(
            f"slices of {meshes} x {nodes} nodes, training", partial(slices, meshes, nodes, "cuda")
        )
        for meshes, nodes in SLICES
    ]
    return [*permuted, *pooled, Case("a short einsum, training", partial(mixture, MIXTURE, "cuda"))]
