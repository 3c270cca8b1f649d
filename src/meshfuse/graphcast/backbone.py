"""Encoder, processor and decoder over any three graphs. Nothing here knows of weather.

Node features are [..., nodes, channels], with any batch axes. Everything is computed in the dtype
of the input, whatever the parameters are stored in.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshfuse.graphcast.config import Architecture

EPSILON = 1e-5
_TRUNCATION = 2  # standard deviations, of the initial weights


class Edges(NamedTuple):
    senders: Tensor  # [edges]
    receivers: Tensor
    features: Tensor  # [edges, features]


class Graphs(NamedTuple):
    grid_nodes: Tensor  # [grid nodes, features]
    mesh_nodes: Tensor  # [mesh nodes, features]
    grid2mesh: Edges
    mesh: Edges
    mesh2grid: Edges


class Embeddings(NamedTuple):
    """What depends on the weights and the graphs alone, each [rows, width]."""

    mesh_nodes: Tensor
    grid2mesh: Tensor
    mesh: Tensor
    mesh2grid: Tensor


class Block(nn.Module):
    """Linears with SiLU between them, and then the norm. One with `outputs` of its own has none."""

    def __init__(self, inputs: int, architecture: Architecture, outputs: int | None = None) -> None:
        super().__init__()
        width = architecture.width
        sizes = [inputs, *[width] * architecture.hidden_layers, outputs or width]
        self.linears = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        for linear, fan_in in zip(self.linears, sizes, strict=False):
            spread = fan_in**-0.5
            bound = _TRUNCATION * spread
            nn.init.trunc_normal_(linear.get_parameter("weight"), 0, spread, -bound, bound)
            nn.init.zeros_(linear.get_parameter("bias"))
        norm = "none" if outputs else architecture.norm
        self.scale = None if norm == "none" else nn.Parameter(torch.ones(width))
        self.offset = nn.Parameter(torch.zeros(width)) if norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        for depth, linear in enumerate(self.linears):
            x = F.silu(x) if depth else x
            x = F.linear(x, linear.weight.to(x.dtype), linear.bias.to(x.dtype))  # type: ignore[arg-type]
        if self.scale is None:
            return x
        scale = self.scale.to(x.dtype)
        if self.offset is None:
            return F.rms_norm(x, scale.shape, scale, EPSILON)
        return F.layer_norm(x, scale.shape, scale, self.offset.to(x.dtype), EPSILON)


def _shared(features: Tensor, batch: Tensor) -> Tensor:
    """The same features for each member of the batch."""
    return features.expand(*batch.shape[:-2], *features.shape[-2:])


def _messages(block: Block, e: Tensor, source: Tensor, target: Tensor, edges: Edges) -> Tensor:
    ends = (source, edges.senders), (target, edges.receivers)
    return block(torch.cat([e, *(nodes.index_select(-2, index) for nodes, index in ends)], -1))


def _sum(messages: Tensor, edges: Edges, target: Tensor) -> Tensor:
    return messages.new_zeros(target.shape).index_add_(-2, edges.receivers, messages)


def _update(block: Block, nodes: Tensor, incoming: Tensor) -> Tensor:
    return nodes + block(torch.cat([nodes, incoming.to(nodes.dtype)], -1))


class Encoder(nn.Module):
    def __init__(self, inputs: int, nodes: int, edges: int, architecture: Architecture) -> None:
        super().__init__()
        self.inputs, width = inputs, architecture.width
        self.embed_grid = Block(inputs + nodes, architecture)
        self.embed_mesh = Block(inputs + nodes, architecture)
        self.embed_edges = Block(edges, architecture)
        self.message = Block(3 * width, architecture)
        self.update_mesh = Block(2 * width, architecture)
        self.update_grid = Block(width, architecture)

    def blank_mesh(self, features: Tensor) -> Tensor:
        """The mesh before any message: zeros stand where the grid has its inputs."""
        return self.embed_mesh(F.pad(features, (self.inputs, 0)))

    def forward(
        self, x: Tensor, features: Tensor, mesh: Tensor, edges: Edges, e: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The grid's latent state, and the sum of its messages to each mesh node."""
        grid = self.embed_grid(torch.cat([x, _shared(features.to(x.dtype), x)], -1))
        e = self.embed_edges(edges.features.to(x.dtype)) if e is None else e
        mesh = _shared(mesh, x)
        messages = _messages(self.message, _shared(e, x), grid, mesh, edges)
        # Thousands of messages meet near the poles: too many to add in half precision.
        incoming = _sum(messages.to(torch.promote_types(x.dtype, torch.float32)), edges, mesh)
        return grid + self.update_grid(grid), incoming

    def receive(self, mesh: Tensor, incoming: Tensor) -> Tensor:
        return _update(self.update_mesh, _shared(mesh, incoming), incoming)


