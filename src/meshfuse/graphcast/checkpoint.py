"""DeepMind's `.npz` checkpoints.

Settings that their format lacks go under `meshfuse:`, a key that their loader skips. Where such a
setting changes what the weights mean, the weights go there too, so that their loader refuses the
file and does not run another model on it.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from meshfuse.archives import Arrays, write_archive
from meshfuse.files import PathLike
from meshfuse.graphcast.archives import prefixed, read_archive, section
from meshfuse.graphcast.config import Architecture, Task, require_whole
from meshfuse.graphcast.errors import InputError

FORMAT_VERSION = 1  # of the keys under `meshfuse:`

_ARCHITECTURE = {
    "mesh_level": ("model_config:mesh_size", int),
    "width": ("model_config:latent_size", int),
    "depth": ("model_config:gnn_msg_steps", int),
    "hidden_layers": ("model_config:hidden_layers", int),
    "radius": ("model_config:radius_query_fraction_edge_length", float),
}
_SCALE = "model_config:mesh2grid_edge_normalization_factor"
_MASKED = "meshfuse:masked"
_LISTS = {
    "inputs": ("task_config:input_variables", str),
    "targets": ("task_config:target_variables", str),
    "forcings": ("task_config:forcing_variables", str),
    "levels": ("task_config:pressure_levels", int),
}
_REQUIRED = object()


def _scalar(arrays: Arrays, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    if key not in arrays:
        if default is _REQUIRED:
            raise InputError(f"it lacks {key}")
        return default
    value = arrays[key].item() if arrays[key].ndim == 0 else arrays[key]
    is_number = kind in (int, float) and isinstance(value, int | float)
    if not (isinstance(value, kind) or (is_number and float(value).is_integer())):
        raise InputError(f"{key} must be one {kind.__name__}, got {value!r:.40}")
    return kind(value)


def _frames_in(duration: str, step_hours: int) -> int:
    try:
        return math.ceil(pd.Timedelta(duration.replace("H", "h")) / pd.Timedelta(hours=step_hours))
    except ValueError as error:
        raise InputError(f"input_duration {duration!r} is no length of time") from error


def _read_task(arrays: Arrays) -> Task:
    lists: dict[str, Any] = {
        name: [_scalar(arrays, f"{key}:{at}", kind) for at in range(len(section(arrays, key)))]
        for name, (key, kind) in _LISTS.items()
    }
    hours = _scalar(arrays, "meshfuse:step_hours", int, Task.step_hours)
    require_whole("step_hours", hours, 1, 8784)
    history = _frames_in(_scalar(arrays, "task_config:input_duration", str), hours)
    predict = _scalar(arrays, "meshfuse:predict", str, Task.predict)
    return Task(**lists, history=history, step_hours=hours, predict=predict)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    architecture: Architecture = field(default_factory=Architecture)
    task: Task = field(default_factory=Task)
    weights: Mapping[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    resolution: float = 0.0  # in degrees, of the grid that it was trained on; 0 for any
    description: str = ""
    license: str = ""
    masked: tuple[str, ...] = ()  # the variables that had a fixed mask in training

    @staticmethod
    def load(path: PathLike) -> "Checkpoint":
        arrays = read_archive(path)
        try:
            return Checkpoint.from_arrays(arrays)
        except InputError as error:
            raise InputError(f"{str(path)!r} is no usable GraphCast checkpoint: {error}") from None

    @staticmethod
    def from_arrays(arrays: Arrays) -> "Checkpoint":
        if (version := _scalar(arrays, "meshfuse:version", int, 1)) > FORMAT_VERSION:
            raise InputError(f"its format, version {version}, needs a newer meshfuse")
        architecture = Architecture(
            **{name: _scalar(arrays, *stored) for name, stored in _ARCHITECTURE.items()},
            mesh2grid_scale=_scalar(arrays, _SCALE, float, None),
            multimesh=_scalar(arrays, "meshfuse:multimesh", bool, Architecture.multimesh),
            norm=_scalar(arrays, "meshfuse:norm", str, Architecture.norm),
        )
        if not (weights := section(arrays, "params") or section(arrays, "meshfuse:params")):
            raise InputError("it holds no weights")
        resolution = _scalar(arrays, "model_config:resolution", float, 0.0)
        description, license = (_scalar(arrays, key, str, "") for key in ("description", "license"))
        count = len(section(arrays, _MASKED))
        masked = tuple(_scalar(arrays, f"{_MASKED}:{at}", str) for at in range(count))
        task = _read_task(arrays)
        return Checkpoint(architecture, task, weights, resolution, description, license, masked)

    def checksum(self) -> str:
        """Of the weights."""
        weights = b"".join(self.weights[name].tobytes() for name in sorted(self.weights))
        return hashlib.sha256(weights).hexdigest()[:16]

    def to_arrays(self) -> dict[str, Any]:
        model, task = self.architecture, self.task
        arrays = {key: kind(getattr(model, name)) for name, (key, kind) in _ARCHITECTURE.items()}
        if model.mesh2grid_scale is not None:
            arrays[_SCALE] = float(model.mesh2grid_scale)
        arrays["model_config:resolution"] = float(self.resolution)
        for name, (key, kind) in _LISTS.items():
            arrays |= {f"{key}:{at}": kind(value) for at, value in enumerate(getattr(task, name))}
        arrays["task_config:input_duration"] = f"{task.history * task.step_hours}h"
        arrays |= {"description": self.description, "license": self.license}
        arrays |= {f"{_MASKED}:{at}": name for at, name in enumerate(self.masked)}
        variant = {"multimesh": model.multimesh, "norm": model.norm, "predict": task.predict}
        is_theirs = variant == {"multimesh": True, "norm": "layer", "predict": "increment"}
        if not is_theirs or task.step_hours != Task.step_hours:
            extension = {"version": FORMAT_VERSION, "step_hours": task.step_hours, **variant}
            arrays |= prefixed("meshfuse", extension)
        return arrays | prefixed("params" if is_theirs else "meshfuse:params", self.weights)

    def save(self, path: PathLike) -> None:
        if not self.weights:
            raise InputError("this checkpoint has no weights; take one from GraphCast.checkpoint()")
        write_archive(path, self.to_arrays())
