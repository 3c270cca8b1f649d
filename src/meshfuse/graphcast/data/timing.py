"""What a file says of when each field holds: its time, its lead, its window and its release."""

import re
from typing import Any

import numpy as np
import xarray as xr

from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.units import respelled

FINAL, PRELIMINARY = 1, 5  # releases; any other is 0
NO_TIME = np.datetime64("NaT", "s")
HOUR = np.timedelta64(3600, "s")

Timed = xr.DataArray | xr.Dataset


def _first(data: Timed, names: tuple[Any, ...], kind: str) -> Any:
    """The first of these names that is a coordinate of dates (kind "M") or of durations ("m")."""
    variables = data.coords.variables
    return next((n for n in names if n in variables and variables[n].dtype.kind == kind), None)


def _dates(data: Timed) -> Any:
    return _first(data, (*conventions.VALID_TIME, "time", *data.dims), "M")


def _is_valid_time(data: Timed) -> bool:
    """Whether its dates are when the fields hold, and not when their forecasts began."""
    dates, start = _dates(data), _first(data, conventions.FORECAST_START, "M")
    has_lead = _first(data, conventions.LEAD_TIME, "m") is not None
    return dates in conventions.VALID_TIME or not has_lead or start not in (None, dates)


def valid_times(data: Timed) -> xr.Variable | None:
    dates, lead = _dates(data), _first(data, conventions.LEAD_TIME, "m")
    if dates is None:
        return None
    times = data.coords.variables[dates]
    if _is_valid_time(data):
        return times
    return times + data.coords.variables[lead]


def leads(array: xr.DataArray, times: xr.Variable) -> xr.Variable:
    """Zero where the file gives no lead, so that such a field counts as an analysis."""
    if lead := _first(array, conventions.LEAD_TIME, "m"):
        return array.coords.variables[lead]
    if base := _first(array, (*conventions.FORECAST_START, "time"), "M"):
        return times - array.coords.variables[base]
    return xr.Variable((), 0 * HOUR)


def releases(array: xr.DataArray) -> xr.Variable:
    stated = xr.Variable((), str(array.attrs.get("GRIB_experimentVersionNumber", "")))
    given = array.coords.variables.get(conventions.RELEASE, stated)
    texts = np.char.lstrip(np.char.strip(given.values.astype(str)), "0")
    codes = [np.isin(texts, [str(code), f"{code}.0"]) * code for code in (FINAL, PRELIMINARY)]
    return xr.Variable(given.dims, sum(codes))


def cell_method(array: xr.DataArray) -> str | None:
    """What CF's `cell_methods` says was done along time, such as "sum"."""
    found = re.search(r"(?:time|step)\w*:\s*(\w+)", str(array.attrs.get("cell_methods", "")))
    return found[1] if found else None


def bounds(
    array: xr.DataArray, dataset: xr.Dataset, times: xr.Variable
) -> tuple[xr.Variable, xr.Variable] | None:
    """The start and the end of each field's window, from CF's bounds of its time or its lead."""
    dates, lead = _dates(array), _first(array, conventions.LEAD_TIME, "m")
    for name in filter(None, (dates if _is_valid_time(array) else None, lead)):
        coordinate = array.coords.variables[name]
        key = coordinate.attrs.get("bounds", coordinate.encoding.get("bounds"))
        ends = dataset.variables.get(key) if isinstance(key, str) else None
        if ends is not None and ends.dtype.kind == coordinate.dtype.kind:
            pair = [dim for dim in ends.dims if dim not in coordinate.dims]
            return times + (ends.min(pair) - coordinate), times + (ends.max(pair) - coordinate)
    return None


def stated_length(array: xr.DataArray, lead: xr.Variable) -> np.timedelta64 | None:
    """The length of the window, where the variable's units or its attributes from GRIB say it."""
    if respelled(str(array.attrs.get("units", ""))) == respelled("mm/6h"):
        return 6 * HOUR
    if steps := re.fullmatch(r"(\d{1,5})-(\d{1,5})", str(array.attrs.get("GRIB_stepRange", ""))):
        first, last = (int(step) * HOUR for step in steps.groups())
        # The attribute is that of the first message, so it says nothing of other leads.
        if ((lead.values == last) | (lead.values == 0 * HOUR)).all():
            return last - first
    return None