class Step(nn.Module):
    """One round of message passing. Nodes sum the messages, without the edges' state."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.message = Block(3 * architecture.width, architecture)
        self.update = Block(2 * architecture.width, architecture)

    def forward(
        self, mesh: Tensor, e: Tensor, edges: Edges, source: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`source` holds the senders, where they are more than `mesh`."""
        messages = _messages(self.message, e, mesh if source is None else source, mesh, edges)
        return _update(self.update, mesh, _sum(messages, edges, mesh)), e + messages


class Processor(nn.Module):
    def __init__(self, edges: int, architecture: Architecture) -> None:
        super().__init__()
        self.embed_edges = Block(edges, architecture)
        self.steps = nn.ModuleList(Step(architecture) for _ in range(architecture.depth))

    def initial_edges(self, mesh: Tensor, edges: Edges, e: Tensor | None = None) -> Tensor:
        return _shared(self.embed_edges(edges.features.to(mesh.dtype)) if e is None else e, mesh)

    def forward(self, mesh: Tensor, edges: Edges, e: Tensor | None = None) -> Tensor:
        e = self.initial_edges(mesh, edges, e)
        for step in self.steps:
            mesh, e = step(mesh, e, edges)
        return mesh


class Decoder(nn.Module):
    def __init__(self, outputs: int, edges: int, architecture: Architecture) -> None:
        super().__init__()
        self.embed_edges = Block(edges, architecture)
        self.message = Block(3 * architecture.width, architecture)
        self.update_grid = Block(2 * architecture.width, architecture)
        self.output = Block(architecture.width, architecture, outputs)

    def forward(self, mesh: Tensor, grid: Tensor, edges: Edges, e: Tensor | None = None) -> Tensor:
        e = self.embed_edges(edges.features.to(grid.dtype)) if e is None else e
        incoming = _sum(_messages(self.message, _shared(e, grid), mesh, grid, edges), edges, grid)
        return self.output(_update(self.update_grid, grid, incoming))


class Backbone(nn.Module):
    """[..., grid nodes, inputs] -> [..., grid nodes, outputs], by way of the mesh."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        architecture: Architecture,
        *,
        node_features: int = 3,
        edge_features: int = 4,
    ) -> None:
        super().__init__()
        self.encoder = Encoder(inputs, node_features, edge_features, architecture)
        self.processor = Processor(edge_features, architecture)
        self.decoder = Decoder(outputs, edge_features, architecture)

    def embed(self, graphs: Graphs, dtype: torch.dtype) -> Embeddings:
        """For `forward`, which can then skip this work for as long as the weights stay."""
        return Embeddings(
            self.encoder.blank_mesh(graphs.mesh_nodes.to(dtype)),
            self.encoder.embed_edges(graphs.grid2mesh.features.to(dtype)),
            self.processor.embed_edges(graphs.mesh.features.to(dtype)),
            self.decoder.embed_edges(graphs.mesh2grid.features.to(dtype)),
        )

    def forward(self, x: Tensor, graphs: Graphs, embeddings: Embeddings | None = None) -> Tensor:
        mesh, up, along, down = (None,) * 4 if embeddings is None else embeddings
        if mesh is None:
            mesh = self.encoder.blank_mesh(graphs.mesh_nodes.to(x.dtype))
        grid, incoming = self.encoder(x, graphs.grid_nodes, mesh, graphs.grid2mesh, up)
        mesh = self.processor(self.encoder.receive(mesh, incoming), graphs.mesh, along)
        return self.decoder(mesh, grid, graphs.mesh2grid, down)
