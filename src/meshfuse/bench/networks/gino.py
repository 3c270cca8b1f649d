"""The integral transform of neuraloperator's GINO: CSR neighbours, an MLP and a segment mean."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshfuse.bench.networks.parts import Built, features, local_graph, mlp


class IntegralTransform(nn.Module):
    """`torch.segment_reduce` stands in for `torch_scatter.segment_csr`, which the library calls."""

    def __init__(self, embedding: int, hidden: Sequence[int], channels: int) -> None:
        super().__init__()
        self.kernel = mlp([2 * embedding, *hidden, channels], nn.GELU)

    def forward(
        self, y: Tensor, x: Tensor, f: Tensor, neighbours: Tensor, offsets: Tensor
    ) -> Tensor:
        """Integrate the function `f`, given at the points `y`, around each of the points `x`."""
        counts = offsets[1:] - offsets[:-1]
        own = torch.repeat_interleave(x, counts, dim=0, output_size=neighbours.shape[0])
        values = self.kernel(torch.cat([y[neighbours], own], dim=-1)) * f[neighbours]
        return torch.segment_reduce(values, "mean", offsets=offsets, axis=0, unsafe=True)


def decoder(device: str, small: bool) -> Built:
    """From a latent grid of 64³ to 100,000 surface points, whose embeddings are not trained."""
    grid, points, edges = (27, 20, 120) if small else (262_144, 100_000, 2_000_000)
    embedding, hidden, channels = (48, [64, 32], 16) if small else (192, [512, 256], 64)
    senders, receivers = local_graph(grid, points, edges, device)
    offsets = F.pad(torch.bincount(receivers, minlength=points).cumsum(0), (1, 0))
    y, x = (features(rows, embedding, device=device, trained=False) for rows in (grid, points))
    model = IntegralTransform(embedding, hidden, channels).to(device)
    return model, (y, x, features(grid, channels, device=device), senders, offsets)
