"""The ways in which a file can arrange forecasts along its axes.

An *entry* is one forecast: a start and a member. Each layout has its own axes for the entries and
their lead times. The level, the latitude and the longitude always follow those.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from meshfuse.graphcast.data.batches import START
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.writing import attributes

Members = Sequence[Hashable | None]  # of each entry; None if the input is no ensemble
CDO_LEAD = "leadtime"


class Axes(NamedTuple):
    sizes: dict[str, int]
    coordinates: dict[str, xr.Variable]
    place: Callable[[int, int], tuple[int, ...]]  # along `sizes`, of an entry and one of its leads
    horizontal: tuple[str, str] = ("lat", "lon")


def _dates(dims: Any, values: NDArray[Any], names: dict[str, str]) -> xr.Variable:
    """In float64, which CDO reads, and which holds any date's seconds exactly."""
    encoding = {"units": "seconds since 1970-01-01", "dtype": "float64", "_FillValue": None}
    return xr.Variable(dims, values, names, encoding | {"calendar": "proleptic_gregorian"})


def _leads(dim: str, values: NDArray[Any], dtype: str = "int64") -> xr.Variable:
    return xr.Variable(dim, values, attributes.LEAD, {"units": "hours", "dtype": dtype})


def _numbers(dim: str, members: Members) -> xr.Variable:
    return xr.Variable(dim, [0 if m is None else m for m in members], attributes.MEMBER)


def _graphcast(starts: NDArray[Any], members: Members, leads: NDArray[Any]) -> Axes:
    """DeepMind's: a batch of entries, and `time` for the lead."""
    coordinates = {
        "time": _leads("time", leads),
        START: _dates("batch", starts, attributes.START),
        "valid_time": _dates(("batch", "time"), starts[:, None] + leads, attributes.VALID_TIME),
    }
    if list(members) != [None]:
        coordinates["member"] = _numbers("batch", members)
    sizes = {"batch": len(starts), "time": len(leads)}
    return Axes(sizes, coordinates, lambda entry, lead: (entry, lead))


def _cf(starts: NDArray[Any], members: Members, leads: NDArray[Any]) -> Axes:
    """One axis of valid times, on which the entries follow each other: CDO reads no fifth axis.

    The start is the time less `leadtime`, which CDO carries along. It would warn of more dates.
    """
    each_start, each_lead = starts.repeat(len(leads)), np.tile(leads, len(starts))
    coordinates = {
        "time": _dates("time", each_start + each_lead, attributes.VALID_TIME | {"axis": "T"}),
        CDO_LEAD: _leads("time", each_lead, "int32"),
    }
    if set(members) != {None}:
        coordinates["member"] = _numbers("time", [m for m in members for _ in leads])
    sizes = {"time": len(each_start)}
    return Axes(sizes, coordinates, lambda entry, lead: (entry * len(leads) + lead,))


def _weatherbench(starts: NDArray[Any], members: Members, leads: NDArray[Any]) -> Axes:
    """WeatherBench 2's: `time` for the start, in order since its code takes slices of it."""
    times, time_of = np.unique(starts, return_inverse=True)
    numbers = list(dict.fromkeys(members))
    dims = ("time", "prediction_timedelta")
    sizes = dict(zip(dims, (len(times), len(leads)), strict=True))
    coordinates = {
        "time": _dates("time", times, attributes.START),
        "prediction_timedelta": _leads("prediction_timedelta", leads),
        "valid_time": _dates(dims, times[:, None] + leads, attributes.VALID_TIME),
    }
    horizontal = ("latitude", "longitude")
    if len(times) == len(starts):
        return Axes(sizes, coordinates, lambda entry, lead: (time_of[entry], lead), horizontal)
    pairs = set(zip(time_of, members, strict=True))
    if not len(pairs) == len(starts) == len(times) * len(numbers):
        raise InputError(
            "the layout weatherbench needs each member once at each start, and the input's members "
            "begin at different times or share a number; give --start, or choose another --layout"
        )
    return Axes(
        {"realization": len(numbers), **sizes},
        coordinates | {"realization": _numbers("realization", numbers)},
        lambda entry, lead: (numbers.index(members[entry]), time_of[entry], lead),
        horizontal,
    )


LAYOUTS = {"graphcast": _graphcast, "cf": _cf, "weatherbench": _weatherbench}


def arrange(
    layout: str, starts: Sequence[pd.Timestamp], members: Members, leads: NDArray[Any]
) -> Axes:
    dates = pd.DatetimeIndex(starts).as_unit("ns").to_numpy()
    return LAYOUTS[layout](dates, members, leads.astype("timedelta64[ns]"))
