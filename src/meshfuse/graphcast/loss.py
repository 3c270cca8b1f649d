"""The mean squared error, weighted by area, by pressure and by variable."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from meshfuse.graphcast.config import Task
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.normalisation import Constants
from meshfuse.graphcast.variables import PRECIPITATION, Frame

# Every other variable has weight one.
VARIABLE_WEIGHTS = {
    "10m_u_component_of_wind": 0.1,
    "10m_v_component_of_wind": 0.1,
    "mean_sea_level_pressure": 0.1,
    PRECIPITATION: 0.1,
}


def area_shares(grid: Grid, rows: slice) -> Tensor:
    """Weights for these latitudes, such that the means of all bands add up to the globe's."""
    weights = torch.tensor(grid.area_weights())
    return weights[rows] * (len(weights[rows]) / len(weights))


class WeightedLoss(nn.Module):
    """Errors are measured in the units of the network's outputs, `scales` [levels, 1, 1]."""

    def __init__(
        self,
        task: Task,
        area: Tensor,
        upper_air: Collection[str],
        scales: Mapping[str, Tensor],
        weights: Mapping[str, float],
    ) -> None:
        super().__init__()
        if unknown := sorted(set(weights) - set(task.targets)):
            raise InputError(f"there are loss weights for {listed(unknown)}, which are no targets")
        self.weights = {n: {**VARIABLE_WEIGHTS, **weights}.get(n, 1.0) for n in task.targets}
        area = area.view(1, -1, 1)
        pressure = torch.tensor(task.levels, dtype=torch.float64).view(-1, 1, 1)
        by_level = area * pressure / pressure.mean()
        # The root goes inside the square: a scale of 1e-8, squared alone, nears float32's limit.
        self.factors = Constants(
            {
                name: ((by_level if name in upper_air else area).sqrt() / scale.cpu()).to(scale)
                for name, scale in scales.items()
            }
        )

    def forward(self, prediction: Frame, truth: Frame) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and each variable's before its weight. All are means over the batch."""
        terms = {
            name: ((prediction[name] - truth[name]) * factor).square().mean()
            for name, factor in self.factors().items()
        }
        return torch.stack([self.weights[name] * term for name, term in terms.items()]).sum(), terms
