"""The statistics that a model normalises by, in DeepMind's three netCDF files."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

from meshfuse.arrays import Singles
from meshfuse.files import PathLike, drafted
from meshfuse.graphcast.data.opening import open_datasets
from meshfuse.graphcast.errors import InputError, as_os_error, listed

KINDS = ("mean", "stddev", "diffs_stddev")


def _file_name(kind: str) -> str:
    return f"{kind}_by_level.nc"


def stored_files(folder: PathLike) -> dict[str, Path]:
    return {kind: Path(folder, _file_name(kind)) for kind in KINDS}


def read_statistic(path: Path) -> xr.Dataset:
    with open_datasets(path)[0] as dataset:
        return dataset.load()


@dataclass(frozen=True)
class Statistics:
    """For each variable a scalar or a vector over `level`. Diffs are changes over one step."""

    mean: xr.Dataset
    stddev: xr.Dataset
    diffs_stddev: xr.Dataset

    @staticmethod
    def load(folder: PathLike) -> "Statistics":
        return Statistics(*map(read_statistic, stored_files(folder).values()))

    def save(self, folder: PathLike) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for kind, path in stored_files(folder).items():
            with drafted(path) as draft, as_os_error(path):
                getattr(self, kind).to_netcdf(draft)

    def fingerprint(self) -> str:
        content = [getattr(self, kind).to_dict(data="list") for kind in KINDS]
        values = [{name: v["data"] for name, v in part["data_vars"].items()} for part in content]
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]

    def select(self, kind: str, name: str, levels: Sequence[int] | None) -> Singles:
        """[levels], or [1] for a variable without."""
        dataset, where = getattr(self, kind), _file_name(kind)
        count = 1 if levels is None else len(levels)
        if name not in dataset:
            raise InputError(
                f"{where} lacks {name}; give the statistics that the model was trained with. If it "
                f"was trained without this one, add it with the value {int(kind != 'mean')}"
            )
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
