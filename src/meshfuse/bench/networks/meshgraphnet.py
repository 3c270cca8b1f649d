"""MeshGraphNet's processor, on a triangle mesh whose edges are in no order."""

import torch
from torch import Tensor, nn

from meshfuse.bench.libraries import mesh_edges
from meshfuse.bench.networks.parts import Built, features, mlp

WIDTH, LAYERS = 128, 3


class MeshGraphNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.edge_mlps, self.node_mlps = (
            nn.ModuleList(
                mlp([inputs * WIDTH, *[WIDTH] * 3], nn.ReLU, norm=True) for _ in range(LAYERS)
            )
            for inputs in (3, 2)
        )

    def forward(
        self, x: Tensor, e: Tensor, senders: Tensor, receivers: Tensor
    ) -> tuple[Tensor, Tensor]:
        for edge_mlp, node_mlp in zip(self.edge_mlps, self.node_mlps, strict=True):
            e = edge_mlp(torch.cat([e, x[senders], x[receivers]], 1)) + e
            incoming = torch.zeros_like(x).scatter_add_(0, receivers[:, None].expand_as(e), e)
            x = node_mlp(torch.cat([incoming, x], 1)) + x
        return x, e


def processor(device: str, small: bool, dtype: torch.dtype = torch.float32) -> Built:
    nodes = 25 if small else 200_000
    senders, receivers = mesh_edges(nodes).to(device)
    x, e = (features(rows, WIDTH, device=device, dtype=dtype) for rows in (nodes, len(senders)))
    return MeshGraphNet().to(device, dtype), (x, e, senders, receivers)


def half_processor(device: str, small: bool) -> Built:
    return processor(device, small, torch.bfloat16)
