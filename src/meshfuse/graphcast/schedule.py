"""Trading time for memory from outside the backbone: chunks of the grid, and recomputation.

The encoder and the decoder treat each grid node, with its edges, on its own. So they can run on one
chunk of the grid at a time, and only the sums that reach the mesh have to be added up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshfuse import internals
from meshfuse.graphcast.backbone import Backbone, Edges, Embeddings, Graphs
from meshfuse.graphcast.config import MAX_DEPTH, require_choice, require_whole
from meshfuse.graphcast.splitting import Halos

MAX_CHUNKS = 256
_ALIGNMENT = 8  # nodes


@dataclass(frozen=True, kw_only=True)
class Schedule:
    chunks: int = 1
    # What backward computes again: nothing, the encoder and the decoder, or the processor too.
    recompute: Literal["none", "grid", "all"] = "none"
    recompute_layers: int = 0  # of the processor, from its first, where `recompute` is not "all"
    recompute_steps: bool = False  # whether a multi-step loss keeps only the frames between steps
    cache: bool = True  # whether an unchunked rollout without gradients embeds the graphs once

    def __post_init__(self) -> None:
        require_whole("chunks", self.chunks, 1, MAX_CHUNKS)
        require_choice("recompute", self.recompute, "none", "grid", "all")
        require_whole("recompute_layers", self.recompute_layers, 0, MAX_DEPTH)

    def recomputes_layer(self, layer: int) -> bool:
        return self.recompute == "all" or layer < self.recompute_layers

    def layers_together(self, depth: int, *, is_split: bool) -> int:
        """How many first layers are one region, which keeps not even the edges between them.

        Its backward comes last, when there is room for all of it. Ranks exchange between layers.
        """
        return 0 if is_split or self.recompute == "all" else min(self.recompute_layers, depth)


class _HeldEdges(nn.Module):
    """Edges that move with their model, and stay out of its `state_dict`."""

    def __init__(self, edges: Edges) -> None:
        super().__init__()
        self.senders, self.receivers, self.features = (
            nn.Buffer(tensor, persistent=False) for tensor in edges
        )

    def get(self) -> Edges:
        return Edges(self.senders, self.receivers, self.features)


class _Chunk(NamedTuple):
    x: Tensor
    features: Tensor
    grid2mesh: Edges  # grid nodes are numbered from the chunk's first
    mesh2grid: Edges


def _sorted(edges: Edges, end: str) -> Edges:
    order = getattr(edges, end).argsort(stable=True)
    return Edges(*(tensor[order] for tensor in edges))


def _cut(edges: Edges, end: str, bounds: list[int]) -> nn.ModuleList:
    """The edges whose `end` is in each chunk."""
    edges = _sorted(edges, end)
    nodes = getattr(edges, end)
    cuts = torch.searchsorted(nodes, nodes.new_tensor(bounds)).tolist()
    parts = nn.ModuleList()
    for first, (start, stop) in zip(bounds, pairwise(cuts), strict=False):
        part = Edges(*(tensor[start:stop].clone() for tensor in edges))
        getattr(part, end).sub_(first)
        parts.append(_HeldEdges(part))
    return parts


def _call(recompute: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    if recompute and torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


class Scheduled(nn.Module):
    """A backbone on fixed graphs, run as `schedule` says. Only the order of sums changes.

    With `halos`, the graphs are one rank's part (see `splitting`).
    """

    def __init__(
        self, backbone: Backbone, graphs: Graphs, schedule: Schedule, halos: Halos | None = None
    ) -> None:
        super().__init__()
        self.grid_halo = halos.grid if halos else None
        self.mesh_halo = halos.mesh if halos else None
        self.backbone, self.schedule = backbone, schedule
        nodes = len(graphs.grid_nodes)
        chunks = min(schedule.chunks, nodes)
        # Inductor copies an input that is not aligned, with all that its strides span.
        unit = _ALIGNMENT if nodes >= _ALIGNMENT * chunks else 1
        bounds = [nodes // unit * chunk // chunks * unit for chunk in range(chunks)] + [nodes]
        self.sizes = [stop - start for start, stop in pairwise(bounds)]
        self.grid_nodes = nn.Buffer(graphs.grid_nodes, persistent=False)
        self.mesh_nodes = nn.Buffer(graphs.mesh_nodes, persistent=False)
        self.mesh = _HeldEdges(_sorted(graphs.mesh, "receivers"))  # so that sums read in order
        self.grid2mesh: Any = _cut(graphs.grid2mesh, "senders", bounds)
        self.mesh2grid: Any = _cut(graphs.mesh2grid, "receivers", bounds)

    def _whole_graphs(self) -> Graphs:
        edges = self.grid2mesh[0].get(), self.mesh.get(), self.mesh2grid[0].get()
        return Graphs(self.grid_nodes, self.mesh_nodes, *edges)

    def embed(self, dtype: torch.dtype) -> Embeddings | None:
        """The embeddings, if the schedule keeps them."""
        if self.schedule.cache and len(self.sizes) == 1 and not torch.is_grad_enabled():
            return self.backbone.embed(self._whole_graphs(), dtype)
        return None

    def forward(self, x: Tensor, embeddings: Embeddings | None = None) -> Tensor:
        if len(self.sizes) > 1:
            return self._in_chunks(x)
        graphs = self._whole_graphs()
        mesh, up, along, down = embeddings or (self._blank_mesh(x.dtype), None, None, None)
        grid, incoming = self._encode(x, graphs.grid_nodes, mesh, graphs.grid2mesh, up)
        return self._decode(self._process(mesh, incoming, along), grid, graphs.mesh2grid, down)

    # The compiler skips the loops and takes each stage as a graph of its own. So a stage is
    # compiled once for all chunks, and no reordering can bring two chunks into memory together.
    @torch.compiler.disable(recursive=False)
    def _in_chunks(self, x: Tensor) -> Tensor:
        chunks, mesh = self._split(x), self._blank_mesh(x.dtype)
        grids, outputs, incoming = [], [], None
        for chunk in chunks:
            grid, part = self._encode(chunk.x, chunk.features, mesh, chunk.grid2mesh)
            incoming = part if incoming is None else incoming + part
            grids.append(grid)
        mesh = self._process(mesh, incoming)
        for chunk in chunks:
            outputs.append(self._decode(mesh, grids.pop(0), chunk.mesh2grid))
        return torch.cat(outputs, -2)

    @torch.compiler.disable
    def _split(self, x: Tensor) -> list[_Chunk]:
        rows = x.split(self.sizes, -2), self.grid_nodes.split(self.sizes)
        chunks = [
            _Chunk(inputs, features, up.get(), down.get())
            for inputs, features, up, down in zip(
                *rows, self.grid2mesh, self.mesh2grid, strict=True
            )
        ]
        for chunk in chunks:
            internals.mark_varying(chunk.x, x.ndim - 2)
            for tensor in (chunk.features, *chunk.grid2mesh, *chunk.mesh2grid):
                internals.mark_varying(tensor, 0)
        return chunks

    def _blank_mesh(self, dtype: torch.dtype) -> Tensor:
        return self.backbone.encoder.blank_mesh(self.mesh_nodes.to(dtype))

    def _encode(self, *arguments: Any) -> Any:
        return _call(self.schedule.recompute != "none", self.backbone.encoder, *arguments)

    def _first_layers(
        self, count: int, mesh: Tensor, incoming: Tensor, edges: Edges, e: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        mesh = self.backbone.encoder.receive(mesh, incoming)
        e = self.backbone.processor.initial_edges(mesh, edges, e)
        for step in self.backbone.processor.steps[:count]:
            mesh, e = step(mesh, e, edges)
        return mesh, e

    def _process(self, mesh: Tensor, incoming: Any, e: Tensor | None = None) -> Tensor:
        """The exchanges stay outside what is recomputed, so backward does not repeat them."""
        steps, edges = self.backbone.processor.steps, self.mesh.get()
        if self.grid_halo is not None:
            incoming = self.grid_halo.add_back(incoming, -2)
            mesh = mesh[: incoming.shape[-2]]
        first = self.schedule.layers_together(len(steps), is_split=self.mesh_halo is not None)
        mesh, e = _call(first > 0, self._first_layers, first, mesh, incoming, edges, e)
        for layer, step in enumerate(steps[first:], first):
            source = None if self.mesh_halo is None else self.mesh_halo(mesh, -2)
            mesh, e = _call(self.schedule.recomputes_layer(layer), step, mesh, e, edges, source)
        return mesh if self.grid_halo is None else self.grid_halo(mesh, -2)

    def _decode(self, *arguments: Any) -> Any:
        return _call(self.schedule.recompute != "none", self.backbone.decoder, *arguments)
