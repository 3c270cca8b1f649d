"""What a forecast's file holds, and the programs that open it."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from cf_units import Unit
from support.graphcast.series import refusal
from support.graphcast.variants import variant_input
from support.graphcast.weather import (
    PREDICTIONS,
    TOLERANCE,
    command,
    deviation,
    forecast,
    forecast_arguments,
)

from meshfuse.graphcast import GraphCast
from meshfuse.graphcast.transfer import Transfer

STARTS = ("--start", "2022-01-01T12", "--start", "2022-01-01T06")  # the second is the golden one
VALID = pd.date_range("2022-01-01T12", periods=3, freq="6h")


def test_only_what_is_written_leaves_the_device(monkeypatch, tmp_path):
    copied, download = [], Transfer.download

    def watched(transfer, frame):
        copied.append({name: values.shape[1] for name, values in frame.items()})
        return download(transfer, frame)

    monkeypatch.setattr(Transfer, "download", watched)
    chosen = "--variable", "temperature", "--variable", "msl", "--level", 850, "--level", 250
    result = command(*forecast_arguments(tmp_path / "out.nc", *chosen, "--write-every", 2))
    assert "ends at step 2" in result.output
    assert copied == [{"mean_sea_level_pressure": 1, "temperature": 2}]
    expected = PREDICTIONS[list(copied[0])].isel(time=[1]).sel(level=[250, 850])
    ours = xr.load_dataset(tmp_path / "out.nc", decode_timedelta=True)
    assert deviation(ours, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (["--variable", "snow"], "does not predict snow; choose --variable from 10m_u"),
        (["--level", 700], "choose --level from 250, 500, 850"),
        (["--variable", "t2m", "--level", 500], "--level has no effect"),
        (["--write-every", 4], "from 1 to 3"),
        (["--layout", "grib"], "--layout"),
    ],
)
def test_a_bad_choice_is_refused_before_any_computing(extra, named, monkeypatch, tmp_path):
    monkeypatch.setattr(GraphCast, "forward", None)
    assert named in refusal(*forecast_arguments(tmp_path / "out.nc", *extra))


def golden_entry(layout, ours):
    """Its valid times, and its fields on DeepMind's axes."""
    if layout == "graphcast":
        return ours["valid_time"][1], ours.isel(batch=[1])
    if layout == "cf":
        assert ours["temperature"].dims == ("time", "level", "lat", "lon")
        one = ours.isel(time=slice(3, None))
        return one["time"], one.assign_coords(time=one["leadtime"].values).expand_dims("batch")
    axes = ("time", "prediction_timedelta", "level", "latitude", "longitude")
    assert ours["temperature"].dims == axes
    one = ours.isel(time=0, drop=True)  # since the starts are sorted
    names = {"prediction_timedelta": "time", "latitude": "lat", "longitude": "lon"}
    return one["valid_time"], one.rename(names).expand_dims("batch")


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
@pytest.mark.parametrize("layout", ["graphcast", "cf", "weatherbench"])
def test_each_layout_has_the_golden_forecast_with_names_units_and_dates(layout, name, tmp_path):
    ours = forecast(tmp_path / name, *STARTS, "--layout", layout)
    times, fields = golden_entry(layout, ours)
    assert (times.values == VALID).all()
    assert deviation(fields) < TOLERANCE
    assert all(v.attrs.keys() >= {"standard_name", "long_name", "units"} for v in ours.values())
    assert Unit(ours["geopotential"].units) == Unit("J/kg")
    assert ours["level"].standard_name == "air_pressure"


def test_a_file_of_other_levels_or_another_layout_is_not_replaced(tmp_path):
    def arguments(*extra):
        return forecast_arguments(tmp_path / "out.nc", "--variable", "t", *extra, steps=1)

    assert [command(*arguments("--layout", "cf")).exit_code for _ in range(2)] == [0, 0]
    assert "another layout" in refusal(*arguments())
    assert "other levels" in refusal(*arguments("--layout", "cf", "--level", 500))


def test_weatherbench_refuses_members_that_fill_no_table(golden, tmp_path):
    three = variant_input("operational", golden).isel(batch=[0, 1, 1])
    three.to_netcdf(tmp_path / "in.nc")
    given = {"inputs": [tmp_path / "in.nc"]}
    arguments = forecast_arguments(tmp_path / "out.nc", "--layout", "weatherbench", **given)
    assert "each member once at each start" in refusal(*arguments)


@pytest.mark.skipif(not shutil.which("cdo"), reason="CDO is not installed; Debian's package is cdo")
def test_cdo_reads_the_cf_layout_without_a_warning(tmp_path):
    def cdo(*arguments):
        result = subprocess.run(["cdo", "-s", *arguments], capture_output=True, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, b"")
        return result.stdout.decode().split()

    ours = forecast(tmp_path / "out.nc", *STARTS, "--layout", "cf")
    assert cdo("showname", "out.nc") == sorted(PREDICTIONS)
    assert {"lonlat", "circular", "pressure"} <= set(cdo("sinfon", "out.nc"))
    cdo("splitsel,3", "out.nc", "start")
    second = max(tmp_path.glob("start*")).name
    assert cdo("showtimestamp", second) == [time.isoformat() for time in VALID]
    peaks = cdo("outputf,%.9g", "-fldmax", "-sellevel,500", "-selname,temperature", second)
    expected = ours["temperature"].sel(level=500)[3:].max(["lat", "lon"])
    np.testing.assert_array_equal(np.float32(peaks), expected)
