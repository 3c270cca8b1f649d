"""What a model is (`Architecture`) and what it predicts (`Task`). Defaults are the paper's."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.variables import COMPUTED, LEVELS_37, STATIC, SURFACE, UPPER_AIR

Norm = Literal["layer", "rms", "none"]

MAX_DEPTH = 256


def require_whole(name: str, value: object, least: int, most: int) -> None:
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):  # type: ignore[operator]
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, got {value!r}")


def require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number, got {value!r}")


def require_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {listed(choices)}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    mesh_level: int = 6  # how often the icosahedron is refined
    multimesh: bool = True  # whether the edges of the coarser levels stay
    width: int = 512
    depth: int = 16  # message-passing steps on the mesh
    hidden_layers: int = 1
    norm: Norm = "layer"
    radius: float = 0.6  # of grid2mesh, in longest edges of the finest mesh
    mesh2grid_scale: float | None = None  # what its edges are divided by; None: the longest

    def __post_init__(self) -> None:
        require_whole("mesh_level", self.mesh_level, 0, 9)
        require_whole("width", self.width, 1, 8192)
        require_whole("depth", self.depth, 0, MAX_DEPTH)
        require_whole("hidden_layers", self.hidden_layers, 0, 16)
        require_choice("norm", self.norm, "layer", "rms", "none")
        require_positive("radius", self.radius)
        if self.mesh2grid_scale is not None:
            require_positive("mesh2grid_scale", self.mesh2grid_scale)


@dataclass(frozen=True, kw_only=True)
class Task:
    inputs: tuple[str, ...] = SURFACE + UPPER_AIR + COMPUTED + STATIC
    targets: tuple[str, ...] = SURFACE + UPPER_AIR
    forcings: tuple[str, ...] = COMPUTED  # known at the time that is predicted
    levels: tuple[int, ...] = LEVELS_37  # hPa, in the order of the channels
    history: int = 2  # input frames
    step_hours: int = 6
    predict: Literal["increment", "state"] = "increment"

    def __post_init__(self) -> None:
        for name in ("inputs", "targets", "forcings", "levels"):
            if isinstance(values := getattr(self, name), str):
                raise InputError(f"{name} must be a list, got {values!r}")
            object.__setattr__(self, name, tuple(values))
            if repeated := [value for value, count in Counter(values).items() if count > 1]:
                raise InputError(f"{name} lists {listed(repeated)} more than once")
        if not self.inputs or not self.targets:
            raise InputError("a task needs at least one input and one target")
        if known := set(self.targets) & {*self.forcings, *COMPUTED, *STATIC}:
            raise InputError(
                f"a forcing or static field cannot be a target: {listed(sorted(known))}"
            )
        for level in self.levels:
            require_whole("a level in hPa", level, 1, 1100)
        require_whole("history", self.history, 1, 64)
        require_whole("step_hours", self.step_hours, 1, 8784)
        require_choice("predict", self.predict, "increment", "state")

    @property
    def step(self) -> np.timedelta64:
        return np.timedelta64(self.step_hours, "h")

    @property
    def variables(self) -> list[str]:
        return sorted({*self.inputs, *self.targets, *self.forcings})

    def is_increment(self, target: str) -> bool:
        """Whether the network predicts how `target` changes, and not its value."""
        return self.predict == "increment" and target in self.inputs
