"""Message-passing networks in plain PyTorch, written as their users write them.

Each takes node features [nodes, width], edge features [edges, width], senders and receivers, and
returns new node and edge features.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Features = tuple[Tensor, Tensor]
Layer = Callable[[int], nn.Module]


def mlp(inputs: int, width: int) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width)
    return nn.Sequential(*layers)


def sum_by_receiver(messages: Tensor, receivers: Tensor, nodes: Tensor) -> Tensor:
    return messages.new_zeros(len(nodes), messages.shape[1]).index_add_(0, receivers, messages)


class Interaction(nn.Module):
    """The step of GraphCast and MeshGraphNet."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge, self.node = mlp(3 * width, width), mlp(2 * width, width)

    def forward(self, x: Tensor, e: Tensor, senders: Tensor, receivers: Tensor) -> Features:
        messages = self.edge(torch.cat([e, x[senders], x[receivers]], -1))
        incoming = sum_by_receiver(messages, receivers, x)
        return x + self.node(torch.cat([x, incoming], -1)), e + messages


class Convolution(nn.Module):
    """A graph convolution: no network on the edges, only a weight."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor, e: Tensor, senders: Tensor, receivers: Tensor) -> Features:
        messages = self.linear(x)[senders] * e[:, :1].detach()
        return sum_by_receiver(messages, receivers, x).tanh(), e


class Isomorphism(nn.Module):
    """The GINE step: pointwise messages."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.node = mlp(width, width)

    def forward(self, x: Tensor, e: Tensor, senders: Tensor, receivers: Tensor) -> Features:
        messages = nn.functional.silu(x[senders] + e)
        return self.node(x + sum_by_receiver(messages, receivers, x)), e


class FeedForward(nn.Module):
    """A transformer's feed-forward block on the nodes: no graph at all."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, e: Tensor, senders: Tensor, receivers: Tensor) -> Features:
        return self.norm(x + self.down(nn.functional.gelu(self.up(x)))), e


class Processor(nn.Module):
    def __init__(self, width: int, layers: int, layer: Layer = Interaction) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width) for _ in range(layers))

    def forward(
        self, x: Tensor, e: Tensor, senders: Tensor, receivers: Tensor
    ) -> tuple[Tensor, ...]:
        given = e
        for layer in self.layers:
            x, e = layer(x, e, senders, receivers)
        return (x,) if e is given else (x, e)
