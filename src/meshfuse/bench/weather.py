"""A network of GraphCast's shape as a user would write it, with no thought of any compiler."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from meshfuse.bench.icosahedron import multimesh
from meshfuse.bench.models import mlp, sum_by_receiver
from meshfuse.graphcast import Grid

Pairs = tuple[Tensor, Tensor]


def globe(level: int, resolution: float) -> tuple[int, int, list[Pairs]]:
    """The numbers of grid and mesh nodes; and the edges up, along and down (from the 3 nearest)."""
    mesh, points = multimesh(level), Grid.regular(resolution).points().positions()
    lengths = np.linalg.norm(mesh.vertices[mesh.senders] - mesh.vertices[mesh.receivers], axis=1)
    longest = lengths[lengths < 1.5 * lengths.min()].max()  # of the finest level
    tree = KDTree(mesh.vertices)
    near = tree.query_ball_point(points, 0.6 * longest, workers=-1)
    numbers = np.arange(len(points))
    up = numbers.repeat([*map(len, near)]), np.concatenate(near).astype(np.int64)
    down = tree.query(points, 3, workers=-1)[1].ravel(), numbers.repeat(3)
    edges = (up, (mesh.senders, mesh.receivers), down)
    return len(points), len(mesh.vertices), [(torch.tensor(s), torch.tensor(r)) for s, r in edges]


class Link(nn.Module):
    """A graph, with the network that embeds its edges."""

    def __init__(self, pairs: Pairs, width: int) -> None:
        super().__init__()
        self.senders, self.receivers = map(nn.Buffer, pairs)
        self.features, self.embed = nn.Buffer(torch.randn(len(pairs[0]), 4)), mlp(4, width)

    def forward(self) -> Tensor:
        return self.embed(self.features)


class Exchange(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge, self.node = mlp(3 * width, width), mlp(2 * width, width)

    def forward(self, source: Tensor, target: Tensor, e: Tensor, link: Link) -> Pairs:
        messages = self.edge(torch.cat([e, source[link.senders], target[link.receivers]], -1))
        incoming = sum_by_receiver(messages, link.receivers, target)
        return target + self.node(torch.cat([target, incoming], -1)), e + messages


class Weather(nn.Module):
    def __init__(
        self,
        mesh_nodes: int,
        graphs: list[Pairs],
        inputs: int,
        outputs: int,
        width: int,
        depth: int,
    ) -> None:
        super().__init__()
        self.up, self.along, self.down = (Link(pairs, width) for pairs in graphs)
        self.mesh = nn.Buffer(torch.randn(mesh_nodes, 3))
        self.embed_grid, self.embed_mesh = mlp(inputs, width), mlp(3, width)
        self.encode, self.decode, self.update = Exchange(width), Exchange(width), mlp(width, width)
        self.steps = nn.ModuleList(Exchange(width) for _ in range(depth))
        self.output = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs))

    def forward(self, x: Tensor) -> Tensor:
        grid = self.embed_grid(x)
        updated = grid + self.update(grid)
        mesh, _ = self.encode(grid, self.embed_mesh(self.mesh), self.up(), self.up)
        e = self.along()
        for step in self.steps:
            mesh, e = step(mesh, mesh, e, self.along)
        return self.output(self.decode(mesh, updated, self.down(), self.down)[0])
