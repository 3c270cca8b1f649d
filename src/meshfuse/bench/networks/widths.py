"""The suite `widths`: two interaction layers on MeshGraphNet's mesh, with other MLPs."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshfuse.bench.cases import Case
from meshfuse.bench.libraries import mesh_edges
from meshfuse.bench.models import Interaction, Processor
from meshfuse.bench.networks.parts import Built, features, mlp
from meshfuse.bench.networks.suite import Network


class GatedMessage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.value, self.gate = nn.Linear(3 * width, width), nn.Linear(3 * width, width)
        self.out = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def forward(self, ends: Tensor) -> Tensor:
        return self.out(F.silu(self.value(ends)) * self.gate(ends).sigmoid())


@dataclass(frozen=True)
class Variant(Network):
    builder: str = ""
    reference: torch.dtype = torch.float32
    width: int = 128
    linears: int = 2  # in each MLP
    activation: type[nn.Module] = nn.SiLU
    is_gated: bool = False

    def _layer(self, width: int) -> nn.Module:
        layer = Interaction(width)
        edge, layer.node = (
            mlp([inputs * width, *[width] * self.linears], self.activation, norm=True)
            for inputs in (3, 2)
        )
        layer.edge = GatedMessage(width) if self.is_gated else edge
        return layer

    def build(self) -> Built:
        torch.manual_seed(0)
        nodes = 25 if self.small else 200_000
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        senders, receivers = mesh_edges(nodes).to(self.device)
        rows = partial(features, device=self.device, dtype=dtype)
        x, e = rows(nodes, self.width), rows(len(senders), self.width)
        model = Processor(self.width, 2, self._layer).to(self.device, dtype)
        return model, (x, e, senders, receivers)


_half = partial(Variant, precision="bfloat16")
VARIANTS = [
    *(_half(f"width {width}", width=width) for width in (96, 160, 192)),
    _half("width 192, three linears, GELU", width=192, linears=3, activation=nn.GELU),
    _half("width 128, gated", is_gated=True),
    Variant("width 128, TF32", precision="TF32"),
]


def cases() -> list[Case]:
    return [Case(variant.name, variant.measure) for variant in VARIANTS]
