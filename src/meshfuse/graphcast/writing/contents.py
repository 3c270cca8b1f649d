"""What the file of a forecast holds, and whether an existing file is of the same forecast."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from meshfuse import __version__
from meshfuse.graphcast.config import Task
from meshfuse.graphcast.data.batches import SOURCE, START, is_our_output
from meshfuse.graphcast.data.opening import is_zarr, open_datasets
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.writing import attributes
from meshfuse.graphcast.writing.layouts import CDO_LEAD, Axes, Members, arrange


@dataclass(frozen=True)
class Contents:
    task: Task  # with only the targets and the levels that are written
    domain: Domain
    starts: Sequence[pd.Timestamp]  # of each entry
    members: Members
    steps: range  # those that are written, counted from one
    weights: str  # their checksum
    layout: str
    descriptions: Mapping[str, Mapping[str, str]]  # each target's names and units

    @cached_property
    def axes(self) -> Axes:
        return arrange(
            self.layout, self.starts, self.members, np.array(self.steps) * self.task.step
        )

    def sizes(self, name: str) -> dict[str, int]:
        levels = {"level": len(self.task.levels)} if name in self.domain.upper_air else {}
        grid = dict(zip(self.axes.horizontal, self.domain.grid.shape, strict=True))
        return self.axes.sizes | levels | grid

    @property
    def bytes(self) -> int:
        return sum(4 * math.prod(self.sizes(name).values()) for name in self.task.targets)

    def attributes_of(self, name: str) -> dict[str, str]:
        """With CF's list of the coordinates that are no axes."""
        others = " ".join(sorted(self.axes.coordinates.keys() - {*self.axes.sizes, CDO_LEAD}))
        return {**self.descriptions[name], **({"coordinates": others} if others else {})}

    def coordinates(self) -> xr.Dataset:
        """The file without its fields."""
        grid, (lat, lon), unfilled = self.domain.grid, self.axes.horizontal, {"_FillValue": None}
        variables = self.axes.coordinates | {
            lat: xr.Variable(lat, grid.lat, attributes.LATITUDE, unfilled),
            lon: xr.Variable(lon, grid.lon, attributes.LONGITUDE, unfilled),
        }
        if self.domain.upper_air.intersection(self.task.targets):
            levels = np.array(self.task.levels, np.int32)
            variables["level"] = xr.Variable("level", levels, attributes.LEVEL)
        starts = self.starts if len(set(self.starts)) > 1 else self.starts[:1]
        facts = {
            "Conventions": "CF-1.9",
            "source": f"{SOURCE} {__version__}",
            START: " ".join(start.isoformat() for start in starts),
            "weights_checksum": self.weights,
        }
        if CDO_LEAD in variables:  # xarray finds it here too, and CDO warns of it in a field's list
            facts["coordinates"] = CDO_LEAD
        return xr.Dataset(variables, attrs=facts)

    def objection(self, path: Path) -> str | None:
        """Why `path` is no earlier forecast of this problem. Its steps and input may differ."""
        try:
            earlier, *_ = open_datasets(path)
        except InputError:
            return "it is no forecast"
        with earlier:
            if not is_our_output(earlier):
                return "it is no forecast of meshfuse"
            starts = str(earlier.attrs.get(START)).split()
            if set(starts) != {start.isoformat() for start in self.starts}:
                return f"it is a forecast from another start, {listed(dict.fromkeys(starts), 3)}"
            if earlier.attrs.get("weights_checksum", self.weights) != self.weights:
                return "it is another model's forecast"
            if set(earlier.data_vars) != set(self.task.targets) or _has_groups(path):
                return "it holds other data than this forecast would"
            if any(earlier[name].dims != tuple(self.sizes(name)) for name in self.task.targets):
                return "it has another layout"
            if tuple(map(earlier.sizes.get, self.axes.horizontal)) != self.domain.grid.shape:
                return "it is a forecast on another grid"
            ours = self.coordinates()
            if _labels(earlier, "level") != _labels(ours, "level"):
                return "it is a forecast on other levels"
            is_same = all(
                _labels(earlier, n) == _labels(ours, n) for n in ("member", "realization")
            )
            is_same |= "weights_checksum" not in earlier.attrs  # 0.1.0 did not number its members
            if not is_same or earlier.sizes.get("batch") != self.axes.sizes.get("batch"):
                return "it is a forecast of other members"
        return None

    def is_in_first_release(self, path: Path) -> bool:
        """Whether `path` is this problem's forecast, from before outputs named their weights."""
        if not path.exists() or self.objection(path):
            return False
        with open_datasets(path)[0] as earlier:
            return "weights_checksum" not in earlier.attrs


def _labels(dataset: xr.Dataset, name: str) -> set[object]:
    return set(dataset[name].values.tolist()) if name in dataset.variables else set()


def _has_groups(path: Path) -> bool:
    """xarray opens only the root of a file or a store."""
    if path.is_dir():
        return any(is_zarr(part) for part in path.iterdir())
    import netCDF4

    with netCDF4.Dataset(path) as file:
        return bool(file.groups)
