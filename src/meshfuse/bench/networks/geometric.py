"""PyTorch Geometric's own layers, two at a time in a pre-norm residual stack."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATv2Conv, PNAConv, TransformerConv

from meshfuse.bench.networks.parts import Built, Stack, features, local_graph

EDGE_FEATURES, HEADS = 4, 8


class Residual(nn.Module):
    def __init__(self, convolution: nn.Module, width: int) -> None:
        super().__init__()
        self.convolution, self.norm = convolution, nn.LayerNorm(width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        return x + F.gelu(self.convolution(self.norm(x), edge_index, edge_attr))


def _stack(
    layer: Callable[[int, Tensor], nn.Module], full_width: int, device: str, small: bool
) -> Built:
    """`layer` takes the width and the histogram of the nodes' degrees."""
    nodes, edges, width = (24, 96, 32) if small else (200_000, 1_200_000, full_width)
    edge_index = local_graph(nodes, nodes, edges, device)
    histogram = torch.bincount(torch.bincount(edge_index[1].cpu()))
    model = Stack(Residual(layer(width, histogram), width) for _ in range(2))
    x = features(nodes, width, device=device)
    e = features(edges, EDGE_FEATURES, device=device, trained=False)
    return model.to(device), (x, edge_index, e)


def transformer_conv(device: str, small: bool) -> Built:
    def layer(width: int, _histogram: Tensor) -> nn.Module:
        return TransformerConv(width, width // HEADS, heads=HEADS, edge_dim=EDGE_FEATURES)

    return _stack(layer, 256, device, small)


def gatv2(device: str, small: bool) -> Built:
    """The layer adds no self-loops: doing so makes the number of edges depend on the data."""

    def layer(width: int, _histogram: Tensor) -> nn.Module:
        return GATv2Conv(
            width, width // HEADS, heads=HEADS, edge_dim=EDGE_FEATURES, add_self_loops=False
        )

    return _stack(layer, 256, device, small)


def pna(device: str, small: bool) -> Built:
    def layer(width: int, histogram: Tensor) -> nn.Module:
        aggregators = ["mean", "min", "max", "std"]
        scalers = ["identity", "amplification", "attenuation"]
        return PNAConv(width, width, aggregators, scalers, deg=histogram, edge_dim=EDGE_FEATURES)

    return _stack(layer, 128, device, small)
