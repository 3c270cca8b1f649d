"""The demo's task: learn to predict how a field on the sphere drifts eastward."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshfuse.bench.icosahedron import multimesh
from meshfuse.bench.models import Processor
from meshfuse.kernels.runtime.limits import why_no_kernels

WAVES = 4


class Forecaster(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.nodes_in, self.edges_in = nn.Linear(WAVES + 3, width), nn.Linear(3, width)
        self.processor = Processor(width, layers)
        self.out = nn.Linear(width, WAVES)

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        x, _ = self.processor(self.nodes_in(nodes), self.edges_in(edges), senders, receivers)
        return self.out(x)


@dataclass(frozen=True)
class Demo:
    model: Forecaster
    arguments: tuple[Tensor, ...]
    target: Tensor

    @staticmethod
    def sized_to_device() -> "Demo":
        if not torch.cuda.is_available():
            return Demo.build(4, 128, 2, "cpu", torch.float32)
        free = torch.cuda.mem_get_info()[0] >> 30  # the float64 reference takes most of it
        level, width = (6, 512) if free >= 48 else (6, 256) if free >= 24 else (5, 256)
        has_kernels = why_no_kernels(torch.device("cuda"), torch.bfloat16) is None
        dtype = torch.bfloat16 if has_kernels else torch.float32
        return Demo.build(level, width, 3, "cuda", dtype)

    @staticmethod
    def build(level: int, width: int, layers: int, device: str, dtype: torch.dtype) -> "Demo":
        torch.manual_seed(0)
        points, senders, receivers = map(torch.tensor, multimesh(level))
        longitude = torch.atan2(points[:, 1:2], points[:, :1])

        def field(drift: float) -> Tensor:
            waves = torch.sin(torch.arange(1, WAVES + 1) * (longitude - drift))
            return waves * (1 - points[:, 2:] ** 2)

        nodes, edges = torch.cat([field(0.0), points], -1), points[senders] - points[receivers]
        features = (tensor.to(device, dtype) for tensor in (nodes, edges / edges.std()))
        arguments = (*features, senders.to(device), receivers.to(device))
        model = Forecaster(width, layers).to(device, dtype)
        return Demo(model, arguments, field(0.2).to(device, torch.float32))

    def train(self, steps: int) -> Iterator[float]:
        """Yield the loss of each step, with the model compiled by meshfuse."""
        compiled = torch.compile(self.model, backend="meshfuse")
        optimiser = torch.optim.AdamW(self.model.parameters(), lr=5e-4)
        for _ in range(steps):
            loss = nn.functional.mse_loss(compiled(*self.arguments).float(), self.target)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()
