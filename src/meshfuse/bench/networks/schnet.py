"""SchNet: the energies of molecules, and the forces on their atoms as the energy's gradient."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from meshfuse.bench.networks.parts import Built, features, local_graph, mlp

GAUSSIANS, CUTOFF, ELEMENTS = 50, 6.0, 100


class ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x) - math.log(2.0)


class ContinuousFilter(MessagePassing):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__(aggr="add")
        self.filter = mlp([GAUSSIANS, width, width], ShiftedSoftplus)
        self.before = nn.Linear(width, width, bias=False)
        self.after = mlp([width] * 3, ShiftedSoftplus)

    def forward(self, h: Tensor, edge_index: Tensor, length: Tensor, expansion: Tensor) -> Tensor:
        envelope = 0.5 * (torch.cos(length * math.pi / CUTOFF) + 1.0)
        w = self.filter(expansion) * envelope.view(-1, 1)
        return self.after(self.propagate(edge_index, x=self.before(h), w=w))

    def message(self, x_j: Tensor, w: Tensor) -> Tensor:
        return x_j * w


class SchNet(nn.Module):
    def __init__(self, width: int, molecules: int, with_forces: bool) -> None:
        super().__init__()
        self.molecules, self.with_forces = molecules, with_forces
        self.sharpness = -0.5 * ((GAUSSIANS - 1) / CUTOFF) ** 2
        self.centres = nn.Buffer(torch.linspace(0, CUTOFF, GAUSSIANS))
        self.embed = nn.Embedding(ELEMENTS, width)
        self.layers = nn.ModuleList(ContinuousFilter(width) for _ in range(2))
        self.head = mlp([width, width // 2, 1], ShiftedSoftplus)

    def forward(
        self, elements: Tensor, positions: Tensor, edge_index: Tensor, molecule: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        length = (positions[edge_index[0]] - positions[edge_index[1]]).norm(dim=-1)
        offsets = length.view(-1, 1) - self.centres.view(1, -1)
        expansion = torch.exp(self.sharpness * offsets.pow(2))
        h = self.embed(elements)
        for layer in self.layers:
            h = h + layer(h, edge_index, length, expansion)
        energy = scatter(self.head(h), molecule, dim=0, dim_size=self.molecules, reduce="sum")
        if not self.with_forces:
            return energy
        return energy, -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def _build(device: str, small: bool, with_forces: bool) -> Built:
    atoms, edges, width, molecules = (24, 96, 32, 2) if small else (20_480, 1_024_000, 256, 256)
    elements = torch.randint(1, ELEMENTS, (atoms,), device=device)
    molecule = torch.arange(atoms, device=device) * molecules // atoms
    edge_index = local_graph(atoms, atoms, edges, device, reach=40)
    arguments = elements, features(atoms, 3, device=device), edge_index, molecule
    return SchNet(width, molecules, with_forces).to(device), arguments


def energy(device: str, small: bool) -> Built:
    return _build(device, small, with_forces=False)


def forces(device: str, small: bool) -> Built:
    return _build(device, small, with_forces=True)
