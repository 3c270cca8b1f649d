"""ECMWF's AIFS: the graph transformer of anemoi-models, with its PyTorch Geometric backend."""

from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

from meshfuse.bench.networks.parts import Built, Stack, features, local_graph, mlp

EDGE_FEATURES = 11


class EdgeAttention(MessagePassing):  # type: ignore[misc]
    """Queries, keys, values and edge features are [rows, heads, width of a head]."""

    def __init__(self) -> None:
        super().__init__(aggr="add", node_dim=0)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, e: Tensor, edge_index: Tensor, size: tuple[int, int]
    ) -> Tensor:
        return self.propagate(edge_index, q=q, k=k, v=v, e=e, size=size)

    def message(
        self,
        q_i: Tensor,
        k_j: Tensor,
        v_j: Tensor,
        e: Tensor,
        index: Tensor,
        ptr: Tensor,
        size_i: int,
    ) -> Tensor:
        score = (q_i * (k_j + e)).sum(dim=-1) / q_i.shape[-1] ** 0.5
        weight = softmax(score, index, ptr, size_i)
        return (v_j + e) * weight.view(-1, q_i.shape[1], 1)


class TransformerBlock(nn.Module):
    """Attention and a feed-forward block. A bipartite block attends to other nodes, `sources`."""

    def __init__(self, width: int, heads: int, bipartite: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.own, self.output = (
            nn.Linear(width, width) for _ in range(5)
        )
        self.edge = nn.Linear(EDGE_FEATURES, width)
        self.norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        if bipartite:
            self.source_norm = nn.LayerNorm(width)
        self.feed_forward = mlp([width, 4 * width, width], nn.GELU)
        self.attend = EdgeAttention()

    def forward(
        self, x: Tensor, edge_attr: Tensor, edge_index: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        target = self.norm(x)
        source = target if sources is None else self.source_norm(sources)
        parts = self.query(target), self.key(source), self.value(source), self.edge(edge_attr)
        q, k, v, e = (part.reshape(part.shape[0], self.heads, -1) for part in parts)
        mixed = self.attend(q, k, v, e, edge_index, (source.shape[0], target.shape[0]))
        x = self.output(mixed.reshape(target.shape) + self.own(target)) + x
        return self.feed_forward(self.feed_forward_norm(x)) + x


def processor(device: str, small: bool) -> Built:
    """Two blocks on the o96 mesh."""
    nodes, edges, width, heads = (24, 96, 64, 4) if small else (40_320, 322_560, 1024, 16)
    model = Stack(TransformerBlock(width, heads) for _ in range(2))
    x, e = features(nodes, width, device=device), features(edges, EDGE_FEATURES, device=device)
    return model.to(device), (x, e, local_graph(nodes, nodes, edges, device))


def encoder(device: str, small: bool) -> Built:
    """One block, from the N320 grid to the o96 mesh."""
    sizes = (60, 12, 90, 64, 4) if small else (542_080, 40_320, 748_000, 1024, 16)
    grid, nodes, edges, width, heads = sizes
    model = TransformerBlock(width, heads, bipartite=True)
    shapes = (nodes, width), (edges, EDGE_FEATURES), (grid, width)
    x, e, sources = (features(*shape, device=device) for shape in shapes)
    return model.to(device), (x, e, local_graph(grid, nodes, edges, device), sources)
