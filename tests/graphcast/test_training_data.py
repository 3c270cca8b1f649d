"""Training uses all its files and none of the validation's frames, and resumes on the same data."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.graphcast.runs import FROM_SCRATCH, train, write_settings
from support.graphcast.weather import GOLDEN, command

from meshfuse.graphcast import InputError
from meshfuse.graphcast.training import recipe
from meshfuse.graphcast.training.run import Run
from meshfuse.graphcast.training.settings import read_settings
from meshfuse.graphcast.training.state import State
from meshfuse.graphcast.variables import PRECIPITATION

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ["temperature", "geopotential", PRECIPITATION]
BASE = FROM_SCRATCH | {"task.inputs": NAMES, "task.targets": NAMES, "task.forcings": []}
BASE |= {"task.levels": [500, 850], "data.files": "*.nc"}
FIRST_DAY, LAST_DAY = ["2020-01-01"] * 2, ["2020-01-04"] * 2


@pytest.fixture
def series(golden):
    """Four days."""
    data = golden[NAMES].isel(batch=0, time=np.arange(16) % 5).drop_vars("datetime")
    return data.assign_coords(time=pd.date_range("2020-01-01", periods=16, freq="6h"))


def opened(folder, files, extra=None):
    for name, data in files.items():
        data.to_netcdf(folder / name)
    return Run(read_settings(write_settings(folder, BASE, extra)))


def halves(series, change):
    return {"a.nc": series.isel(time=slice(8)), "b.nc": change(series.isel(time=slice(8, None)))}


def test_files_under_other_names_are_trained_on(series, tmp_path):
    short = {"temperature": "t", "geopotential": "z", PRECIPITATION: "tp"}
    files = halves(series, lambda data: data.rename(short))
    run = opened(tmp_path, files, {"data.precipitation_window": 6})
    assert len(run.samples) == 14
    ours = run.samples.read([13]).truth[0]["temperature"][0]
    np.testing.assert_array_equal(ours, series["temperature"][-1, 1:])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda d: d.sel(level=[250, 500]), "b.nc' lacks the levels 850 hPa"),
        (lambda d: d.rename(temperature="ta"), "b.nc' would be left out.* no file has temperature"),
        (lambda d: d.rename({n: n[:3] for n in NAMES}), "b.nc' .* none of the task's variables"),
        (lambda d: d.rename({PRECIPITATION: "tp"}), "b.nc' does not say how many hours"),
        (lambda d: d.assign(temperature=d["temperature"] - 273), "b.nc' .* same units"),
    ],
)
def test_a_file_that_would_be_dropped_or_misread_is_refused(change, named, series, tmp_path):
    with pytest.raises(InputError, match=named):
        opened(tmp_path, halves(series, change))
    assert len(opened(tmp_path, {}, {"data.period": ["2020-01-01", "2020-01-02"]}).samples) == 6


def test_a_file_of_unusable_precipitation_is_refused(series, tmp_path):
    files = halves(series[[PRECIPITATION]], lambda data: data.rename({PRECIPITATION: "tp"}))
    with pytest.raises(InputError, match=r"b\.nc' does not say how many hours"):
        opened(tmp_path, files | {"rest.nc": series.drop_vars(PRECIPITATION)})


def test_files_that_hold_more_than_is_needed_are_fine(series, tmp_path):
    between = series["time"] + np.timedelta64(3, "h")
    other = series[["temperature"]].rename(temperature="other")
    files = {
        "analysis.nc": series.isel(time=[0]).drop_vars(PRECIPITATION),
        "rest.nc": series.isel(time=slice(1, None)),
        "again.nc": series.isel(time=[4, 5]),
        "between.nc": series[["temperature"]].assign_coords(time=between),
        "other.nc": other,
        "static.nc": other.isel(time=0).assign_coords(time=pd.Timestamp("1979-01-01")),
    }
    assert len(opened(tmp_path, files).samples) == 13


def test_an_overlap_that_differs_is_found_before_any_sample_is_read(series, tmp_path, monkeypatch):
    monkeypatch.setattr("meshfuse.graphcast.training.run.write_recipe", None)
    with pytest.raises(InputError, match="differ by up to"):
        opened(tmp_path, {"a.nc": series, "b.nc": series[["temperature"]].isel(time=[9]) + 1})


@pytest.mark.parametrize(
    ("validation", "count"),
    [
        ({"files": "b.nc"}, 6),
        ({"files": "*.nc", "period": LAST_DAY}, 10),
        ({"files": "copy.nc4"}, 6),
        ({"files": "member.nc4"}, 14),
    ],
)
def test_the_validations_frames_are_not_trained_on(validation, count, series, tmp_path):
    files = halves(series, lambda data: data)
    files |= {"copy.nc4": files["b.nc"], "member.nc4": files["b.nc"].roll(lon=1)}
    run = opened(tmp_path, files, {f"validation.{key}": v for key, v in validation.items()})
    assert [time for _, time in run.samples.windows] == list(series.indexes["time"][1 : count + 1])


def test_validating_on_all_the_training_data_is_refused(series, tmp_path):
    with pytest.raises(InputError, match="none outside the validation's frames"):
        opened(tmp_path, {"a.nc": series}, {"validation.files": "a.nc"})


@pytest.mark.parametrize("fields", [4096, 40], ids=["all frames", "some"])
def test_changed_values_are_not_resumed_with(fields, series, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "_CHECKED_FIELDS", fields)
    series.to_netcdf(tmp_path / "a.nc")
    train(tmp_path, BASE, steps=1)
    series.to_zarr(tmp_path / "same", zarr_format=2)
    assert len(train(tmp_path, BASE, {"data.files": "same"}, steps=2)) == 2
    if fields == 4096:
        series["temperature"][11, 2, 3, 4] += 0.01
    else:
        series["temperature"][8:12] += 0.01
    with pytest.raises(InputError, match="the data's values from"):
        opened(tmp_path, {"b.nc": series}, {"data.files": "b.nc"})


@pytest.mark.parametrize("is_old", [False, True], ids=["", "a recipe of the first release"])
def test_the_validations_period_may_change(is_old, series, tmp_path):
    series.to_netcdf(tmp_path / "a.nc")
    train(tmp_path, BASE, {"validation.period": LAST_DAY}, steps=1)
    if is_old:
        state = State.load(tmp_path / "run/state.npz")
        newer = ("the data's samples", "the data's values", "the statistics in the folder")
        old = {key: value for key, value in state.recipe.items() if key not in newer}
        replace(state, recipe=old).save(tmp_path / "run/state.npz")
    changed = {"validation.period": FIRST_DAY}
    with pytest.raises(InputError, match="samples from"):
        opened(tmp_path, {}, changed | {"data.period": ["2020-01-02", "2020-01-04"]})
    result = command("train", write_settings(tmp_path, BASE, changed, steps=2))
    assert "Training samples: 10, resuming after step 1.\nThe held-out frames" in result.output
    assert State.load(tmp_path / "run/state.npz").step == 2


def test_a_run_is_not_resumed_with_other_statistics_in_its_folder(series, tmp_path):
    series.to_netcdf(tmp_path / "a.nc")
    train(tmp_path, BASE, steps=1)
    shutil.copy(GOLDEN / "mean_by_level.nc", tmp_path / "run/stats")
    with pytest.raises(InputError, match="the statistics in the folder from"):
        opened(tmp_path, {})


def test_a_state_of_the_first_release_keeps_its_samples(golden, tmp_path):
    shutil.copytree(GOLDEN.with_name("formats") / "state-1", tmp_path / "run")
    later = golden.assign_coords(datetime=golden["datetime"] + np.timedelta64(30, "h"))
    xr.concat([golden, later], "time", "minimal").to_netcdf(tmp_path / "more.nc")
    result = command("train", write_settings(tmp_path, FROM_SCRATCH, {"data.files": "more.nc"}))
    assert "the samples from 3 (" in result.output
