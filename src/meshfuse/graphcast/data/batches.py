"""Files that hold many forecasts along one axis, as our own outputs do."""

import numpy as np
import pandas as pd
import xarray as xr

SOURCE = "GraphCast, run by meshfuse"  # how the attribute `source` of our outputs begins
START = "forecast_reference_time"


def is_our_output(dataset: xr.Dataset) -> bool:
    return str(dataset.attrs.get("source")).startswith(SOURCE)


def with_stated_start(dataset: xr.Dataset) -> xr.Dataset:
    """The outputs of 0.1.0 have only leads as coordinates, and their start as an attribute."""
    has_dates = any(variable.dtype.kind == "M" for variable in dataset.variables.values())
    has_leads = "time" in dataset.coords and dataset["time"].dtype.kind == "m"
    if has_dates or not (has_leads and is_our_output(dataset) and START in dataset.attrs):
        return dataset
    start = pd.Timestamp(dataset.attrs[START]).as_unit("ns").to_datetime64()
    return dataset.assign_coords({START: start, "valid_time": start + dataset["time"].variable})


def split_by_member(dataset: xr.Dataset) -> list[xr.Dataset]:
    """One dataset for each member, where an axis runs over both the starts and the members.

    Otherwise each entry of a `batch` would count as a member, and a month of starts as an ensemble.
    """
    members = dataset.coords.variables.get("member")
    if not is_our_output(dataset) or members is None or members.ndim != 1:
        return [dataset]
    numbers, axis = pd.unique(members.values), members.dims[0]
    if axis == "batch" and len(numbers) == members.size:
        return [dataset]
    rest = dataset.drop_vars("member")
    if axis == "batch":
        rest, axis = rest.rename_dims(batch="start"), "start"
    if len(numbers) == 1:
        return [rest]
    return [
        rest.isel({axis: np.flatnonzero(members.values == number)}).assign_coords(number=number)
        for number in numbers
    ]
