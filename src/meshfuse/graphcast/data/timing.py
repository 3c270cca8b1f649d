"""What a file says of when each field holds: its time, its lead, its window and its release."""

import itertools
import re
from typing import Any

import numpy as np
import xarray as xr

from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.units import conversion, split_period
from meshfuse.graphcast.errors import InputError

FINAL, PRELIMINARY = 1, 5  # releases; any other is 0
NO_TIME = np.datetime64("NaT", "ns")  # older xarray warns of any other unit
HOUR = np.timedelta64(3600, "s")

Timed = xr.DataArray | xr.Dataset


def _first(data: Timed, names: tuple[Any, ...], kind: str) -> Any:
    """The first coordinate of dates (kind "M") or of durations ("m") that has one of these names,
    or else one of these standard names.
    """
    fitting = {n: v for n, v in data.coords.variables.items() if v.dtype.kind == kind}
    by_name = (name for name in names if name in fitting)
    by_meaning = (name for name, variable in fitting.items() if _standard_name(variable) in names)
    return next(itertools.chain(by_name, by_meaning), None)


def _standard_name(variable: xr.Variable) -> str:
    return str(variable.attrs.get("standard_name", ""))


def _dates(data: Timed) -> Any:
    return _first(data, (*conventions.VALID_TIME, "time", *data.dims), "M")


def _lead(data: Timed) -> Any:
    """Any axis of durations is one, except for DeepMind's `time`, which counts the frames."""
    axes = (dim for dim in data.dims if dim != "time")
    lead = _first(data, (*conventions.LEAD_TIME, *axes), "m")
    return None if lead == "time" else lead


def _is_valid_time(data: Timed) -> bool:
    """Whether its dates are when the fields hold, and not when their forecasts began."""
    dates, lead, start = _dates(data), _lead(data), _first(data, conventions.FORECAST_START, "M")
    if dates in conventions.VALID_TIME or lead is None or start not in (None, dates):
        return True
    if dates is None or start == dates:
        return False
    times, steps = data.coords.variables[dates], data.coords.variables[lead]
    if not set(steps.dims) <= set(times.dims):
        return False
    # Dates that advance with the lead are those of one forecast's fields.
    is_one_forecast = np.unique(steps).size > 1 and np.unique(times - steps).size == 1
    return _standard_name(times) == "time" or is_one_forecast


def with_time_coordinates(data: xr.Dataset, source: str) -> xr.Dataset:
    """`data` with its dates and leads as coordinates, and with leads as durations.

    xarray leaves a lead as numbers unless its units have one of a few spellings, and as a plain
    variable unless the fields name it. Either way the start would be taken for the valid time.
    """
    leads = [
        name
        for name, variable in data.variables.items()
        if {name, _standard_name(variable)} & set(conventions.LEAD_TIME)
        and set(variable.dims).isdisjoint(conventions.LATITUDE)  # a field may have such a name
    ]
    data = data.set_coords([*leads, *(n for n in conventions.DATES if n in data.variables)])
    for name in leads:
        if (lead := data.variables[name]).dtype.kind not in "fiu":
            continue
        attributes = dict(lead.attrs)
        if found := conversion(str(attributes.pop("units", "")), "s"):
            seconds = np.round(lead.values.astype(np.float64) * found.scale).astype("m8[s]")
            data = data.assign_coords({name: (lead.dims, seconds.astype("m8[ns]"), attributes)})
        elif lead.values.any() and _lead(data) is None and _may_be_starts(data):
            raise InputError(
                f"the lead {name!r} in {source} has no units of time, so it is unknown when the "
                "fields hold; give it `units`, such as hours, or drop it if the dates include it"
            )
    return data


def _may_be_starts(data: xr.Dataset) -> bool:
    dates = _dates(data)
    if dates is None or dates in conventions.VALID_TIME:
        return False
    start = _first(data, conventions.FORECAST_START, "M")
    return start in (None, dates) and _standard_name(data.variables[dates]) != "time"


def valid_times(data: Timed) -> xr.Variable | None:
    dates, lead = _dates(data), _lead(data)
    if dates is None:
        return None
    times = data.coords.variables[dates]
    if _is_valid_time(data):
        return times
    return times + data.coords.variables[lead]


def leads(array: xr.DataArray, times: xr.Variable) -> xr.Variable:
    """Zero where the file gives no lead, so that such a field counts as an analysis."""
    if lead := _lead(array):
        return array.coords.variables[lead]
    if base := _first(array, conventions.FORECAST_START, "M") or _first(array, ("time",), "M"):
        return times - array.coords.variables[base]
    return xr.Variable((), np.timedelta64(0, "ns"))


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
    dates, lead = _dates(array), _lead(array)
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
    if period := split_period(str(array.attrs.get("units", ""))):
        return period[1] * HOUR
    if steps := re.fullmatch(r"(\d{1,5})-(\d{1,5})", str(array.attrs.get("GRIB_stepRange", ""))):
        first, last = (int(step) * HOUR for step in steps.groups())
        # The attribute is that of the first message, so it says nothing of other leads.
        if ((lead.values == last) | (lead.values == 0 * HOUR)).all():
            return last - first
    return None
