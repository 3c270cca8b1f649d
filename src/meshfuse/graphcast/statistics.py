"""The statistics that a model normalises by, in DeepMind's three netCDF files."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

from meshfuse.files import PathLike, drafted
from meshfuse.graphcast.data.opening import open_datasets
from meshfuse.graphcast.errors import InputError, InputWarning, listed
from meshfuse.graphcast.geometry.grid import Singles

KINDS = ("mean", "stddev", "diffs_stddev")


def _file_name(kind: str) -> str:
    return f"{kind}_by_level.nc"


@dataclass(frozen=True)
class Statistics:
    """For each variable a scalar or a vector over `level`. Diffs are changes over one step."""

    mean: xr.Dataset
    stddev: xr.Dataset
    diffs_stddev: xr.Dataset

    @staticmethod
    def load(folder: PathLike) -> "Statistics":
        datasets = []
        for kind in KINDS:
            with open_datasets(Path(folder, _file_name(kind)))[0] as dataset:
                datasets.append(dataset.load())
        return Statistics(*datasets)

    def save(self, folder: PathLike) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for kind in KINDS:
            with drafted(Path(folder, _file_name(kind))) as draft:
                getattr(self, kind).to_netcdf(draft)

    def select(self, kind: str, name: str, levels: Sequence[int] | None) -> Singles:
        """[levels], or [1] for a variable without; neutral, with a warning, if it is not there."""
        dataset, where = getattr(self, kind), _file_name(kind)
        count = 1 if levels is None else len(levels)
        if name not in dataset:
            warnings.warn(f"{where} lacks {name}, so that is not applied to it", InputWarning, 2)
            return np.full(count, kind != "mean", np.float32)
        array = dataset[name]
        if array.dims == ("level",) and levels is not None:
            present = array["level"].values.tolist()
            if missing := [level for level in levels if level not in present]:
                raise InputError(f"{where} lacks {name} at {listed(missing)} hPa")
            array = array.isel(level=[present.index(level) for level in levels])
        elif array.dims:
            expected = "a scalar" if levels is None else "a scalar or a vector over 'level'"
            raise InputError(f"{name} in {where} must be {expected}, not over {listed(array.dims)}")
        values = np.broadcast_to(array.values, count).astype(np.float32)
        if not np.isfinite(values).all() or (kind != "mean" and not (values > 0).all()):
            need = "finite" if kind == "mean" else "positive and finite"
            raise InputError(f"{name} in {where} must be {need}, got {listed(values.tolist())}")
        return values
