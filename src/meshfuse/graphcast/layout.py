"""Between variables on a latitude-longitude grid and the backbone's channels on nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from meshfuse.graphcast.config import Task
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.variables import STATIC, UPPER_AIR, Frame


@dataclass(frozen=True, eq=False)
class Domain:
    """What a checkpoint leaves to the data."""

    grid: Grid
    statics: Mapping[str, Tensor] = field(default_factory=dict)  # each [1, levels, lat, lon]
    upper_air: frozenset[str] = frozenset(UPPER_AIR)  # the variables that have levels
    # True where a variable never has a value, [1, levels, lat, lon]. Frames hold NaN there.
    masks: Mapping[str, Tensor] = field(default_factory=dict)


class _Slot(NamedTuple):
    name: str
    frame: int | None  # in the history, oldest first, and then the forcings; None if static


class Layout:
    """The order of channels: inputs and then forcings, each by name, then time, then level."""

    def __init__(self, task: Task, domain: Domain) -> None:
        if missing := sorted(set(task.variables).intersection(STATIC) - set(domain.statics)):
            raise InputError(f"the domain lacks the static fields {listed(missing)}")
        self.shape = domain.grid.shape
        self.levels = {
            name: len(task.levels) if name in domain.upper_air else 1 for name in task.variables
        }
        if empty := [name for name, levels in self.levels.items() if not levels]:
            raise InputError(f"the task has no levels, which {listed(empty)} need")
        self.targets = sorted(task.targets)
        self.slots = [
            _Slot(name, frame)
            for names, frames in (
                (task.inputs, range(task.history)),
                (task.forcings, [task.history]),
            )
            for name in sorted(names)
            for frame in ([None] if name in domain.statics else frames)
        ]
        self.inputs = sum(self.levels[slot.name] for slot in self.slots)
        self.outputs = sum(self.levels[name] for name in self.targets)

    def stack(self, frames: Sequence[Frame], statics: Frame, dtype: torch.dtype) -> Tensor:
        """[batch, nodes, inputs], from the history followed by the forcings."""
        fields = [(statics if at is None else frames[at])[name] for name, at in self.slots]
        batch = max(values.shape[0] for values in fields)
        # Flattened first: a field of one level passes for channels-last, which is slow to write.
        channels = [f.to(dtype).expand(batch, -1, *self.shape).flatten(2) for f in fields]
        return torch.cat(channels, 1).mT

    def unstack(self, y: Tensor) -> Frame:
        """The targets, from [batch, nodes, outputs]."""
        fields = y.split([self.levels[name] for name in self.targets], -1)
        return {n: f.mT.unflatten(2, self.shape) for n, f in zip(self.targets, fields, strict=True)}

    def check(self, frame: Frame, names: Sequence[str], what: str) -> None:
        if missing := [name for name in names if name not in frame]:
            raise InputError(f"{what} lacks {listed(missing)}")
        for name in names:
            shape, levels = tuple(frame[name].shape), self.levels[name]
            spans = all(
                size in (1, full) for size, full in zip(shape[2:], self.shape, strict=False)
            )
            if len(shape) != 4 or shape[1] != levels or not spans:
                expected = listed(("batch", levels, *self.shape))
                raise InputError(f"{name} in {what} must have shape ({expected}), got {shape}")
