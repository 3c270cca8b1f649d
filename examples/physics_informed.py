"""A physics-informed network for Poisson's equation on the unit square.

    -(u_xx + u_yy) = 2 pi^2 sin(pi x) sin(pi y),    u = 0 on the boundary

The loss is the equation's residual, so training differentiates the network three times. Only the
call of `compile` is particular to meshfuse.
"""

import math

import torch
from torch import Tensor, nn

import meshfuse  # noqa: F401

STEPS, POINTS = 400, 256


class Solution(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def forward(self, points: Tensor) -> Tensor:
        x, y = points.unbind(-1)
        bump = 16 * x * (1 - x) * y * (1 - y)  # zero on the boundary
        return bump * self.network(2 * points - 1).squeeze(-1)


def exact(points: Tensor) -> Tensor:
    return torch.sin(math.pi * points).prod(-1)


def gradient(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def residual(model: nn.Module, points: Tensor) -> Tensor:
    slope = gradient(model(points), points)
    laplacian = sum(gradient(slope[:, axis], points)[:, axis] for axis in range(2))
    return laplacian + 2 * math.pi**2 * exact(points.detach())


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Solution().to(device)
    model.compile(backend="meshfuse")
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for step in range(STEPS):
        points = torch.rand(POINTS, 2, device=device, requires_grad=True)
        loss = residual(model, points).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:3}: residual {loss.item():.1e}")
    points = torch.rand(POINTS, 2, device=device, requires_grad=True)
    print(f"largest error: {(model(points) - exact(points)).abs().max().item():.1e}")


if __name__ == "__main__":
    main()
