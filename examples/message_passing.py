"""Train a message-passing network in plain PyTorch, and ask meshfuse what it did.

The README shows the report where the kernels run. On a CPU, only the algebraic rules apply.
"""

import torch
from torch import Tensor, nn

import meshfuse


def mlp(inputs: int, width: int) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width)
    return nn.Sequential(*layers)


class Network(nn.Module):
    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.edge_mlps = nn.ModuleList(mlp(3 * width, width) for _ in range(steps))
        self.node_mlps = nn.ModuleList(mlp(2 * width, width) for _ in range(steps))

    def forward(self, x: Tensor, e: Tensor, senders: Tensor, receivers: Tensor) -> list[Tensor]:
        for edge_mlp, node_mlp in zip(self.edge_mlps, self.node_mlps, strict=True):
            messages = edge_mlp(torch.cat([e, x[senders], x[receivers]], -1))
            incoming = torch.zeros_like(x).index_add(0, receivers, messages)
            x = x + node_mlp(torch.cat([x, incoming], -1))
            e = e + messages
        return [x, e]


if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
    device, dtype, nodes, width = "cuda", torch.bfloat16, 20_000, 512
else:
    device, dtype, nodes, width = "cpu", torch.float32, 1_000, 128

model = Network(width, steps=4).to(device, dtype)
x, e = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (nodes, 6 * nodes))
senders, receivers = torch.randint(nodes, (2, len(e)), device=device)

model.compile(backend="meshfuse")
print(meshfuse.explain(model, (x, e, senders, receivers)))

optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(5):
    predicted, _ = model(x, e, senders, receivers)
    loss = nn.functional.mse_loss(predicted, -x)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")
