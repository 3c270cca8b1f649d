"""The graphs, inputs and layers that the networks share."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


def local_graph(sources: int, targets: int, edges: int, device: str, reach: int = 256) -> Tensor:
    """[2, edges] senders and receivers, sorted by receiver. Every receiver has an edge.

    A sender lies within `reach` of its receiver's place among the sources, as on a mesh whose
    nodes are well numbered.
    """
    generator = torch.Generator().manual_seed(0)
    extra = torch.randint(targets, (edges - targets,), generator=generator)
    receivers = torch.cat([torch.arange(targets), extra]).sort().values
    reach = max(1, min(reach, sources // 2 - 1))
    distance = torch.randint(1, reach + 1, (edges,), generator=generator)
    sign = 2 * torch.randint(2, (edges,), generator=generator) - 1
    senders = (receivers * sources // targets + distance * sign) % sources
    return torch.stack([senders, receivers]).to(device)


def features(
    *shape: int, device: str, trained: bool = True, dtype: torch.dtype = torch.float32
) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=trained)


def mlp(
    widths: Sequence[int], activation: Callable[[], nn.Module] = nn.SiLU, norm: bool = False
) -> nn.Sequential:
    """Linears with an activation between them, and optionally a LayerNorm at the end."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1], *([nn.LayerNorm(widths[-1])] if norm else []))


class Stack(nn.Module):
    """Blocks that each update the nodes, and all read the same other arguments."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, *shared: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, *shared)
        return x
