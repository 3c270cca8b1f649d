"""Graph attention alone, in plain PyTorch and bfloat16, and anemoi's Triton kernels for it."""

from collections.abc import Callable
from importlib import import_module

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor, nn

from meshfuse.arrays import Integers
from meshfuse.bench.icosahedron import multimesh
from meshfuse.bench.networks.parts import Built, features

HEADS, HEAD_WIDTH, EDGE_FEATURES = 16, 64, 11
_ANEMOI = "anemoi.models.triton.gt"


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.edge = nn.Linear(EDGE_FEATURES, HEADS * HEAD_WIDTH)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, edge_attr: Tensor, senders: Tensor, receivers: Tensor
    ) -> Tensor:
        e = self.edge(edge_attr).view(-1, HEADS, HEAD_WIDTH)
        score = (q[receivers] * (k[senders] + e)).sum(-1) / 8  # the root of a head's width
        index, zeros = receivers[:, None].expand_as(score), score.new_zeros(q.shape[:2])
        largest = zeros.scatter_reduce(0, index, score.detach(), "amax", include_self=False)
        weight = (score - largest[receivers]).exp()
        weight = weight / (zeros.scatter_add(0, index, weight) + 1e-16)[receivers]
        return torch.zeros_like(q).index_add(0, receivers, (v[senders] + e) * weight[..., None])


def _build(
    sources: int, targets: int, senders: Integers, receivers: Integers, device: str
) -> Built:
    shapes = [(rows, HEADS, HEAD_WIDTH) for rows in (targets, sources, sources)]
    shapes_with_edges = (*shapes, (len(senders), EDGE_FEATURES))
    trained = [features(*s, device=device, dtype=torch.bfloat16) for s in shapes_with_edges]
    indices = (torch.tensor(index, device=device) for index in (senders, receivers))
    return Attention().to(device, torch.bfloat16), (*trained, *indices)


def mesh(device: str, small: bool) -> Built:
    """Along GraphCast's multimesh."""
    vertices, senders, receivers = multimesh(0 if small else 6)
    return _build(len(vertices), len(vertices), senders, receivers, device)


def decoder(device: str, small: bool) -> Built:
    """From that mesh to a grid of 0.35°. Each grid point attends to the three nearest nodes."""
    level, degrees = (0, 45) if small else (6, 0.35)
    latitudes = np.radians(np.linspace(-90, 90, round(180 / degrees) + 1))
    lat, lon = np.meshgrid(latitudes, np.radians(np.arange(0, 360, degrees)), indexing="ij")
    axes = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    points, vertices = np.stack(axes, -1).reshape(-1, 3), multimesh(level).vertices
    # The size of the leaves decides which of two equally near nodes is found.
    senders = KDTree(vertices, leafsize=16).query(points, 3, workers=-1)[1].ravel()
    return _build(len(vertices), len(points), senders, np.arange(len(points)).repeat(3), device)


def _offsets(index: Tensor, count: int) -> Tensor:
    return F.pad(torch.bincount(index, minlength=count).cumsum(0), (1, 0))


def anemoi_peer(
    model: nn.Module, arguments: tuple[Tensor, ...]
) -> dict[str, Callable[..., Tensor]]:
    """The edge linear of `model` and then anemoi-models' kernels, if those are installed.

    The kernels take the graph in compressed form, by receiver and by sender. That is built here
    once, and is not timed. The edges must be sorted by receiver.
    """
    try:
        attend = import_module(_ANEMOI).graph_transformer_attention_conv
    except ModuleNotFoundError as error:
        if not f"{_ANEMOI}.".startswith(f"{error.name}."):  # it is there, but something else is not
            raise
        return {}
    targets, sources, *_, senders, receivers = arguments
    by_receiver = senders.clone(), _offsets(receivers, len(targets))
    by_sender = _offsets(senders, len(sources)), senders.argsort(stable=True), receivers.clone()
    linear = model.get_submodule("edge")

    def attention(q: Tensor, k: Tensor, v: Tensor, edge_attr: Tensor, *_indices: Tensor) -> Tensor:
        e = linear(edge_attr).view(-1, HEADS, HEAD_WIDTH)
        return attend(q, k, v, e, by_receiver, by_sender)

    return {"anemoi": attention}
