"""Physical units outside the network, and unit variance inside."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from meshfuse.graphcast.config import Task
from meshfuse.graphcast.statistics import Statistics
from meshfuse.graphcast.variables import Frame


class Constants(nn.Module):
    """Tensors under any names, which move with their model and stay out of its `state_dict`."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.buffer_names = {name: f"tensor_{at}" for at, name in enumerate(tensors)}
        for name, tensor in tensors.items():
            self.register_buffer(self.buffer_names[name], tensor, persistent=False)

    def forward(self) -> dict[str, Tensor]:
        return {name: getattr(self, buffer) for name, buffer in self.buffer_names.items()}


class Normalisation(nn.Module):
    """Inputs are (x - mean) / stddev. An output is a state in those units, or an increment.

    Where a variable is masked, the network sees its mean, and the prediction is NaN.
    """

    def __init__(
        self, task: Task, statistics: Statistics, upper_air: Collection[str], masks: Frame
    ) -> None:
        super().__init__()

        def select(kind: str, name: str) -> Tensor:
            values = statistics.select(kind, name, task.levels if name in upper_air else None)
            return torch.tensor(values).view(-1, 1, 1)

        self.increments = tuple(filter(task.is_increment, task.targets))
        self.means = Constants({name: select("mean", name) for name in task.variables})
        self.spreads = Constants({name: select("stddev", name) for name in task.variables})
        self.output_scales = Constants(
            {
                name: select("diffs_stddev" if name in self.increments else "stddev", name)
                for name in task.targets
            }
        )
        self.masks = Constants(masks)

    def _filled(self, frame: Frame, value: float) -> Frame:
        masks = self.masks()
        return {n: f.masked_fill(masks[n], value) if n in masks else f for n, f in frame.items()}

    def normalise(self, frame: Frame) -> Frame:
        means, spreads = self.means(), self.spreads()
        return self._filled({n: (f - means[n]) / spreads[n] for n, f in frame.items()}, 0.0)

    def restore(self, outputs: Frame, latest: Frame) -> Frame:
        """The prediction, from the network's outputs and the newest input frame."""
        means, scales = self.means(), self.output_scales()
        origins = {name: (latest if name in self.increments else means)[name] for name in outputs}
        states = {name: origins[name] + y * scales[name] for name, y in outputs.items()}
        return {name: state.contiguous() for name, state in self._filled(states, math.nan).items()}
