"""A message-passing step with a switch for each way in which libraries write it."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import DEVICE, WIDTH

ACTIVATIONS = {
    "relu": nn.ReLU,
    "relu_in_place": lambda: nn.ReLU(inplace=True),
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU(approximate="tanh"),
}
GATHERS = {
    "getitem": lambda x, i: x[..., i, :],
    "index_select": lambda x, i: x.index_select(-2, i),
    "gather": lambda x, i: x.gather(-2, i[:, None].expand(*x.shape[:-2], -1, x.shape[-1])),
}


def _statement(m, i, zeros):
    zeros.index_add_(-2, i, m)
    return zeros


def _divide_by_count(m, i, zeros):
    count = m.new_zeros(zeros.shape[-2]).scatter_add_(0, i, m.new_ones(i.shape[0]))
    return zeros.index_add(-2, i, m) / count.clamp(min=1)[:, None]


SUMS = {
    "index_add": lambda m, i, zeros: torch.index_add(zeros, -2, i, m),
    "statement": _statement,
    "scatter_add": lambda m, i, zeros: zeros.scatter_add_(-2, i.view(-1, 1).expand_as(m), m),
    "unsqueeze": lambda m, i, zeros: zeros.scatter_add(-2, i.unsqueeze(-1).expand(m.shape), m),
    "repeat": lambda m, i, zeros: zeros.scatter_add(0, i[:, None].repeat(1, m.shape[1]), m),
    "index_put": lambda m, i, zeros: zeros.index_put((i,), m, accumulate=True),
    "scatter_reduce": lambda m, i, zeros: zeros.scatter_reduce(
        -2, i[:, None].expand_as(m), m, "sum"
    ),
    "mean": lambda m, i, zeros: zeros.scatter_reduce_(
        -2, i[:, None].expand_as(m), m, reduce="mean", include_self=False
    ),
    "divide_by_count": _divide_by_count,
}


@dataclass(frozen=True)
class Style:
    order: str = "esr"
    gather: str = "getitem"
    depth: int = 2
    width: int = WIDTH
    hidden: int = WIDTH
    activation: str = "silu"
    bias: bool = True
    norm: type | None = nn.LayerNorm
    residual: bool = True
    sum: str = "statement"
    sums_residual: bool = False
    checkpoint: bool = False

    def mlp(self, inputs):
        sizes = [inputs, *[self.hidden] * (self.depth - 1), self.width]
        layers = []
        for before, after in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
            layers += [nn.Linear(before, after, self.bias), ACTIVATIONS[self.activation]()]
        layers[-1] = nn.Dropout(0.0)
        if self.norm:
            layers.append(self.norm(self.width))
            for parameter in layers[-1].parameters():
                nn.init.uniform_(parameter, 0.5, 1.5)
        return nn.Sequential(*layers)


class Step(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.edge, self.node = style.mlp(len(style.order) * style.width), style.mlp(2 * style.width)

    def forward(self, sources, x, e, edge_index):
        style, gather = self.style, GATHERS[self.style.gather]
        parts = {"e": e, "s": gather(sources, edge_index[0]), "r": gather(x, edge_index[1])}
        m = self.edge(torch.cat([parts[name] for name in style.order], dim=-1))
        updated = e + m if style.residual else m
        summed = updated if style.sums_residual else m
        zeros = summed.new_zeros(*x.shape[:-1], style.width)
        change = self.node(torch.cat([x, SUMS[style.sum](summed, edge_index[1], zeros)], -1))
        return (x + change if style.residual else change), updated


class Network(nn.Module):
    """With `sources`, the senders index that table instead of `x`."""

    def __init__(self, steps=1, dtype=torch.float32, device=DEVICE, **style):
        super().__init__()
        self.steps = nn.ModuleList(Step(Style(**style)) for _ in range(steps))
        self.to(device, dtype)

    def forward(self, x, e, senders, receivers, sources=None):
        edge_index = torch.stack([senders, receivers])
        for step in self.steps:
            arguments = (x if sources is None else sources, x, e, edge_index)
            if step.style.checkpoint:
                x, e = checkpoint(step, *arguments, use_reentrant=False)
            else:
                x, e = step(*arguments)
        return x, e
