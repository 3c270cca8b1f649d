"""Other people's models, as their libraries build them, each with a way to make its inputs.

The libraries are imported when a model is built, so that any of them may be absent.
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshfuse.bench.models import mlp


class Model(NamedTuple):
    module: nn.Module
    inputs: Callable[[int], tuple[Any, ...]]  # for about so many nodes or tokens, on the CPU


def mesh_edges(nodes: int) -> Tensor:
    """[2, edges] of a strip of triangles, in both directions and in no order."""
    own, across = torch.arange(nodes), max(int(nodes**0.5), 2)
    pairs = torch.cat([torch.stack([own[:-k], own[k:]]) for k in (1, across, across + 1)], 1)
    return torch.cat([pairs, pairs.flip(0)], 1)[:, torch.randperm(2 * pairs.shape[1])]


def _graph(node_width: int, edge_width: int) -> Callable[[int], tuple[Any, ...]]:
    def inputs(nodes: int) -> tuple[Any, ...]:
        edges = mesh_edges(nodes)
        return torch.randn(nodes, node_width), edges, torch.randn(edges.shape[1], edge_width)

    return inputs


class _Called(nn.Module):
    """`call(model, *inputs)`, for a model that takes or returns more than tensors."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.model, *inputs)


def _physicsnemo(name: str) -> Any:
    os.environ.setdefault("PHYSICSNEMO_FORCE_TE", "0")  # keeps PyTorch's LayerNorm
    return import_module(f"physicsnemo.models.{name}")


def meshgraphnet(width: int, layers: int, **variant: Any) -> Model:
    parts = "processor node_encoder edge_encoder node_decoder".split()
    widths = {f"hidden_dim_{part}": width for part in parts}
    net = _physicsnemo("meshgraphnet").MeshGraphNet(8, 4, 3, layers, **widths, **variant)
    data, graph = import_module("torch_geometric.data").Data, _graph(8, 4)

    def inputs(nodes: int) -> tuple[Any, ...]:
        x, edges, e = graph(nodes)
        return x, e, data(edge_index=edges, num_nodes=nodes)

    return Model(net, inputs)


def graphcastnet(
    width: int, layers: int, level: int, rows: int, checkpointed: bool = False, **variant: Any
) -> Model:
    """Its graphs are its own, on a grid of `rows` latitudes."""
    shape = rows, 2 * rows
    sizes = {"hidden_dim": width, "processor_layers": layers, "output_dim_grid_nodes": 8}
    net = _physicsnemo("graphcast").GraphCastNet(level, True, shape, 16, **sizes, **variant)
    if checkpointed:
        net.set_checkpoint_encoder(True)
        net.set_checkpoint_processor(layers - 2)
        net.set_checkpoint_decoder(True)
    return Model(net, lambda _: (torch.randn(1, 16, *shape),))


def _call_anemoi(net: nn.Module, x: Tensor, edges: Tensor, e: Tensor) -> Any:
    shards = sys.modules["anemoi.models.distributed.shapes"].GraphShardInfo
    return net(x, 1, shards(nodes=[len(x)], edges=[len(e)]), e, edges)


def anemoi_processor(width: int, layers: int) -> Model:
    net = import_module("anemoi.models.layers.processor").GNNProcessor(
        num_channels=width,
        num_layers=layers,
        num_chunks=min(layers, 2),
        mlp_extra_layers=0,
        edge_dim=4,
        layer_kernels=None,
    )
    return Model(_Called(net, _call_anemoi), _graph(width, 4))


def _call_mapper(net: nn.Module, grid: Tensor, mesh: Tensor, edges: Tensor, e: Tensor) -> Any:
    shards = sys.modules["anemoi.models.distributed.shapes"].BipartiteGraphShardInfo
    return torch.cat(net((grid, mesh), 1, shards([len(grid)], [len(mesh)]), e, edges))


def anemoi_mapper(width: int) -> Model:
    """The encoder of its GNN, from a grid with four times the mesh's nodes."""
    net = import_module("anemoi.models.layers.mapper").GNNForwardMapper(
        in_channels_src=width,
        in_channels_dst=3,
        num_channels=width,
        num_chunks=2,
        mlp_extra_layers=0,
        edge_dim=4,
        layer_kernels=None,
    )

    def inputs(nodes: int) -> tuple[Any, ...]:
        receivers = torch.arange(nodes).repeat_interleave(8)  # anemoi sorts edges by receiver
        edges = torch.stack([torch.randint_like(receivers, 4 * nodes), receivers])
        features = torch.randn(len(receivers), 4)
        return torch.randn(4 * nodes, width), torch.randn(nodes, 3), edges, features

    return Model(_Called(net, _call_mapper), inputs)


def anemoi_transformer(width: int, layers: int, heads: int) -> Model:
    """AIFS's processor, with the attention that is written in PyTorch Geometric."""
    net = import_module("anemoi.models.layers.processor").GraphTransformerProcessor(
        num_channels=width,
        num_layers=layers,
        num_chunks=min(layers, 2),
        num_heads=heads,
        mlp_hidden_ratio=4,
        edge_dim=11,
        layer_kernels=None,
        graph_attention_backend="pyg",
    )
    return Model(_Called(net, _call_anemoi), _graph(width, 11))


def message_passing(width: int) -> Model:
    """An interaction layer as PyTorch Geometric's users write one."""

    class Interaction(import_module("torch_geometric.nn").MessagePassing):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(aggr="sum")
            self.edge_mlp, self.node_mlp = mlp(3 * width, width), mlp(2 * width, width)

        def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
            incoming = self.propagate(edge_index, x=x, edge_attr=edge_attr)
            return x + self.node_mlp(torch.cat([x, incoming], -1))

        def message(self, x_i: Tensor, x_j: Tensor, edge_attr: Tensor) -> Tensor:
            return self.edge_mlp(torch.cat([x_i, x_j, edge_attr], -1))

    return Model(Interaction(), _graph(width, width))


def edge_conv(width: int) -> Model:
    layer = import_module("torch_geometric.nn").EdgeConv(mlp(2 * width, width))
    return Model(layer, lambda nodes: _graph(width, 0)(nodes)[:2])


def gine_conv(width: int) -> Model:
    layer = import_module("torch_geometric.nn").GINEConv(mlp(width, width))
    return Model(layer, _graph(width, width))


def convolution(name: str, *settings: Any) -> Model:
    """One of PyTorch Geometric's layers that take no edge features, as it is by default."""
    layer = getattr(import_module("torch_geometric.nn"), name)(*settings)
    return Model(layer, lambda nodes: _graph(settings[0], 0)(nodes)[:2])


def pna_conv(width: int) -> Model:
    """Most nodes of `mesh_edges` have six neighbours."""
    degrees = torch.tensor([0, 0, 0, 0, 0, 0, 1])
    scalers = ["identity", "amplification", "attenuation"]
    return convolution("PNAConv", width, width, ["mean", "min", "max", "std"], scalers, degrees)


def transformer(head: str, length: int, **settings: Any) -> Model:
    """`head` names a class of transformers. It returns the logits, and draws no dropout."""
    kind = getattr(import_module("transformers"), head)
    net = kind(kind.config_class(**settings)).eval()
    names = ["input_ids"] + ["decoder_input_ids"] * net.config.is_encoder_decoder
    words = net.config.vocab_size

    def call(net: nn.Module, tokens: Tensor) -> Any:
        return net(**dict.fromkeys(names, tokens), use_cache=False).logits

    return Model(_Called(net, call), lambda n: (torch.randint(1, words, (n // length, length)),))
