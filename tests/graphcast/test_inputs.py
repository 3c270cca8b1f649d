"""Data as it is delivered: archives, folders, patterns, remote stores, cycles and our output."""

import tempfile
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from support.graphcast.gribs import grib, message
from support.graphcast.runs import FROM_SCRATCH, train
from support.graphcast.series import refusal, series, served
from support.graphcast.weather import (
    PREDICTIONS,
    TASK,
    TOLERANCE,
    deviation,
    forecast,
    forecast_arguments,
)

from meshfuse.graphcast import Data, InputError, Task

WEATHER = series(3)
SURFACE = Task(inputs=["2m_temperature"], targets=["2m_temperature"])


def assert_holds_the_weather(source):
    data = Data(source, TASK)
    ours, expected = (each.frame("2022-01-01T06") for each in (data, Data(WEATHER, TASK)))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    return data


@pytest.fixture
def folder(tmp_path):
    """As the Climate Data Store splits a request, beside files that are no data."""
    (folder := tmp_path / "era5").joinpath("more").mkdir(parents=True)
    WEATHER.drop_vars("total_precipitation_6hr").to_netcdf(folder / "stepType-instant.nc")
    WEATHER[["total_precipitation_6hr"]].to_netcdf(folder / "more/stepType-accum")
    (folder / "README.txt").write_text("Converted from GRIB files.")
    (folder / ".hidden.nc").write_text("half a download")
    (folder / "more/up").symlink_to(folder)
    return folder


def test_a_folder_and_a_pattern(folder):
    assert len(assert_holds_the_weather(folder).sources) == 2
    assert len(assert_holds_the_weather([f"{folder}/*.nc", f"{folder}/m*/step*"]).sources) == 2
    with pytest.raises(InputError, match=r"there is no file .*\*\.grib"):
        Data(f"{folder}/*.grib", TASK)
    (folder / "empty").mkdir()
    with pytest.raises(InputError, match="holds no netCDF, Zarr or GRIB"):
        Data(folder / "empty", TASK)
    (folder / "failed.nc").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=r"failed\.nc': it is not netCDF"):
        Data(folder, TASK)


def test_no_output_is_written_over_a_match_or_into_a_folder(folder):
    target = folder / "stepType-instant.nc"
    arguments = forecast_arguments(target, "--overwrite", inputs=[f"{folder}/*.nc"])
    assert "it is the input" in refusal(*arguments)
    assert "lies in the input" in refusal(*forecast_arguments(folder / "out.nc", inputs=[folder]))


def test_a_store_that_is_named_by_a_local_url_is_not_replaced(tmp_path):
    WEATHER.to_zarr(store := tmp_path / "era5.zarr", zarr_format=2)
    arguments = forecast_arguments(store, "--overwrite", inputs=[store.as_uri()])
    assert "it is the input" in refusal(*arguments)


def test_a_zip_under_any_name_is_unpacked_until_it_is_closed(folder, monkeypatch, tmp_path):
    with zipfile.ZipFile(tmp_path / "download.nc", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("stepType-instant.nc", "more/stepType-accum", "README.txt"):
            archive.write(folder / name, name)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    data = assert_holds_the_weather(tmp_path / "download.nc")
    assert "download.nc/stepType-instant.nc" in data.origin("temperature", None, 0)
    data.close()
    assert not any(scratch.iterdir())
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(InputError, match="set TMPDIR to a larger disk"):
        Data(tmp_path / "download.nc", TASK)


def test_a_remote_store_is_read_and_trained_on(tmp_path):
    WEATHER.to_zarr(tmp_path / "era5.zarr", zarr_format=2)
    with served(tmp_path) as url:
        assert_holds_the_weather(f"{url}/era5.zarr")
        log = train(tmp_path, FROM_SCRATCH, {"data.files": f"{url}/era5.zarr"}, steps=1)
    assert np.isfinite(log[0]["loss"])


def test_a_failing_server_is_named_without_the_password(tmp_path):
    WEATHER[["2m_temperature"]].to_zarr(tmp_path / "era5.zarr", zarr_format=2)
    with served(tmp_path, lambda path: "2m_temperature/0" in path) as url:
        with pytest.raises(InputError, match="no Zarr store answers there"):
            Data(f"{url}/absent.zarr", SURFACE)
        data = Data(f"{url.replace('//', '//me:secret@')}/era5.zarr", SURFACE)
        with pytest.raises(InputError, match=f"in '{url}/era5.zarr': 503") as caught:
            data.frame("2022-01-01")
    assert "secret" not in str(caught.value)


def test_one_grib_file_of_several_cycles_gives_each_time_its_shortest_lead(tmp_path):
    cycles = pd.date_range("2022-01-01", periods=3, freq="12h")
    messages = [
        message(np.full((19, 36), 200.0 + 20 * cycle + step), base, step, shortName="2t")
        for step in (12, 0, 6)
        for cycle, base in enumerate(cycles)
    ]
    data = Data(grib(tmp_path / "cycles.grib", *messages), SURFACE)
    values = [data.frame(time)["2m_temperature"].mean().item() for time in data.times()]
    assert values == [200, 206, 220, 226, 240, 246, 252]


@pytest.mark.parametrize("layout", ["graphcast", "cf", "weatherbench"])
def test_a_forecast_goes_on_from_our_own_output(layout, tmp_path):
    forecast(tmp_path / "first.nc", "--layout", layout, steps=2)
    WEATHER.drop_dims("time").to_netcdf(tmp_path / "static.nc")
    inputs = [tmp_path / "first.nc", tmp_path / "static.nc"]
    assert "lacks geopotential_at" in refusal(
        *forecast_arguments(tmp_path / "x", inputs=inputs[:1])
    )
    ours = forecast(tmp_path / "next.nc", inputs=inputs, steps=1)
    assert ours["valid_time"].item() == pd.Timestamp("2022-01-02").value
    expected = PREDICTIONS.isel(time=[2]).assign_coords(time=ours["time"])
    assert deviation(ours, expected) < 10 * TOLERANCE  # the sun is computed, and was stored


def test_the_starts_of_our_output_are_no_members(tmp_path):
    starts = "--start", "2022-01-01T06", "--start", "2022-01-01T12", "--variable", "t2m"
    written = forecast(tmp_path / "out.nc", *starts, steps=2)["2m_temperature"]
    data = Data(tmp_path / "out.nc", SURFACE)
    assert (data.members, len(data.times())) == (1, 3)
    np.testing.assert_array_equal(
        data.frame("2022-01-01T18")["2m_temperature"][0, 0], written[1, 0]
    )


def test_an_output_of_the_first_release_is_dated_by_its_attribute():
    facts = {
        "source": "GraphCast, run by meshfuse 0.1.0",
        "forecast_reference_time": "2022-01-01T06",
    }
    data = Data(PREDICTIONS.assign_attrs(facts), SURFACE)
    assert data.times().tolist() == pd.date_range("2022-01-01T12", periods=3, freq="6h").tolist()
