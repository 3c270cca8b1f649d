"""The mean squared error, weighted by area, by pressure and by variable."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from meshfuse.graphcast.config import Task
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.normalisation import Constants
from meshfuse.graphcast.variables import PRECIPITATION, Frame

# Every other variable has weight one.
VARIABLE_WEIGHTS = {
    "10m_u_component_of_wind": 0.1,
    "10m_v_component_of_wind": 0.1,
    "mean_sea_level_pressure": 0.1,
    PRECIPITATION: 0.1,
}


def area_shares(domain: Domain, name: str, rows: slice) -> Tensor:
    """Weights for these latitudes of a variable, which broadcast to [levels, lat, lon].

    The weighted means of all bands add up to the mean over the globe, less the variable's mask.
    """
    weights = torch.tensor(domain.grid.area_weights()).view(1, -1, 1)
    if name in domain.masks:
        weights = weights * ~domain.masks[name][0]
        weights = (weights / weights.mean((1, 2), keepdim=True)).nan_to_num()
    return weights[:, rows] * (weights[:, rows].shape[1] / weights.shape[1])


class WeightedLoss(nn.Module):
    """Errors are measured in the units of the network's outputs, `scales` [levels, 1, 1]."""

    def __init__(
        self,
        task: Task,
        areas: Mapping[str, Tensor],
        upper_air: Collection[str],
        scales: Mapping[str, Tensor],
        weights: Mapping[str, float],
    ) -> None:
        super().__init__()
        if unknown := sorted(set(weights) - set(task.targets)):
            raise InputError(f"there are loss weights for {listed(unknown)}, which are no targets")
        self.weights = {n: {**VARIABLE_WEIGHTS, **weights}.get(n, 1.0) for n in task.targets}
        pressure = torch.tensor(task.levels, dtype=torch.float64).view(-1, 1, 1)
        shares = {
            n: a * pressure / pressure.mean() if n in upper_air else a for n, a in areas.items()
        }
        # The root goes inside the square: a scale of 1e-8, squared alone, nears float32's limit.
        self.factors = Constants(
            {name: (shares[name].sqrt() / scale.cpu()).to(scale) for name, scale in scales.items()}
        )
        self.masked = {name for name, area in areas.items() if not area.all()}

    def forward(self, prediction: Frame, truth: Frame) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and each variable's before its weight. All are means over the batch."""
        terms = {}
        for name, factor in self.factors().items():
            error = prediction[name] - truth[name]
            if name in self.masked:  # zero times NaN would be NaN, in the gradient too
                error = error.masked_fill(factor == 0, 0)
            terms[name] = (error * factor).square().mean()
        return torch.stack([self.weights[name] * term for name, term in terms.items()]).sum(), terms
