"""transformers' WeatherNext 2 with random weights, on a geometry like the published model's."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csgraph, csr_matrix
from torch import Tensor, nn

from meshfuse.bench.icosahedron import multimesh
from meshfuse.bench.weather import globe


def _neighbours(level: int) -> csr_matrix:
    """Each node with itself and its neighbours on the finest level."""
    mesh = multimesh(level)
    lengths = np.linalg.norm(mesh.vertices[mesh.senders] - mesh.vertices[mesh.receivers], axis=1)
    is_finest, own = lengths < 1.5 * lengths.min(), np.arange(len(mesh.vertices))
    ends = [np.concatenate([side[is_finest], own]) for side in (mesh.receivers, mesh.senders)]
    return csr_matrix((np.ones(len(ends[0]), bool), tuple(ends)))


def _within(hops: int, neighbours: csr_matrix, device: str) -> Tensor:
    """[nodes, nodes]: whether a path of at most `hops` edges joins two nodes."""
    starts, stops = neighbours.indptr[:-1], neighbours.indptr[1:]
    turns = range(max(stops - starts))  # a node with fewer neighbours repeats its last
    nth = [torch.tensor(neighbours.indices[np.minimum(starts + n, stops - 1)]) for n in turns]
    reached = torch.eye(len(starts), dtype=torch.bool, device=device)
    for _ in range(hops):
        before = reached.clone()
        for rows in nth:
            reached |= before.index_select(0, rows.to(device))
    return reached


def _as_bands(reached: Tensor) -> Tensor:
    """[blocks, 1, band, 3 * band]: what a block of queries sees of its own and both beside it."""
    count = len(reached)
    band = int((torch.arange(count) - reached.view(torch.uint8).argmax(1).cpu()).max()) + 1
    spare = -count % band
    padded = F.pad(reached, (band, spare + band, 0, spare))
    starts = range(0, count, band)
    return torch.stack([padded[None, at : at + band, at : at + 3 * band] for at in starts])


def build(
    level: int, resolution: float, hops: int, device: str, members: int = 1, **settings: Any
) -> tuple[Any, tuple[Tensor, ...]]:
    """The model and its arguments. Mesh nodes are in reverse Cuthill-McKee order."""
    transformers, neighbours = import_module("transformers"), _neighbours(level)
    order = csgraph.reverse_cuthill_mckee(neighbours, symmetric_mode=True)
    mask = _as_bands(_within(hops, neighbours[order][:, order], device))
    _, _, (up, _, down) = globe(level, resolution)
    grid = round(180 / resolution) + 1, round(360 / resolution)
    config = transformers.WeatherNext2Config(
        mesh_splits=level,
        grid_latitudes=grid[0],
        grid_longitudes=grid[1],
        num_grid_to_mesh_edges=len(up[0]),
        attention_bandwidth=mask.shape[2],
        **settings,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.WeatherNext2ForWeatherForecasting(config).eval()
        fields = torch.randn(members, config.num_grid_input_channels - 3, *grid)
        forcings = torch.randn(members, config.num_mesh_input_channels - 3)
        noise = torch.randn(members, config.noise_channels)
    geometry, place = model.model.geometry, torch.tensor(order.argsort())
    for features in filter(torch.is_floating_point, geometry.buffers()):
        features.normal_()
    receivers, by_receiver = place[up[1]].sort(stable=True)
    geometry.grid_to_mesh_receivers.copy_(receivers)
    geometry.grid_to_mesh_senders.copy_(up[0][by_receiver])
    geometry.mesh_to_grid_senders.copy_(place[down[0]])
    return model, (fields, forcings, mask, noise)


class Prediction(nn.Module):
    """The model's prediction alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *arguments: Any) -> Tensor:
        prediction: Tensor = self.model(*arguments).prediction
        return prediction
