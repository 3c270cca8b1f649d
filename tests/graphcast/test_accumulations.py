"""Precipitation is always the total of six hours, and the sun's energy that of one."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support.graphcast.gribs import RAIN, grib, message

from meshfuse.graphcast import Data, Grid, InputError, Task
from meshfuse.graphcast.forcings import compute_forcings
from meshfuse.graphcast.variables import PRECIPITATION, SOLAR

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TASK = Task(inputs=[PRECIPITATION], targets=[PRECIPITATION])
GRID, HOUR, ZERO = Grid.regular(10), pd.Timedelta(hours=1), pd.Timestamp("2020-01-01")
HOURLY = np.random.default_rng(0).random((24, 19, 36)) * 1e-3  # in metres, from ZERO


def total(first, last):
    return HOURLY[first:last].sum(0)


def rain(first, last, base=0, factor=1):
    """A message for these hours since ZERO, from the forecast that began at the hour `base`."""
    values = 1000 * factor * total(first, last)
    return message(values, ZERO + base * HOUR, last - base, first - base, **RAIN)


def dataset(windows, name="tp", scale=1, **attributes):
    values = np.stack([scale * total(*window) for window in windows])
    times = [ZERO + last * HOUR for _, last in windows]
    variable = ("time", "lat", "lon"), values, attributes
    return xr.Dataset({name: variable}, {"time": times, "lat": GRID.lat, "lon": GRID.lon})


def bounded(windows, *arguments, **attributes):
    data = dataset(windows, *arguments, **attributes)
    data["time"].attrs["bounds"] = "bnds"
    data["time"].encoding["units"] = "minutes since 2000-01-01"
    return data.assign(bnds=(("time", "nv"), [[ZERO + h * HOUR for h in w] for w in windows]))


def assert_totals(data, ends):
    assert data.times().tolist() == [ZERO + end * HOUR for end in ends]
    for end, time in zip(ends, data.times(), strict=True):
        ours = data.frame(time)[PRECIPITATION][0, 0]
        np.testing.assert_allclose(ours, total(end - 6, end), atol=1e-8)


@pytest.mark.parametrize(
    ("windows", "ends"),
    [
        ([(0, 0), (0, 6), (0, 12), (0, 18)], [6, 12, 18]),
        ([(0, 3), (0, 6), (0, 9)], [6, 9]),
        ([(0, 12), (6, 12)], [12]),
        ([(0, 3), (0, 6), (6, 9), (6, 12)], [6, 9, 12]),
        ([(0, 3), (3, 6), (6, 9, 6)], [6, 9]),
        ([(hour, hour + 1, hour // 4 * 4) for hour in range(7)], [6, 7]),
        ([(0, 6), (0, 6), (0, 12)], [6, 12]),
        ([(0, 6), (0, 12, 0, 2), (6, 12, 6)], [6, 12]),
    ],
    ids=["running", "3 h", "two", "buckets", "added", "hourly", "repeated", "the newer run"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_windows_of_grib_are_added_or_differenced(windows, ends, order, tmp_path):
    path = grib(tmp_path / "rain", *(rain(*window) for window in windows[::order]))
    assert_totals(Data(path, TASK, precipitation_window=1), ends)  # the file overrules the option


@pytest.mark.parametrize(
    ("windows", "named"),
    [
        ([(5, 6), (11, 12)], "totals of 1 h that end at 2020-01-01 12:00"),
        ([(12, 12, 12)], "totals of 0 h"),
        ([(0, 12)], "totals of 12 h"),
        ([(0, 6, -6), (0, 12)], "totals of 12 h"),  # two forecasts are never differenced
        ([(0, 6), (0, 12, 0, 0.1)], "falls in the hours before"),
        ([(6, 12), (6, 12, 0, 2)], "two fields of tp in .* differ"),
    ],
)
def test_windows_that_do_not_give_six_hours_are_refused(windows, named, tmp_path):
    path = grib(tmp_path / "rain", *(rain(*window) for window in windows))
    with pytest.raises(InputError, match=named):
        Data(path, TASK).frame(ZERO + 12 * HOUR)


SIXES, THREES = [(0, 6), (6, 12)], [(0, 3), (3, 6)]
STATED = {
    "by its name": (dataset(SIXES, "tp06", GRIB_stepRange="5-6"), [6, 12]),
    "by its units": (dataset(SIXES, scale=1000, units="mm/6h"), [6, 12]),
    "by GRIB's attribute": (dataset(THREES, GRIB_stepRange="3-6"), [6]),
    "by bounds": (bounded(THREES, cell_methods="time: sum"), [6]),
    "a mean rate": (bounded(THREES, "tp", 8000, units="mm/day", cell_methods="time: mean"), [6]),
    "a named rate": (dataset(SIXES, PRECIPITATION, 1000 / 21600, units="kg m-2 s-1"), [6, 12]),
    "by every hour": (dataset([(hour, hour + 1) for hour in range(7)]), [6, 7]),
}


@pytest.mark.parametrize("how", STATED)
def test_a_window_that_netcdf_states(how, tmp_path):
    STATED[how][0].to_netcdf(tmp_path / "rain.nc")
    assert_totals(Data(tmp_path / "rain.nc", TASK), STATED[how][1])


def test_bounds_count_and_not_the_time_in_their_middle():
    data = bounded(SIXES, cell_methods="time: sum")
    data["time"] = ("time", data["time"].values - 3 * HOUR, data["time"].attrs)
    assert_totals(Data(data, TASK), [6, 12])


def test_a_name_that_its_bounds_contradict_is_refused():
    with pytest.raises(InputError, match="bounds say otherwise"):
        Data(bounded(THREES, PRECIPITATION, cell_methods="time: sum"), TASK).times()


def test_an_unstated_window_needs_the_option():
    for silent in (dataset(SIXES), bounded(SIXES, cell_methods="time: mean")):
        with pytest.raises(InputError, match=r"tp in the dataset does not say.*--precipitation-w"):
            Data(silent, TASK).history()
    assert_totals(Data(dataset(SIXES), TASK, precipitation_window="6h"), [6, 12])
    assert_totals(Data(dataset(THREES), TASK, precipitation_window=3), [6])
    running = dataset([(0, 6), (0, 12)])
    with pytest.raises(InputError, match="has no lead"):
        Data(running, TASK, precipitation_window="start").history()
    running = running.assign_coords(time=running["time"] - ZERO.to_numpy()).rename(time="step")
    assert_totals(
        Data(running.assign_coords(time=ZERO), TASK, precipitation_window="start"), [6, 12]
    )


def test_an_unstated_window_is_no_matter_beside_a_stated_one():
    assert_totals(Data([dataset([(5, 6), (11, 12)]), dataset(SIXES, "tp06")], TASK), [6, 12])


def test_a_variable_of_ones_own_keeps_one_window(tmp_path):
    task, path = Task(inputs=["tp"], targets=["tp"]), tmp_path / "rain"
    assert len(Data(grib(path, rain(0, 6), rain(6, 12)), task).times()) == 2
    with pytest.raises(InputError, match="windows of 6, 12 h"):
        Data(grib(path, rain(0, 6), rain(0, 12)), task).times()


def sunshine(first, last):
    times = pd.date_range(ZERO + (first + 1) * HOUR, ZERO + last * HOUR, freq="h").values
    return compute_forcings([SOLAR], times, GRID, torch.device("cpu"))[SOLAR].sum((0, 1)).numpy()


def stored_sun(source):
    task = Task(inputs=[PRECIPITATION, SOLAR], targets=[PRECIPITATION])
    return Data([dataset(SIXES, "tp06"), source], task).frame(ZERO + 6 * HOUR).get(SOLAR)


def test_the_sun_of_grib_is_used_only_if_it_is_of_one_hour(tmp_path):
    def sun(first):
        return message(0.9 * sunshine(first, 6), ZERO, 6, first, paramId=212)

    assert stored_sun(grib(tmp_path / "a", sun(0), sun(3))) is None
    ours = stored_sun(grib(tmp_path / "b", sun(0), sun(5)))
    np.testing.assert_allclose(ours[0, 0], 0.9 * sunshine(5, 6), atol=1)


@pytest.mark.parametrize("name", ["tisr", SOLAR])
@pytest.mark.parametrize(
    ("values", "units", "is_used"),
    [
        (sunshine(5, 6), "J m**-2", True),
        (sunshine(5, 6) / 3600, "W m-2", True),
        (sunshine(3, 6), "J m**-2", False),
        (sunshine(0, 6) / 21600, "W m-2", False),
        (sunshine(6, 7), "", False),
        (sunshine(5, 6), "langleys a fortnight", False),
    ],
    ids=["1 h", "its mean", "3 h", "the mean of 6 h", "the next hour", "unknown units"],
)
def test_a_sun_without_a_window_is_used_only_if_it_is_that_hours(name, values, units, is_used):
    data = dataset([(5, 6)], name, units=units)
    ours = stored_sun(data.copy(data={name: values[None]}))
    assert (ours is not None) == is_used
    if is_used:
        np.testing.assert_allclose(ours[0, 0], sunshine(5, 6), rtol=1e-6)


def test_cdos_sums_of_hours_are_six_hours_if_the_name_or_the_option_says_so():
    def summed(name):
        data = bounded(SIXES, name, cell_methods="time: sum")
        return data.assign(bnds=data["bnds"] + np.array([1, 0], "m8[h]"))

    assert_totals(Data(summed(PRECIPITATION), TASK), [6, 12])
    assert_totals(Data(summed("tp"), TASK, precipitation_window=6), [6, 12])
    with pytest.raises(InputError, match="CDO's sums of six hours, state 6"):
        Data(summed("tp"), TASK).history()


@pytest.mark.parametrize(
    ("units", "hours"),
    [("mm/3h", 3), ("mm 6h-1", 6), ("mm/(6hr)", 6), ("kg m-2 / 2 hours", 2), ("mm (3h)^-1", 3)],
)
def test_units_that_name_a_period_give_the_window(units, hours):
    windows = [(first, first + hours) for first in range(0, 6, hours)]
    assert_totals(Data(dataset(windows, scale=1000, units=units), TASK), [6])


def test_a_running_total_is_noticed_through_coarse_packing():
    data = dataset([(0, last) for last in range(1, 7)])
    data["tp"][:, :9] = data["tp"].values[0, :9]  # where it has stopped raining
    step = data["tp"].max(["lat", "lon"]) / 2**10
    with pytest.raises(InputError, match="running total"):
        Data(data.assign(tp=(data["tp"] / step).round() * step), TASK).frame(ZERO + 6 * HOUR)
