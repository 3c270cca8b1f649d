"""neural-lam's GraphLAM: a batch axis, and the senders stacked under the receivers."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from meshfuse.bench.networks.parts import Built, features, local_graph, mlp


class InteractionNet(MessagePassing):  # type: ignore[misc]
    """Nodes and edges are [batch, rows, width]."""

    def __init__(self, edge_index: Tensor, width: int) -> None:
        super().__init__(aggr="sum")
        self.receiver_count = int(edge_index[1].max()) + 1
        self.edges = nn.Buffer(torch.stack([edge_index[0] + self.receiver_count, edge_index[1]]))
        self.edge_mlp = mlp([3 * width, width, width], norm=True)
        self.node_mlp = mlp([2 * width, width, width], norm=True)

    def forward(self, source: Tensor, target: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        total, messages = self.propagate(self.edges, x=torch.cat([target, source], dim=-2), e=e)
        return target + self.node_mlp(torch.cat([target, total], dim=-1)), e + messages

    def message(self, x_j: Tensor, x_i: Tensor, e: Tensor) -> Tensor:
        return self.edge_mlp(torch.cat([e, x_j, x_i], dim=-1))

    def aggregate(
        self, inputs: Tensor, index: Tensor, ptr: Tensor, dim_size: int
    ) -> tuple[Tensor, Tensor]:
        """Sum for the receivers alone, and hand back the messages too."""
        return super().aggregate(inputs, index, ptr, self.receiver_count), inputs


class GraphLAM(nn.Module):
    def __init__(self, up: Tensor, along: Tensor, down: Tensor, width: int) -> None:
        super().__init__()
        self.encode, self.decode = InteractionNet(up, width), InteractionNet(down, width)
        self.process = nn.ModuleList(InteractionNet(along, width) for _ in range(2))

    def forward(
        self, grid: Tensor, mesh: Tensor, e_up: Tensor, e: Tensor, e_down: Tensor
    ) -> Tensor:
        mesh, e_up, e, e_down = (
            rows.unsqueeze(0).expand(grid.shape[0], -1, -1) for rows in (mesh, e_up, e, e_down)
        )
        mesh, _ = self.encode(grid, mesh, e_up)
        for layer in self.process:
            mesh, e = layer(mesh, mesh, e)
        return self.decode(mesh, grid, e_down)[0]


def meps(device: str, small: bool) -> Built:
    """The Nordic MEPS area, in batches of four."""
    batch, grid, mesh, width = (2, 30, 9, 32) if small else (4, 63_784, 6_561, 128)
    up, along, down = (45, 40, 120) if small else (100_656, 57_616, 255_136)
    model = GraphLAM(
        local_graph(grid, mesh, up, device),
        local_graph(mesh, mesh, along, device),
        local_graph(mesh, grid, down, device),
        width,
    )
    rows = (batch, grid), (mesh,), (up,), (along,), (down,)
    return model.to(device), tuple(features(*each, width, device=device) for each in rows)
